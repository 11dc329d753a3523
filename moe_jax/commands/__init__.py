"""The code of each `python -m moe_jax.NAME`, and what the commands share."""
