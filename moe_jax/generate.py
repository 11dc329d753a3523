"""`python -m moe_jax.generate`."""

from moe_jax.commands import cli, generate

if __name__ == "__main__":
    cli.run(generate.main)
