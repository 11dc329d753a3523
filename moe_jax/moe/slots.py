"""Which expert each slot holds, as tables of fixed shape. Rank `r` owns the `r`th run of slots."""

from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from moe_jax.errors import MoEJaxError, check_count


class Tables(NamedTuple):
    """One layer's expert placement, with lookup tables that the host derives from it. -1 means none.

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


class SlotTables(Table):
    """A variable for one field of `Tables`. Placement is data, so changing it recompiles nothing."""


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
