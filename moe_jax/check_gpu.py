"""`python -m moe_jax.check_gpu`."""

import sys

from moe_jax.commands.check_gpu import main
from moe_jax.commands.cli import run

if __name__ == "__main__":
    run(lambda: sys.exit(main()))
