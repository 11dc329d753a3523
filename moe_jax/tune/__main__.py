"""`python -m moe_jax.tune`."""

from moe_jax.commands.common.cli import run
from moe_jax.commands.tune import main

if __name__ == "__main__":
    run(main)
