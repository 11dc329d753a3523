"""`python -m moe_jax.serve`."""

from moe_jax.commands import cli, serve

if __name__ == "__main__":
    cli.run(serve.main)
