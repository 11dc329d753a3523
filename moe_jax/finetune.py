"""`python -m moe_jax.finetune`."""

from moe_jax.commands.cli import run
from moe_jax.commands.finetune import main

if __name__ == "__main__":
    run(main)
