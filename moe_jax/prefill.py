"""`python -m moe_jax.prefill`."""

from moe_jax.commands.common.cli import run
from moe_jax.commands.prefill import main

if __name__ == "__main__":
    run(main)
