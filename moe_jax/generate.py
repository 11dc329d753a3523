"""`python -m moe_jax.generate`."""

from moe_jax.commands.common.cli import run
from moe_jax.commands.generate import main

if __name__ == "__main__":
    run(main)
