"""The EPLB planner: a placement from the experts' loads. Host code, run on all layers at once.

It uses no random numbers, and only arithmetic that rounds alike on every CPU, so all hosts plan alike.
"""

import numpy as np
from numpy.typing import ArrayLike

from moe_jax.balance.cost import bins_of
from moe_jax.balance.limits import MAX_RANKS, MAX_SLOTS
from moe_jax.balance.placement import Placement, as_loads, as_placement, check_sizes, twins
from moe_jax.balance.search import improve
from moe_jax.errors import MoEJaxError, check_at_most, check_count, divisors

# A layer is left alone unless its busiest rank would shed this share of a mean rank's load.
_NEGLIGIBLE = 0.02
_POLISHING_MOVES = 12  # More gain little.
_PERCENT_MOVED = 15  # Of a layer's slots, by default.


def plan(
    loads: ArrayLike,
    num_slots: int,
    ep: int,
    previous: Placement | None = None,
    max_moves: int | None = None,
    *,
    ranks_per_machine: int | None = None,
) -> Placement:
    """A placement that levels the ranks, and gives the spare slots to hot experts, never two copies on one rank.

    Args:
        loads: `[layers, experts]`, or one layer's `[experts]`. Only their proportions within a layer matter.
        previous: Start from this placement, and leave a layer as it is where the gain would be negligible.
        max_moves: With `previous`, the most slots of a layer that may change. By default 15%, and at least 2.
        ranks_per_machine: Each run of this many ranks shares a machine. An expert's replicas are then spread over the
            machines, and moves inside one are preferred. By default, there is one machine.
    """
    values = as_loads("loads", loads)
    layers, experts = values.shape
    check_at_most("ep", ep, MAX_RANKS)
    check_at_most("num_slots", num_slots, MAX_SLOTS)
    check_sizes(experts, num_slots, ep)
    if max_moves is None:
        max_moves = max(2, num_slots * _PERCENT_MOVED // 100)
    check_count("max_moves", max_moves, minimum=0)
    if ranks_per_machine is None:
        ranks_per_machine = ep
    check_count("ranks_per_machine", ranks_per_machine)
    if ep % ranks_per_machine:
        raise MoEJaxError(
            f"ranks_per_machine = {ranks_per_machine} must divide ep = {ep}. Choose from: {divisors(ep)}."
        )
    idle = ~values.any(1)
    values[idle] = 1
    values /= values.max(1, keepdims=True)  # First, so that the sum cannot overflow.
    values *= ep / values.sum(1, keepdims=True)  # A mean rank's load is now 1.
    if previous is None:
        dealt = _deal(values, _replicate(values, num_slots, ep), ep, ranks_per_machine)
        return Placement(improve(dealt, values, ep, ranks_per_machine, min(num_slots, _POLISHING_MOVES)), ep, experts)

    as_placement(previous).require(
        "the plan is for", num_layers=layers, num_experts=experts, num_slots=num_slots, ep=ep
    )
    old = previous.slot_to_expert
    start = np.where(twins(previous), -1, old)  # Other planners may repeat an expert on a rank. That slot is free.
    new = improve(start, values, ep, ranks_per_machine, min(num_slots, max_moves))
    new = np.where(new < 0, old, new)
    worthwhile = (_expected_peak(old, values, ep) - _expected_peak(new, values, ep) > _NEGLIGIBLE) & ~idle
    return Placement(np.where((worthwhile | (start != old).any(1))[:, None], new, old), ep, experts)


def _expected_peak(table: np.ndarray, loads: np.ndarray, ep: int) -> np.ndarray:
    """The busiest rank's load, halfway between an even split and a levelled one, since steps stray from the mean."""
    bins = bins_of(table, loads.shape[1])
    whole, weight, peaks = np.pad(loads, [(0, 0), (0, 1)]).take(bins), np.ones(table.shape), []
    for _ in range(12):
        load = whole * weight / np.bincount(bins.ravel(), weight.ravel()).take(bins)
        by_rank = load.reshape(len(table), ep, -1).sum(2)
        peaks.append(by_rank.max(1))
        weight /= np.clip(by_rank, 0.25, 4).repeat(table.shape[1] // ep, 1)
    return (peaks[0] + peaks[-1]) / 2


def _replicate(loads: np.ndarray, num_slots: int, ep: int) -> np.ndarray:
    """Each expert's number of copies. Each spare slot goes to the expert with the most load on each copy."""
    copies = np.ones(loads.shape, int)
    for _ in range(num_slots - loads.shape[1]):
        copies[np.arange(len(loads)), np.where(copies < ep, loads / copies, -1).argmax(1)] += 1
    return copies


def _deal(loads: np.ndarray, copies: np.ndarray, ep: int, ranks_per_machine: int) -> np.ndarray:
    """A greedy first placement: replicated experts, then the others, heaviest first, each to the lightest rank.

    The per-step split can pass load only along a chain of shared experts. So a replica goes, where it can, to a rank
    that no chain yet joins to the expert's other ranks. That matters more than any refinement of the mean loads.
    Among such ranks, it goes to the machine that has the fewest of its copies.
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
        on_machine = holding.reshape(len(loads), -1, ranks_per_machine).sum(2)
        crowded_machine = (on_machine > on_machine.min(1, keepdims=True)).repeat(ranks_per_machine, 1)
        # Taking the emptiest ranks first guarantees that later replicas still find ranks of their own.
        crowding = (4 * filled + 2 * linked + crowded_machine) * (copies[layer, expert] > 1)[:, None]
        rank = np.where(holding | (filled == held), np.inf, crowding * 2 * ep + load).argmin(1)
        table[layer, rank, filled[layer, rank]] = last = expert
        filled[layer, rank] += 1
        load[layer, rank] += loads[layer, expert] / copies[layer, expert]
        holding[layer, rank] = True
        island = np.where(linked, island[layer, rank][:, None], island)
    return table.reshape(len(loads), -1)
