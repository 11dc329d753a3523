"""`python -m moe_jax.balance`."""

from moe_jax.commands import balance, cli

if __name__ == "__main__":
    cli.run(balance.main)
