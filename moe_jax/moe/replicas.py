"""Which slot holds each expert, which of its replicas takes a token, and how the replicas' gradients are summed."""

import functools
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int, PyTree

from moe_jax.errors import MoEJaxError, check_count
from moe_jax.kernels import split
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.pairing import take
from moe_jax.moe.runtime import Runtime
from moe_jax.quant.packed import Packed
from moe_jax.sharding import Partition


class Tables(NamedTuple):
    """One layer's expert placement, with lookup tables that the host derives from it. -1 means none.

    Placement is data, so changing it recompiles nothing.

    Attributes:
        slot_to_expert: `[slots]`.
        home: `[experts]`, each expert's default slot, chosen to spread the experts evenly over the ranks.
        row: `[experts]`, each expert's row in the next three tables, if it has replicas.
        replicated: `[rows]`, the expert of each row.
        slot_on_rank: `[rows, ranks]`. A rank that holds an expert twice computes with its first copy.
        copies_on_rank: `[rows, ranks]`.
    """

    slot_to_expert: Any
    home: Any
    row: Any
    replicated: Any
    slot_on_rank: Any
    copies_on_rank: Any


class Table(nnx.Variable):
    """A variable that holds a setting and not a weight. It is replicated, and is not among a checkpoint's arrays."""


def slot_variables(tables: Tables) -> nnx.Dict:
    """A variable for each array, since Flax's recipe for checkpoints cannot restore one that holds several."""
    return nnx.Dict({name: Table(table, dims=()) for name, table in tables._asdict().items()})


def make_tables(slot_to_expert: np.ndarray, num_experts: int, ep: int) -> Tables:
    slots = len(slot_to_expert)
    holds = slot_to_expert == np.arange(num_experts)[:, None]
    several = np.flatnonzero(holds.sum(1) > 1)
    replicated, row = np.full(max(1, min(num_experts, slots - num_experts)), -1), np.full(num_experts, -1)
    replicated[: len(several)], row[several] = several, np.arange(len(several))
    by_rank = (holds[replicated] & (replicated >= 0)[:, None]).reshape(len(replicated), ep, -1)
    first = np.where(by_rank.any(2), by_rank.argmax(2) + np.arange(0, slots, slots // ep), -1)
    home = holds.argmax(1)
    holders = [np.flatnonzero(on_rank >= 0).tolist() for on_rank in first[: len(several)]]
    fixed = np.bincount(home[row < 0] // (slots // ep), minlength=ep).tolist()
    home[several] = first[np.arange(len(several)), np.array(_home_ranks(holders, fixed), int)]
    fields = slot_to_expert, home, row, replicated, first, by_rank.sum(2)
    return Tables._make(field.astype(np.int32) for field in fields)


def _home_ranks(holders: list[list[int]], fixed: list[int]) -> list[int]:
    """A home rank for each expert among its `holders`, minimising the most on any rank, `fixed` ones included.

    This is matching by augmenting paths. Each expert in turn adds one to the emptiest rank that it can reach, either
    itself or by displacing a chain of earlier experts to other holders of theirs.
    """
    totals, homes = list(fixed), [-1] * len(holders)
    residents: list[list[int]] = [[] for _ in fixed]
    for expert, own in enumerate(holders):
        arrival = dict.fromkeys(own, expert)  # For each rank that is reached, the expert that would move there.
        reached, lowest = list(own), min(totals)
        for rank in reached:  # Breadth first: the list grows.
            if totals[rank] == lowest:
                break
            for resident in residents[rank]:
                further = [other for other in holders[resident] if other not in arrival]
                arrival |= dict.fromkeys(further, resident)
                reached += further
        rank = min(reached, key=totals.__getitem__)
        totals[rank] += 1
        while rank >= 0:
            mover = arrival[rank]
            residents[rank].append(mover)
            homes[mover], rank = rank, homes[mover]
            if rank >= 0:
                residents[rank].remove(mover)
    return homes


def check_slots(num_slots: int, num_experts: int, ep: int) -> None:
    check_count("num_slots", num_slots)
    least, most = num_experts + -num_experts % ep, num_experts * ep
    if least <= num_slots <= most and num_slots % ep == 0:
        return
    if num_slots < num_experts:
        fault = f"cannot hold the {num_experts} experts"
    elif num_slots > most:
        fault = f"is more than ep = {ep} rank(s) can use, with each holding all {num_experts} experts"
    else:
        fault = f"cannot be shared evenly among ep = {ep} ranks, for the {num_experts} experts"
    nearest = sorted(sorted(range(least, most + 1, ep), key=lambda count: abs(count - num_slots))[:3])
    raise MoEJaxError(f"num_slots = {num_slots} {fault}. The nearest valid counts are {', '.join(map(str, nearest))}.")


def first_placement(num_experts: int, ep: int, num_slots: int | None) -> np.ndarray | None:
    """The initial expert in each slot, or None if slot `e` is simply expert `e`.

    Spare slots from `num_slots` replicate the next rank's experts. Those added only so that `ep` divides are empty.
    """
    if num_slots is not None:
        check_slots(num_slots, num_experts, ep)
        return ((np.arange(ep) * num_experts // ep)[:, None] + np.arange(num_slots // ep)).ravel() % num_experts
    if num_experts % ep == 0:
        return None
    runs = np.array_split(np.arange(num_experts), ep)
    return np.concatenate([np.pad(run, (0, len(runs[0]) - len(run)), constant_values=-1) for run in runs])


type SplitRule = Literal["whole", "level", "even"]

# With fewer rows to a slot, a rank's time goes on reading weights, and levelling its tokens would save none.
_ROWS_WORTH_LEVELLING = 16
# Under `whole`, an active expert costs one read. Token counts only break ties: 1,024 capped ones sum to under a read.
_READ_COST, _MOST_TOKENS_COUNTED = 2**20, 2**10 - 1


def _has_spare_slots(tables: Tables) -> bool:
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


def picks_whole(tables: Tables | None, runtime: Runtime, tokens_per_rank: int, top_k: int) -> bool:
    """Whether a layer has spare slots, and in a step of this shape gives each expert's tokens to one replica."""
    if tables is None or not _has_spare_slots(tables):
        return False
    return split_rule(runtime, tokens_per_rank, top_k, len(tables.slot_to_expert)) == "whole"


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


def count_tokens(ids: Int[Array, "tokens k"], num_experts: int) -> Int[Array, " experts"]:
    return (ids[:, :, None] == jnp.arange(num_experts)).sum((0, 1), dtype=jnp.int32)


@jax.named_scope("pick_replicas")
def whole_slots(all_ids: Int[Array, "tokens k"], tables: Tables, kernels: Kernels) -> Int[Array, "tokens k"]:
    """What `to_slots` gives under `whole`, from the ids of every sender, and so with no collective."""
    return take(sole_slots(count_tokens(all_ids, len(tables.home)), tables, kernels), all_ids, -1)


@jax.named_scope("pick_replicas")
def to_slots(ids: Int[Array, "tokens k"], tables: Tables, runtime: Runtime) -> Int[Array, "tokens k"]:
    """The slot for each expert id on this rank. Ranks with the same tokens agree. For use under `shard_map`."""
    home, partition = take(tables.home, ids, -1), runtime.partition
    if not _has_spare_slots(tables):
        return home
    rule = split_rule(runtime, len(ids), ids.shape[1], len(tables.slot_to_expert))
    if rule == "whole":
        counts = lax.psum(count_tokens(ids, len(tables.home)), partition.axes("senders"))
        return take(sole_slots(counts, tables, runtime.kernels), ids, -1)
    row = take(tables.row, ids, -1)
    seen = jnp.cumsum((row[:, :, None] == jnp.arange(len(tables.replicated))).any(1), 0, dtype=jnp.int32)
    place = jnp.take_along_axis(seen, jnp.maximum(row, 0), 1, mode="clip") - 1  # The token's turn at its expert.
    if rule == "even":
        ends = jnp.cumsum(tables.copies_on_rank, 1)
        place = (place + partition.rank("senders")) % take(ends[:, -1], row, 1)
    else:
        counts = lax.all_gather(count_tokens(ids, len(tables.home))[None], partition.axes("senders"), tiled=True)
        ends = levelled(counts.sum(0), tables, runtime.kernels)
        place += take(jnp.where(jnp.arange(len(counts))[:, None] < partition.rank("senders"), counts, 0).sum(0), ids)
    rank = (take(ends, row) <= place[:, :, None]).sum(-1)
    return jnp.where(row >= 0, tables.slot_on_rank.at[row, rank].get(mode="clip"), home)


def tie_gradients(weights: PyTree, tables: Tables | None, partition: Partition) -> PyTree:
    """This rank's `weights`, unchanged. In the gradient, each replica of an expert gets the sum over all."""
    if tables is None or not _has_spare_slots(tables):
        return weights
    leaves, structure = jax.tree.flatten(weights, is_leaf=lambda x: isinstance(x, Packed))
    return jax.tree.unflatten(structure, [x if isinstance(x, Packed) else _tied(partition, tables, x) for x in leaves])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tied(partition: Partition, tables: Tables, weight: Array) -> Array:
    return weight


def _sum_over_replicas(partition: Partition, tables: Tables, grad: Array) -> tuple[None, Array]:
    rank, held = partition.rank("experts"), len(grad)
    sums = lax.psum(take(grad, tables.slot_on_rank[:, rank] - rank * held), partition.axes("experts"))
    row = take(tables.row, lax.dynamic_slice_in_dim(tables.slot_to_expert, rank * held, held), -1)
    return None, jnp.where((row >= 0).reshape(-1, *[1] * (grad.ndim - 1)), take(sums, row), grad)


_tied.defvjp(lambda partition, tables, weight: (weight, tables), _sum_over_replicas)
