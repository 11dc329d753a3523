"""`python -m moe_jax.fit`."""

import jax

from moe_jax.commands import cli, fit

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # Leave any real GPU alone.
    cli.run(fit.main)
