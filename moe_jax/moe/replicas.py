"""Redundant experts (EPLB's replicas) in a step: choosing a replica for each token, and summing their gradients."""

import functools
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from moe_jax.kernels import split
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.pairing import take
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.slots import Tables
from moe_jax.sharding import Partition

type SplitRule = Literal["whole", "level", "even"]

# With fewer rows to a slot, a rank's time goes on reading weights, and levelling its tokens would save none.
_ROWS_WORTH_LEVELLING = 16
# Under `whole`, an active expert costs one read. Token counts only break ties: 1,024 capped ones sum to under a read.
_READ_COST, _MOST_TOKENS_COUNTED = 2**20, 2**10 - 1


def has_spare_slots(tables: Tables) -> bool:
    return len(tables.slot_to_expert) > len(tables.home)


def is_small_step(pairs: int, num_slots: int) -> bool:
    """Whether a step of this many (token, choice) pairs is bound by reading weights, and not by compute."""
    return pairs < _ROWS_WORTH_LEVELLING * num_slots


def rule_for(replica_split: str, pairs: int, num_slots: int) -> SplitRule:
    """What `replica_split` means in a step of this many (token, choice) pairs, with padding, over all senders."""
    if replica_split == "auto":
        return "whole" if is_small_step(pairs, num_slots) else "level"
    return cast(SplitRule, replica_split)


def split_rule(runtime: Runtime, tokens_per_rank: int, top_k: int, num_slots: int) -> SplitRule:
    """How a layer picks replicas in a step of this shape."""
    return rule_for(runtime.replica_split, tokens_per_rank * runtime.partition.size("senders") * top_k, num_slots)


def _fixed_by_rank(by_expert: Int[Array, " experts"], tables: Tables) -> Int[Array, " ranks"]:
    """For each rank, the sum of `by_expert` over the experts there that have no replica."""
    by_slot = take(jnp.where(tables.row < 0, by_expert, 0), tables.slot_to_expert)
    return by_slot.reshape(tables.slot_on_rank.shape[1], -1).sum(1, dtype=jnp.int32)


def levelled(counts: Int[Array, " experts"], tables: Tables, kernels: Kernels) -> Int[Array, "rows ranks"]:
    """The `level` split: for each replicated expert, the tokens that each rank takes, as a cumulative sum."""
    fixed, holds = _fixed_by_rank(counts, tables), tables.slot_on_rank >= 0
    return split.choose(kernels).level(fixed, take(counts, tables.replicated), holds)


def sole_slots(counts: Int[Array, " experts"], tables: Tables, kernels: Kernels) -> Int[Array, " experts"]:
    """The one slot that takes all of each expert's tokens, chosen to even out the experts that the ranks read."""
    costs = jnp.where(counts > 0, _READ_COST + jnp.minimum(counts, _MOST_TOKENS_COUNTED), 0)
    # Start from the home slots, which are best when every expert is active, the local search's worst case.
    held = len(tables.slot_to_expert) // tables.slot_on_rank.shape[1]
    start = take(tables.home, tables.replicated) // held
    fixed, holds = _fixed_by_rank(costs, tables), tables.slot_on_rank >= 0
    rank = split.choose(kernels).assign(fixed, take(costs, tables.replicated), holds, start)
    chosen = tables.slot_on_rank.at[tables.row, take(rank, tables.row)].get(mode="clip")
    return jnp.where(tables.row >= 0, chosen, tables.home)


def _count(ids: Int[Array, "tokens k"], tables: Tables) -> Int[Array, " experts"]:
    return (ids[:, :, None] == jnp.arange(len(tables.home))).sum((0, 1), dtype=jnp.int32)


@jax.named_scope("pick_replicas")
def whole_slots(all_ids: Int[Array, "tokens k"], tables: Tables, kernels: Kernels) -> Int[Array, "tokens k"]:
    """What `to_slots` gives under `whole`, from the ids of every sender, and so with no collective."""
    slots = sole_slots(_count(all_ids, tables), tables, kernels) if has_spare_slots(tables) else tables.home
    return take(slots, all_ids, -1)


@jax.named_scope("pick_replicas")
def to_slots(ids: Int[Array, "tokens k"], tables: Tables, runtime: Runtime) -> Int[Array, "tokens k"]:
    """The slot for each expert id on this rank. Ranks with the same tokens agree. For use under `shard_map`."""
    home, partition = take(tables.home, ids, -1), runtime.partition
    if not has_spare_slots(tables):
        return home
    rule = split_rule(runtime, len(ids), ids.shape[1], len(tables.slot_to_expert))
    if rule == "whole":
        counts = lax.psum(_count(ids, tables), partition.axes("senders"))
        return take(sole_slots(counts, tables, runtime.kernels), ids, -1)
    row = take(tables.row, ids, -1)
    seen = jnp.cumsum((row[:, :, None] == jnp.arange(len(tables.replicated))).any(1), 0, dtype=jnp.int32)
    place = jnp.take_along_axis(seen, jnp.maximum(row, 0), 1, mode="clip") - 1  # The token's turn at its expert.
    if rule == "even":
        ends = jnp.cumsum(tables.copies_on_rank, 1)
        place = (place + partition.rank("senders")) % take(ends[:, -1], row, 1)
    else:
        counts = lax.all_gather(_count(ids, tables)[None], partition.axes("senders"), tiled=True)
        ends = levelled(counts.sum(0), tables, runtime.kernels)
        place += take(jnp.where(jnp.arange(len(counts))[:, None] < partition.rank("senders"), counts, 0).sum(0), ids)
    rank = (take(ends, row) <= place[:, :, None]).sum(-1)
    return jnp.where(row >= 0, tables.slot_on_rank.at[row, rank].get(mode="clip"), home)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def tied(partition: Partition, tables: Tables, weight: Array) -> Array:
    """`weight`, this rank's slots, unchanged. In the gradient, each replica of an expert gets the sum over all."""
    return weight


def _sum_over_replicas(partition: Partition, tables: Tables, grad: Array) -> tuple[None, Array]:
    rank, held = partition.rank("experts"), len(grad)
    sums = lax.psum(take(grad, tables.slot_on_rank[:, rank] - rank * held), partition.axes("experts"))
    row = take(tables.row, lax.dynamic_slice_in_dim(tables.slot_to_expert, rank * held, held), -1)
    return None, jnp.where((row >= 0).reshape(-1, *[1] * (grad.ndim - 1)), take(sums, row), grad)


tied.defvjp(lambda partition, tables, weight: (weight, tables), _sum_over_replicas)
