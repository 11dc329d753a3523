"""`python -m moe_jax.tune`."""

from moe_jax.commands import cli, tune

if __name__ == "__main__":
    cli.run(tune.main)
