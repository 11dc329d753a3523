"""Planning a placement from loads. Host code, run on all layers at once.

It uses no random numbers, and only arithmetic that rounds alike on every CPU, so all hosts plan alike.
"""

import numpy as np
from numpy.typing import ArrayLike

from moe_jax.balance.limits import MAX_RANKS, MAX_SLOTS
from moe_jax.balance.placement import Placement, as_loads, as_placement, check_sizes
from moe_jax.balance.search import expected_peak, improve
from moe_jax.errors import check_at_most, check_count

# A layer is left alone unless its busiest rank would shed this share of a mean rank's load.
_NEGLIGIBLE = 0.02
_POLISHING_MOVES = 32  # More would cut the chains of a fresh plan, for little gain.


def plan(
    loads: ArrayLike, num_slots: int, ep: int, previous: Placement | None = None, max_moves: int | None = None
) -> Placement:
    """Give hot experts the spare slots, never two on one rank, and level the ranks.

    Args:
        loads: `[layers, experts]`, or one layer's `[experts]`. Only their proportions within a layer matter.
        previous: Start from this placement, and leave a layer as it is where the gain would be negligible.
        max_moves: With `previous`, the most slots of a layer that may change. By default, a quarter.
    """
    values = as_loads("loads", loads)
    layers, experts = values.shape
    check_at_most("ep", ep, MAX_RANKS)
    check_at_most("num_slots", num_slots, MAX_SLOTS)
    check_sizes(experts, num_slots, ep)
    if max_moves is not None:
        check_count("max_moves", max_moves, minimum=0)
        max_moves = min(max_moves, num_slots)
    idle = ~values.any(1)
    values[idle] = 1
    values /= values.max(1, keepdims=True)  # First, so that the sum cannot overflow.
    values *= ep / values.sum(1, keepdims=True)  # A mean rank's load is now 1.
    if previous is None:
        dealt = _deal(values, _replicate(values, num_slots, ep), ep)
        return Placement(improve(dealt, values, ep, min(num_slots, _POLISHING_MOVES)), ep, experts)

    as_placement(previous).require(
        "the plan is for", num_layers=layers, num_experts=experts, num_slots=num_slots, ep=ep
    )
    old = previous.slot_to_expert
    start = _without_twins(old, ep)
    new = improve(start, values, ep, max(1, num_slots // 4) if max_moves is None else max_moves)
    new = np.where(new < 0, old, new)
    worthwhile = (expected_peak(old, values, ep) - expected_peak(new, values, ep) > _NEGLIGIBLE) & ~idle
    return Placement(np.where((worthwhile | (start != old).any(1))[:, None], new, old), ep, experts)


def _replicate(loads: np.ndarray, num_slots: int, ep: int) -> np.ndarray:
    """Each spare slot goes to the expert with the most load on each copy."""
    copies = np.ones(loads.shape, int)
    for _ in range(num_slots - loads.shape[1]):
        copies[np.arange(len(loads)), np.where(copies < ep, loads / copies, -1).argmax(1)] += 1
    return copies


def _deal(loads: np.ndarray, copies: np.ndarray, ep: int) -> np.ndarray:
    """Replicas first, so that they link the ranks; then the other experts, heaviest first, each to the lightest rank.

    The per-step split can pass load only along a chain of shared experts. So a replica goes, where it can, to a rank
    that no chain yet joins to the expert's other ranks. That matters more than any refinement of the mean loads.
    """
    layer, held = np.arange(len(loads)), copies[0].sum() // ep
    order = np.lexsort((-loads / copies, copies == 1), axis=1)
    queue = np.repeat(order, np.take_along_axis(copies, order, 1).ravel()).reshape(len(loads), -1)
    table, load = np.empty((len(loads), ep, held), int), np.zeros((len(loads), ep))
    filled, holding = np.zeros(load.shape, int), np.zeros(load.shape, bool)
    island, last = np.tile(np.arange(ep), (len(loads), 1)), np.full(len(loads), -1)
    for expert in queue.T:
        holding &= (expert == last)[:, None]
        linked = island == np.where(holding, island, -1).max(1, keepdims=True)
        # Taking the emptiest ranks first guarantees that later replicas still find ranks of their own.
        crowding = (2 * filled + linked) * (copies[layer, expert] > 1)[:, None]
        rank = np.where(holding | (filled == held), np.inf, crowding * 2 * ep + load).argmin(1)
        table[layer, rank, filled[layer, rank]] = last = expert
        filled[layer, rank] += 1
        load[layer, rank] += loads[layer, expert] / copies[layer, expert]
        holding[layer, rank] = True
        island = np.where(linked, island[layer, rank][:, None], island)
    return table.reshape(len(loads), -1)


def _without_twins(table: np.ndarray, ep: int) -> np.ndarray:
    """Other planners put an expert twice on a rank. The second slot is as good as empty."""
    by_rank = table.reshape(len(table), ep, -1)
    twin = np.tril(by_rank[..., :, None] == by_rank[..., None, :], -1).any(-1)
    return np.where(twin.reshape(table.shape), -1, table)
