"""`python -m moe_jax.prefill`."""

from moe_jax.commands import cli, prefill

if __name__ == "__main__":
    cli.run(prefill.main)
