"""`python -m moe_jax.balance`."""

from moe_jax.commands.balance import main
from moe_jax.commands.common.cli import run

if __name__ == "__main__":
    run(main)
