"""`python -m moe_jax.fit`."""

from moe_jax.commands.cli import run
from moe_jax.commands.fit import main

if __name__ == "__main__":
    run(main)
