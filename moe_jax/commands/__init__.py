"""The code of each `moe-jax NAME`, and what the commands share."""
