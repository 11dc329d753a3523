"""`python -m moe_jax.fit`."""

import jax

from moe_jax.commands.common.cli import run
from moe_jax.commands.fit import main

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # Leave any real GPU alone.
    run(main)
