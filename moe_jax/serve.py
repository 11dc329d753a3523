"""`python -m moe_jax.serve`."""

from moe_jax.commands.common.cli import run
from moe_jax.commands.serve import main

if __name__ == "__main__":
    run(main)
