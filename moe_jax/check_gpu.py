"""`python -m moe_jax.check_gpu`."""

import signal
import sys

from moe_jax.commands import check_gpu, cli

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(cli.TERMINATED))  # So that no hung piece keeps the GPU.
    cli.run(check_gpu.main)
