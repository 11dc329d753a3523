"""`python -m moe_jax.bench`."""

from moe_jax.commands import bench, cli

if __name__ == "__main__":
    cli.run(bench.main)
