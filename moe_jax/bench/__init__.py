"""A benchmark of one MoE layer on synthetic data. Run it as `python -m moe_jax.bench`."""
