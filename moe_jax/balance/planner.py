"""The EPLB planner: a placement from the experts' loads, and the way from one placement to the next.

A greedy first placement is improved by a local search, on the host and for all layers at once. It uses no random
numbers, and only arithmetic that rounds alike on every CPU, so all hosts plan alike.
"""

import numpy as np
from numpy.typing import ArrayLike

from moe_jax.balance.cost import Gains, Network, bins_of
from moe_jax.balance.placement import MAX_RANKS, MAX_SLOTS, Placement, as_loads, as_placement, check_sizes, twins
from moe_jax.errors import MoEJaxError, check_at_most, check_count, divisors

# A layer is left alone unless its busiest rank would shed this share of a mean rank's load.
_NEGLIGIBLE = 0.02
_POLISHING_MOVES = 12  # More gain little.
_PERCENT_MOVED = 15  # Of a layer's slots, by default.
_LEAST_GAIN = 5e-4  # For each slot that a move changes.
_CANDIDATES = 4  # Slots tried from the heaviest rank and from the lightest, and experts tried for another replica.
_NETWORK_PRICE = 8  # A move between machines must gain this many times as much, since NVLink is about that much faster.
_FILLING_GAIN = 1000  # An idle slot is filled before all else.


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
        return Placement(_improve(dealt, values, ep, ranks_per_machine, min(num_slots, _POLISHING_MOVES)), ep, experts)

    as_placement(previous).require(
        "the plan is for", num_layers=layers, num_experts=experts, num_slots=num_slots, ep=ep
    )
    old = previous.slot_to_expert
    start = np.where(twins(previous), -1, old)  # Other planners may repeat an expert on a rank. That slot is free.
    new = _improve(start, values, ep, ranks_per_machine, min(num_slots, max_moves))
    new = np.where(new < 0, old, new)
    worthwhile = (_expected_peak(old, values, ep) - _expected_peak(new, values, ep) > _NEGLIGIBLE) & ~idle
    return Placement(np.where((worthwhile | (start != old).any(1))[:, None], new, old), ep, experts)


def step_towards(start: np.ndarray, target: np.ndarray, ep: int, max_moves: int) -> np.ndarray:
    """A layer's slots, with at most `max_moves` of them changed on the way to `target`. Every expert keeps a slot.

    With `max_moves` of 2 or more it always gets nearer. The changes are spread over the ranks, to arrive together.
    """
    row, rank = start, np.arange(len(start)) // (len(start) // ep)
    while (wrong := np.flatnonzero(row != target)).size:
        changed, new = row != start, row.copy()
        copies = np.bincount(row + 1)[row + 1]
        if (spare := wrong[(row[wrong] < 0) | (copies[wrong] > 1)]).size:
            slot = spare[np.bincount(rank[changed], minlength=ep)[rank[spare]].argmin()]
            new[slot] = target[slot]
        else:
            # Only cycles of unreplicated experts are left. A swap puts one right, and parks the other in its place.
            # Carrying on from a parked expert changes one more slot, and not two.
            slot = wrong[changed[wrong].argmax()]
            source = wrong[(row[wrong] == target[slot]).argmax()]
            new[slot], new[source] = row[source], row[slot]
        if (new != start).sum() > max_moves:
            break
        row = new
    return row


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


def _improve(start: np.ndarray, loads: np.ndarray, ep: int, ranks_per_machine: int, max_moves: int) -> np.ndarray:
    """`start` with up to `max_moves` slots changed in each layer, by swaps and by replacing spare copies."""
    network = Network(start, loads, ep, ranks_per_machine)
    for _ in range(max_moves):
        moves = _Moves(network, start, max_moves)
        (swap_gain, first, second), (gain, slot, expert) = moves.best_swap(), moves.best_replacement()
        replace = gain > np.maximum(swap_gain, _LEAST_GAIN)
        swap = (swap_gain > _LEAST_GAIN) & ~replace
        if not (replace | swap).any():
            break
        network.replace(np.flatnonzero(replace), slot[replace], expert[replace])
        network.swap(np.flatnonzero(swap), first[swap], second[swap])
    return network.table


class _Moves:
    """The moves that are open to each layer, within what is left of its budget."""

    def __init__(self, network: Network, start: np.ndarray, max_moves: int) -> None:
        self.network, self.gains, self.layer = network, Gains(network), np.arange(len(start))
        self.price = (network.table == start).astype(np.float32)  # A slot that has changed can change again for free.
        self.budget = (max_moves - (network.table != start).sum(1)).astype(np.float32)

    def best_swap(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each layer's best swap: its gain and its two slots. The first is on the heaviest rank or the lightest."""
        network, gains, layer = self.network, self.gains, self.layer[:, None]
        lone, held = gains.copies == 1, len(network.rank) // network.ep
        ranks = np.stack([gains.strain.argmax(1), gains.strain.argmin(1)], 1)
        # Of each rank's unreplicated experts, try some that range from the lightest to the heaviest.
        loads = np.where(lone, gains.load, np.inf).reshape(len(lone), -1, held)[layer, ranks]
        last = np.maximum(np.isfinite(loads).sum(2, keepdims=True) - 1, 0)
        picks = np.arange(_CANDIDATES) * last // (_CANDIDATES - 1)
        first = ranks[..., None] * held + np.take_along_axis(loads.argsort(2, kind="stable"), picks, 2)
        first = first.reshape(len(lone), -1)

        gain, own = gains.of_swaps(first), network.rank[first][..., None]
        if (size := network.ranks_per_machine) < network.ep:
            gain[own // size != network.rank // size] /= _NETWORK_PRICE
        allowed = lone[layer, first][..., None] & lone[:, None] & (own != network.rank)
        best, pick, second = self._best(gain, allowed, self.price[layer, first][..., None] + self.price[:, None])
        return best, first[self.layer, pick], second

    def best_replacement(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each layer's best replacement: its gain, a slot that holds a spare copy or nothing, and the expert for it."""
        network, gains, empty = self.network, self.gains, self.network.table < 0
        promise = np.where(network.copies[:, :-1] < network.ep, gains.promise(), -np.inf)
        picks = []
        for _ in range(_CANDIDATES):
            picks.append(promise.argmax(1))
            promise[self.layer, picks[-1]] = -np.inf
        if empty.any():  # The best experts may all be on the empty slot's rank already.
            picks.append(network.holds[self.layer, :-1, network.rank[empty.argmax(1)]].argmin(1))
        expert = np.stack(picks, 1)

        # Slots that may be given up come first, and as many are tried as any layer has.
        layer, spare = self.layer[:, None], gains.copies != 1
        slot = (~spare).argsort(1, kind="stable")[:, : max(1, spare.sum(1).max())]
        gain = gains.of_replacements(expert, slot) + _FILLING_GAIN * empty[layer, slot][:, None]
        if (size := network.ranks_per_machine) < network.ep:
            on_machine = network.holds[layer, expert].reshape(*expert.shape, -1, size).any(3)
            gain[~np.take_along_axis(on_machine, network.rank[slot][:, None] // size, 2)] /= _NETWORK_PRICE
        held = network.holds[layer[..., None], expert[..., None], network.rank[slot][:, None]]
        best, pick, place = self._best(gain, spare[layer, slot][:, None] & ~held, self.price[layer, slot][:, None])
        return best, slot[self.layer, place], expert[self.layer, pick]

    def _best(self, gain: np.ndarray, allowed: np.ndarray, price: np.ndarray) -> tuple[np.ndarray, ...]:
        """The best gain for its price in each layer's `[candidates, slots]`, and where it is."""
        gain *= allowed & (price <= self.budget[:, None, None])
        gain /= price + 0.25
        value = gain.reshape(len(gain), -1)
        best = value.argmax(1)
        return value[self.layer, best], *np.divmod(best, gain.shape[2])
