"""`python -m moe_jax.check_gpu`."""

import signal
import sys

from moe_jax.commands.check_gpu import main
from moe_jax.commands.common.cli import TERMINATED, run

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))  # So that no hung piece is left holding the GPU.
    run(main)
