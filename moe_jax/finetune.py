"""`python -m moe_jax.finetune`."""

from moe_jax.commands.common.cli import run
from moe_jax.commands.finetune import main, quiet_failed_saves

if __name__ == "__main__":
    quiet_failed_saves()
    run(main)
