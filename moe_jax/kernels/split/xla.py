"""Both ways of splitting, in operations that Pallas can lower too."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.split.interface import Split

ROUNDS = 30
_MOST_ASSIGNING_ROUNDS = 16  # A bound on its time. A step's experts usually settle in under 6.


class Xla(Split):
    backend = "xla"

    def level(self, fixed: Array, counts: Array, holds: Array) -> Array:
        return level(fixed, counts, holds, len(fixed))

    def assign(self, fixed: Array, costs: Array, holds: Array, start: Array) -> Array:
        return assign(fixed, costs, holds, start)


def level(
    fixed: Int[Array, " lanes"], counts: Int[Array, " experts"], holds: Bool[Array, "experts lanes"], ranks: int
) -> Int[Array, "experts lanes"]:
    """Each rank has a weight, and an expert is shared among its holders in proportion to theirs.

    Every round scales a rank's weight by (mean load / its load) ** 1.5. Lanes past `ranks` are padding.
    """
    floor, tokens = fixed.astype(jnp.float32), counts.astype(jnp.float32)[:, None]
    mean = jnp.maximum(floor.sum() + tokens.sum(), 1) / ranks

    def shares(log_weight: Array) -> Array:
        keys = jnp.where(holds, log_weight[None, :], -1e30)
        weights = jnp.exp(keys - keys.max(1)[:, None])
        return jnp.where(holds, weights / weights.sum(1)[:, None], 0)

    def adjust(_: Array, log_weight: Array) -> Array:
        load = floor + (shares(log_weight) * tokens).sum(0)
        return log_weight - 1.5 * jnp.log(jnp.clip(load / mean, 0.25, 4))

    final = shares(lax.fori_loop(0, ROUNDS, adjust, jnp.zeros_like(floor)))
    # Summed as integers, so that rounding cannot give a token to a rank that lacks the expert.
    running = jnp.cumsum((final * 2**24).astype(jnp.int32), 1)
    total = running.max(1)[:, None]
    ends = (running.astype(jnp.float32) / jnp.maximum(total, 1).astype(jnp.float32) * tokens + 0.5).astype(jnp.int32)
    return jnp.where(running == total, counts[:, None], jnp.minimum(ends, counts[:, None]))


def assign(
    fixed: Int[Array, " lanes"],
    costs: Int[Array, " experts"],
    holds: Bool[Array, "experts lanes"],
    start: Int[Array, " experts"],
) -> Int[Array, " experts"]:
    """Local search: an expert moves to its least loaded holder, if that leaves the two ranks closer than they were.

    A round makes many moves at once. No rank is in two of them, so each gains what it would have gained alone.
    """
    experts, lanes = holds.shape
    expert, lane = (lax.broadcasted_iota(jnp.int32, holds.shape, axis) for axis in (0, 1))

    def move(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rank, rounds, _ = state
        is_source = lane == rank[:, None]
        load = (fixed + jnp.where(is_source, costs[:, None], 0).sum(0, dtype=jnp.int32))[None, :]
        holders_load = jnp.where(holds, load, jnp.iinfo(jnp.int32).max)
        least = holders_load.min(1)
        target = jnp.where(holders_load == least[:, None], lane, lanes).min(1)
        gains = (costs > 0) & (jnp.where(is_source, load, 0).sum(1, dtype=jnp.int32) - least > costs)

        # Of the moves that involve a rank, the first expert's goes ahead.
        involves = gains[:, None] & (is_source | (lane == target[:, None]))
        first = jnp.where(involves, expert, experts).min(0)
        moves = (expert == first[None, :]).sum(1, dtype=jnp.int32) == 2  # It is first at both of its ends.
        return jnp.where(moves, target, rank), rounds + 1, moves.sum(dtype=jnp.int32)

    def unsettled(state: tuple[Array, Array, Array]) -> Array:
        _, rounds, moved = state
        return (moved > 0) & (rounds < _MOST_ASSIGNING_ROUNDS)

    return lax.while_loop(unsettled, move, (start, jnp.int32(0), jnp.int32(1)))[0]
