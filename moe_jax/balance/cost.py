"""The planner's model of how unevenly a placement loads the ranks, and of what a change to it would gain.

Loads are scaled so that a mean rank's is 1. The split of a step passes load between ranks that share an expert, much as
current passes through a network of resistors. So the ranks form a graph, in which each replicated expert joins its
holders with a conductance in proportion to its load. With `d` the ranks' loads under an even split, `L` the graph's
Laplacian and `G` the inverse of `I + L`, the levelled loads are about `G d`. A layer's cost is the sum of:

- `d' G d`, the unevenness that is left, together with the effort of levelling;
- `-log det(I + L)`, which falls as the ranks are better joined, and so can level loads that were not foreseen;
- the squares of the ranks' fixed loads, those of experts with no replica, which no split can shed;
- the number of machines that could have had one of an expert's copies and have none.

Giving an expert a copy on rank `r`, or taking one away, changes `d` by a multiple of `v`, and `L` by a multiple of
`v v'`, where `v` is `r`'s unit vector less the mean of the holders'. Woodbury's identity then gives its gain.
"""

import numpy as np

_CONDUCTANCE = 3.0  # For each unit of an expert's load.
# The weights of the last three terms.
_JOINED, _FIXED, _SPREAD = 0.02, 0.1, 0.05


class Network:
    """The graph of ranks for several layers, with `G` kept up to date as slots change. No rank has an expert twice.

    Tables by expert have one more column than there are experts, which an empty slot's -1 picks.

    Attributes:
        table: `[layers, slots]`, the expert in each slot.
        loads, copies: `[layers, experts]`, each expert's load and its number of slots.
        holds: `[layers, experts, ranks]`, whether a rank has a copy of an expert.
        rank: `[slots]`, the rank of each slot.
    """

    def __init__(self, table: np.ndarray, loads: np.ndarray, ep: int, ranks_per_machine: int) -> None:
        layers, slots = table.shape
        self.table, self.loads = table.copy(), np.pad(loads, [(0, 0), (0, 1)])
        self.ep, self.ranks_per_machine, self.rank = ep, ranks_per_machine, np.arange(slots) // (slots // ep)
        self.copies, self.holds = np.zeros(self.loads.shape, int), np.zeros((*self.loads.shape, ep), bool)
        self.inverse = np.tile(np.eye(ep), (layers, 1, 1))

        # An expert's first copy joins no ranks, so those are entered all at once. The others follow one by one.
        is_first = np.zeros(table.shape, bool)
        is_first.put(np.unique(bins_of(table, loads.shape[1]), return_index=True)[1], True)
        layer, slot = np.nonzero(is_first & (table >= 0))
        self.copies[layer, table[layer, slot]] = 1
        self.holds[layer, table[layer, slot], self.rank[slot]] = True
        waiting = ~is_first & (table >= 0)
        while (layer := np.flatnonzero(waiting.any(1))).size:
            slot = waiting[layer].argmax(1)
            waiting[layer, slot] = False
            self._change_copies(layer, slot, +1)

    def replace(self, layer: np.ndarray, slot: np.ndarray, expert: np.ndarray) -> None:
        """In each of these layers, put an expert in a slot that is empty or holds a spare copy."""
        filled = self.table[layer, slot] >= 0
        self._change_copies(layer[filled], slot[filled], -1)
        self.table[layer, slot] = expert
        self._change_copies(layer, slot, +1)

    def swap(self, layer: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
        """In each of these layers, exchange two experts that have no replica. The graph stays as it is."""
        one, other = self.table[layer, first], self.table[layer, second]
        self.table[layer, first], self.table[layer, second] = other, one
        self.holds[layer, one], self.holds[layer, other] = self.holds[layer, other], self.holds[layer, one]

    def mean_rows(self, layer: np.ndarray, expert: np.ndarray) -> np.ndarray:
        """`[pairs, ranks]`: for each pair of a layer and an expert, the mean of its holders' rows of `G`."""
        pair, rank = np.nonzero(self.holds[layer, expert])
        copies = self.copies[layer, expert]
        return np.add.reduceat(self.inverse[layer[pair], rank], copies.cumsum() - copies) / copies[:, None]

    def _change_copies(self, layer: np.ndarray, slot: np.ndarray, step: int) -> None:
        """Count the slot's expert as held there (+1), or no longer (-1)."""
        expert, rank = self.table[layer, slot], self.rank[slot]
        copies = self.copies[layer, expert]
        v = (np.arange(self.ep) == rank[:, None]) - self.holds[layer, expert] / copies[:, None]
        _, conductance = _multiples(self.loads[layer, expert], copies, step)
        gv = self.inverse[layer, rank] - self.mean_rows(layer, expert)
        scaled = gv * (conductance / (1 + conductance * (gv * v).sum(1)))[:, None]
        for index, column, row in zip(layer, scaled, gv, strict=True):  # In place, and while it is in the CPU's cache.
            self.inverse[index] -= column[:, None] * row
        self.copies[layer, expert] += step
        self.holds[layer, expert, rank] = step > 0


def bins_of(table: np.ndarray, experts: int) -> np.ndarray:
    """Each slot's place in a flattened table by expert."""
    return np.where(table < 0, experts, table) + np.arange(len(table))[:, None] * (experts + 1)


def _multiples(load: np.ndarray, copies: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """The multiples of `v` and of `v v'` by which `d` and `L` change, as an expert's copies go up or down by one."""
    share = step * load / np.maximum(copies + step, 1)
    return share, _CONDUCTANCE * copies * share


class Gains:
    """The gains of candidate moves: how much each would lower the cost of a `Network` as it now stands.

    Attributes:
        copies, load: `[layers, slots]`, those of each slot's expert.
        strain: `[layers, ranks]`, how fast the cost grows with a rank's fixed load.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._layer = network, np.arange(len(network.table))[:, None]
        self._bins = bins_of(network.table, network.loads.shape[1] - 1)
        self.copies, self.load = network.copies.take(self._bins), network.loads.take(self._bins)
        even = self._by_rank(self.load / np.maximum(self.copies, 1))
        self._levelled = (network.inverse * even[:, None]).sum(2)
        self._fixed = self._by_rank(self.load * (self.copies == 1))
        self._diagonal = network.inverse.diagonal(axis1=1, axis2=2)
        self.strain = self._levelled + _FIXED * self._fixed

    def _by_rank(self, by_slot: np.ndarray) -> np.ndarray:
        return by_slot.reshape(len(by_slot), self._network.ep, -1).sum(2)

    def of_swaps(self, first: np.ndarray) -> np.ndarray:
        """`[layers, candidates, slots]`: the gain of swapping each of `first` with each slot, if unreplicated."""
        layer, own = self._layer, self._network.rank[first]
        slope = 2 * (self.strain[layer, own][..., None] - self.strain[:, None])
        between = self._network.inverse[layer, own]
        curvature = self._diagonal[layer, own][..., None] + self._diagonal[:, None] - 2 * between + 2 * _FIXED
        # These are the search's largest arrays, so they are float32.
        held = self.load.shape[1] // self._network.ep
        slope, curvature = (x.astype(np.float32).repeat(held, 2) for x in (slope, curvature))
        load = self.load.astype(np.float32)
        shed = load[layer, first][..., None] - load[:, None]
        return shed * (slope - shed * curvature)

    def promise(self) -> np.ndarray:
        """`[layers, experts]`, a cheap guess at which experts would gain most from another copy."""
        loads, copies = self._network.loads[:, :-1], self._network.copies[:, :-1]
        excess = (self.strain - self.strain.min(1, keepdims=True))[:, self._network.rank]
        summed = np.bincount(self._bins.ravel(), excess.ravel(), self._network.loads.size).reshape(len(loads), -1)
        return loads / (copies + 1) * (summed[:, :-1] / copies + _JOINED)

    def of_replacements(self, expert: np.ndarray, slot: np.ndarray) -> np.ndarray:
        """The gain of putting each of `expert` in each of `slot`, as `[layers, experts, slots]`.

        The slots must include all that hold a replicated expert. A gain holds where the slot is empty or is one of
        those, and its rank lacks the expert.
        """
        return _Replacements(self._network, expert, slot).gain(self._levelled, self._fixed)


class _Replacements:
    """The gains of replacing each slot's `old` expert by each `new` one. Arrays are `[layers, experts, slots]`."""

    def __init__(self, network: Network, expert: np.ndarray, slot: np.ndarray) -> None:
        self.network, self.layer = network, np.arange(len(slot))[:, None, None]
        self.new, self.old = expert[..., None], network.table[self.layer, slot[:, None]]
        self.rank = network.rank[slot][:, None]
        self.new_copies, self.old_copies = (network.copies[self.layer, x] for x in (self.new, self.old))
        self.new_load = network.loads[self.layer, self.new]
        self.old_load = network.loads[self.layer, self.old] * (self.old_copies > 1)
        self.new_holders = network.holds[self.layer[..., 0], expert] / self.new_copies

    def gain(self, levelled: np.ndarray, fixed: np.ndarray) -> np.ndarray:
        return self._network_gain(levelled) + _FIXED * self._fixed_gain(fixed) + _SPREAD * self._spread_gain()

    def _over_old_holders(self, by_slot: np.ndarray) -> np.ndarray:
        """For each slot, the mean over the slots that hold the same expert."""
        rows = np.arange(by_slot[..., 0].size).reshape(*by_slot.shape[:2], 1)
        bins = rows * self.network.loads.shape[1] + self.old + 1
        return np.bincount(bins.ravel(), by_slot.ravel()).take(bins) / np.maximum(self.old_copies, 1)

    def _over_new_holders(self, by_rank: np.ndarray) -> np.ndarray:
        """The mean of `[layers, experts or 1, ranks]` over each new expert's holders."""
        return (self.new_holders * by_rank).sum(2, keepdims=True)

    def _network_gain(self, levelled: np.ndarray) -> np.ndarray:
        """The gain in the first two terms. `old_g_new` is `v' G v` with the old and new copies' `v`, and so on."""
        network, layer, rank = self.network, self.layer, self.rank
        diagonal = network.inverse[layer, rank, rank]
        new_rows = network.mean_rows(layer.repeat(self.new.shape[1]), self.new.ravel()).reshape(self.new_holders.shape)
        new_here = np.take_along_axis(new_rows, rank, 2)
        old_here = (network.inverse[layer, rank] * network.holds[layer, self.old]).sum(3)
        old_here /= np.maximum(self.old_copies, 1)
        old_g_old = diagonal - 2 * old_here + self._over_old_holders(old_here)
        new_g_new = diagonal - 2 * new_here + self._over_new_holders(new_rows)
        old_g_new = diagonal - old_here - new_here + self._over_old_holders(new_here)
        here = levelled[layer, rank]
        old_g_d, new_g_d = here - self._over_old_holders(here), here - self._over_new_holders(levelled[:, None])

        # First d changes, and then G.
        old_share, old_link = _multiples(self.old_load, self.old_copies, -1)
        new_share, new_link = _multiples(self.new_load, self.new_copies, +1)
        old_after = old_g_d + old_share * old_g_old + new_share * old_g_new
        new_after = new_g_d + old_share * old_g_new + new_share * new_g_new
        rise = old_share * (old_g_d + old_after) + new_share * (new_g_d + new_after)
        old_factor, new_factor = 1 + old_link * old_g_old, 1 + new_link * new_g_new
        coupling = old_link * new_link * old_g_new
        growth = old_factor * new_factor - coupling * old_g_new  # The ratio of the determinants.
        fall = old_link * new_factor * old_after**2 + new_link * old_factor * new_after**2
        fall -= 2 * coupling * old_after * new_after
        log_growth = 2 * (growth - 1) / (growth + 1)  # Near enough, and np.log rounds differently on some CPUs.
        return fall / growth - rise + _JOINED * log_growth

    def _fixed_gain(self, fixed: np.ndarray) -> np.ndarray:
        """The gain in the fixed loads' term. A rank that holds both experts gains a little more than is counted."""
        freed = self.new_load * (2 * self._over_new_holders(fixed[:, None]) - self.new_load)
        here = fixed[self.layer, self.rank]
        on_last_holder = 2 * self._over_old_holders(here) - here
        pinned = self.old_load * (2 * on_last_holder + self.old_load)
        return (self.new_copies == 1) * freed - (self.old_copies == 2) * pinned

    def _spread_gain(self) -> np.ndarray | int:
        network, layer, size = self.network, self.layer, self.network.ranks_per_machine
        if (machines := network.ep // size) == 1:
            return 0
        by_machine = network.holds.reshape(*network.copies.shape, machines, size)
        reached = (by_machine[layer, self.new, self.rank // size].sum(3) == 0).astype(int)
        left = (by_machine[layer, self.old, self.rank // size].sum(3) == 1).astype(int)
        # An expert could be on as many machines as it has copies, so that bound moves too.
        return reached - (self.new_copies < machines) - left + ((self.old >= 0) & (self.old_copies <= machines))
