"""What `python -m moe_jax.check_gpu` runs: the kernels and whole models, checked and timed beside the reference."""
