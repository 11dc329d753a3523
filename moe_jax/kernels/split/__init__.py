"""Dealing replicated experts to their ranks, a token at a time or whole, so that the ranks' loads come out level."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.split.interface import Split
from moe_jax.kernels.trust import Trial


def level(
    fixed: Int[Array, " ranks"], counts: Int[Array, " experts"], holds: Bool[Array, "experts ranks"], kernels: Kernels
) -> Int[Array, "experts ranks"]:
    """For each expert, the running total of its tokens that the ranks take. Only its holders take any.

    Args:
        fixed: Each rank's tokens for the experts that have no replica.
        counts: The tokens of each replicated expert.
    """
    return kernels.pick(TRIAL, jnp.float32).level(fixed, counts, holds)


def assign(
    fixed: Int[Array, " ranks"],
    costs: Int[Array, " experts"],
    holds: Bool[Array, "experts ranks"],
    start: Int[Array, " experts"],
    kernels: Kernels,
) -> Int[Array, " experts"]:
    """For each expert, the one holder that takes all of it. The costliest rank costs no more than it does at `start`.

    It is all integer arithmetic, so every backend and device gives the same answer.

    Args:
        fixed: Each rank's cost for the experts that have no replica.
        costs: The cost of each replicated expert. With `fixed`, they must total under 2**31.
        start: A holder of each.
    """
    return kernels.pick(TRIAL, jnp.float32).assign(fixed, costs, holds, start)


def _trial(kernel: type[Split], dtype: np.dtype, device: jax.Device) -> list[Array]:
    rng, split = np.random.default_rng(0), kernel.default(None, device)
    fixed, counts, holds = rng.integers(10**5, size=12), rng.integers(10**5, size=7), rng.random((7, 12)) < 0.4
    ends = jax.jit(split.level)(fixed, counts, holds)
    ranks = jax.jit(split.assign)(fixed, counts, holds, holds.argmax(1))
    # Rounding may move a token between holders, but none may be lost or go to any other rank.
    return [ends.astype(dtype), ends[:, -1], jnp.diff(ends, prepend=0) * ~holds, ranks]


TRIAL = Trial("split", "plain", _trial, dtype="float32")
TRIALS = {"plain": TRIAL}
