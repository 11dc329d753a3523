"""`python -m moe_jax.bench`."""

from moe_jax.commands.bench import main
from moe_jax.commands.common.cli import run

if __name__ == "__main__":
    run(main)
