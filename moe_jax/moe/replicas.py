"""What replicas add to a step: choosing among them, and summing their gradients."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.pairing import take
from moe_jax.kernels.split import level
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.slots import Tables
from moe_jax.sharding import Partition

# With fewer rows to a slot, a rank's time goes on reading weights, and levelling its tokens would save none.
_ROWS_WORTH_LEVELLING = 16


def has_spare_slots(tables: Tables) -> bool:
    return len(tables.slot_to_expert) > len(tables.home)


def levelled(counts: Int[Array, " experts"], tables: Tables, kernels: Kernels) -> Int[Array, "rows ranks"]:
    """For each replicated expert, the running total of its tokens that the ranks take."""
    ranks = tables.slot_on_rank.shape[1]
    fixed = take(jnp.where(tables.row < 0, counts, 0), tables.slot_to_expert).reshape(ranks, -1).sum(1)
    return level(fixed, take(counts, tables.replicated), tables.slot_on_rank >= 0, kernels)


@jax.named_scope("pick_replicas")
def to_slots(ids: Int[Array, "tokens k"], tables: Tables, runtime: Runtime) -> Int[Array, "tokens k"]:
    """A slot for each of this rank's choices. Ranks that share their tokens agree. For use under `shard_map`."""
    home, partition = take(tables.home, ids, -1), runtime.partition
    if not has_spare_slots(tables):
        return home
    row = take(tables.row, ids, -1)
    seen = jnp.cumsum((row[:, :, None] == jnp.arange(len(tables.replicated))).any(1), 0, dtype=jnp.int32)
    place = jnp.take_along_axis(seen, jnp.maximum(row, 0), 1, mode="clip") - 1  # Among this rank's, for that expert.
    small = ids.size * partition.size("senders") < _ROWS_WORTH_LEVELLING * len(tables.slot_to_expert)
    if runtime.replica_split == "even" or (runtime.replica_split == "auto" and small):
        ends = jnp.cumsum(tables.copies_on_rank, 1)
        place = (place + partition.rank("senders")) % take(ends[:, -1], row, 1)
    else:
        own = (ids[:, :, None] == jnp.arange(len(tables.home))).sum((0, 1), dtype=jnp.int32)
        counts = lax.all_gather(own[None], partition.axes("senders"), tiled=True)
        ends = levelled(counts.sum(0), tables, runtime.kernels)
        place += take(jnp.where(jnp.arange(len(counts))[:, None] < partition.rank("senders"), counts, 0).sum(0), ids)
    rank = (take(ends, row) <= place[:, :, None]).sum(-1)
    return jnp.where(row >= 0, tables.slot_on_rank.at[row, rank].get(mode="clip"), home)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def tied(partition: Partition, tables: Tables, weight: Array) -> Array:
    """This rank's slots of `weight`. In the gradient, every replica of an expert gets the sum over them all."""
    return weight


def _sum_over_replicas(partition: Partition, tables: Tables, grad: Array) -> tuple[None, Array]:
    rank, held = partition.rank("experts"), len(grad)
    sums = lax.psum(take(grad, tables.slot_on_rank[:, rank] - rank * held), partition.axes("experts"))
    row = take(tables.row, lax.dynamic_slice_in_dim(tables.slot_to_expert, rank * held, held), -1)
    return None, jnp.where((row >= 0).reshape(-1, *[1] * (grad.ndim - 1)), take(sums, row), grad)


tied.defvjp(lambda partition, tables, weight: (weight, tables), _sum_over_replicas)
