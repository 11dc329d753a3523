"""Dealing replicated experts to their ranks, a token at a time or whole, so that the ranks' loads come out level."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.trust import Trial

LEVELLING_ROUNDS = 30
MOST_ASSIGNING_ROUNDS = 16  # A bound on its time. A step's experts usually settle in under 6.


class Split(Kernel):
    """The interface of the two ways to share an expert's tokens among its replicas."""

    def level(
        self, fixed: Int[Array, " ranks"], counts: Int[Array, " experts"], holds: Bool[Array, "experts ranks"]
    ) -> Int[Array, "experts ranks"]:
        """For each expert, the running total of its tokens that the ranks take. Only its holders take any.

        Args:
            fixed: Each rank's tokens for the experts that have no replica.
            counts: The tokens of each replicated expert.
        """
        raise NotImplementedError

    def assign(
        self,
        fixed: Int[Array, " ranks"],
        costs: Int[Array, " experts"],
        holds: Bool[Array, "experts ranks"],
        start: Int[Array, " experts"],
    ) -> Int[Array, " experts"]:
        """For each expert, the one holder that takes all of it. The costliest rank costs no more than at `start`.

        It is all integer arithmetic, so every backend and device gives the same answer.

        Args:
            fixed: Each rank's cost for the experts that have no replica.
            costs: The cost of each replicated expert. With `fixed`, they must total under 2**31.
            start: A holder of each.
        """
        raise NotImplementedError


class Xla(Split):
    """The reference, which is a loop of small XLA operations."""

    def level(self, fixed: Array, counts: Array, holds: Array) -> Array:
        """Each rank has a weight, and an expert is shared among its holders in proportion to theirs.

        Every round scales a rank's weight by (mean load / its load) ** 1.5.
        """
        floor, tokens = fixed.astype(jnp.float32), counts.astype(jnp.float32)[:, None]
        mean = jnp.maximum(floor.sum() + tokens.sum(), 1) / len(fixed)

        def shares(log_weight: Array) -> Array:
            keys = jnp.where(holds, log_weight[None, :], -1e30)
            weights = jnp.exp(keys - keys.max(1)[:, None])
            return jnp.where(holds, weights / weights.sum(1)[:, None], 0)

        def adjust(_: Array, log_weight: Array) -> Array:
            load = floor + (shares(log_weight) * tokens).sum(0)
            return log_weight - 1.5 * jnp.log(jnp.clip(load / mean, 0.25, 4))

        final = shares(lax.fori_loop(0, LEVELLING_ROUNDS, adjust, jnp.zeros_like(floor)))
        # Summed as integers, so that rounding cannot give a token to a rank that lacks the expert.
        running = jnp.cumsum((final * 2**24).astype(jnp.int32), 1)
        total = running.max(1)[:, None]
        share = running.astype(jnp.float32) / jnp.maximum(total, 1).astype(jnp.float32)
        ends = (share * tokens + 0.5).astype(jnp.int32)
        return jnp.where(running == total, counts[:, None], jnp.minimum(ends, counts[:, None]))

    def assign(self, fixed: Array, costs: Array, holds: Array, start: Array) -> Array:
        """Local search: an expert moves to its least loaded holder, if that brings the two ranks closer.

        A round makes many moves at once. No rank is in two of them, so each gains what it would have gained alone.
        """
        experts, ranks = holds.shape
        expert, lane = (lax.broadcasted_iota(jnp.int32, holds.shape, axis) for axis in (0, 1))

        def move(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            rank, rounds, _ = state
            is_source = lane == rank[:, None]
            load = (fixed + jnp.where(is_source, costs[:, None], 0).sum(0, dtype=jnp.int32))[None, :]
            holders_load = jnp.where(holds, load, jnp.iinfo(jnp.int32).max)
            least = holders_load.min(1)
            target = jnp.where(holders_load == least[:, None], lane, ranks).min(1)
            gains = (costs > 0) & (jnp.where(is_source, load, 0).sum(1, dtype=jnp.int32) - least > costs)

            # Of the moves that involve a rank, the first expert's goes ahead.
            involves = gains[:, None] & (is_source | (lane == target[:, None]))
            first = jnp.where(involves, expert, experts).min(0)
            moves = (expert == first[None, :]).sum(1, dtype=jnp.int32) == 2  # It is first at both of its ends.
            return jnp.where(moves, target, rank), rounds + 1, moves.sum(dtype=jnp.int32)

        def unsettled(state: tuple[Array, Array, Array]) -> Array:
            _, rounds, moved = state
            return (moved > 0) & (rounds < MOST_ASSIGNING_ROUNDS)

        return lax.while_loop(unsettled, move, (start, jnp.int32(0), jnp.int32(1)))[0]


def choose(kernels: Kernels) -> Split:
    return kernels.pick(TRIALS["plain"], jnp.float32)


def _trial(split: Split, dtype: np.dtype) -> list[Array]:
    rng = np.random.default_rng(0)
    fixed, counts, holds = rng.integers(10**5, size=12), rng.integers(10**5, size=7), rng.random((7, 12)) < 0.4
    ends = jax.jit(split.level)(fixed, counts, holds)
    ranks = jax.jit(split.assign)(fixed, counts, holds, holds.argmax(1))
    # Rounding may move a token between holders, but none may be lost or go to any other rank.
    return [ends.ravel().astype(dtype), ends[:, -1], jnp.diff(ends, prepend=0) * ~holds, ranks]


TRIALS = {"plain": Trial("split", "plain", _trial, dtype="float32")}
