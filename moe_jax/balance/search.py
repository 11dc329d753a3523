"""Improving a placement by a few moves, the most gainful first.

A layer's cost is the sum over its ranks of `load ** 2 + 0.3 * fixed ** 2`. `load` is what an even split gives the rank,
and `fixed` is the part from experts with no replica, which no split can shed. Loads are scaled to a mean rank's.
Tables by expert have one more column than there are experts, which an empty slot's -1 picks.
"""

import numpy as np

_FIXED_WEIGHT = 0.3
_LEAST_GAIN = 1e-3  # For each slot that a move changes.
_CANDIDATES = 4  # Slots tried from the heaviest rank and from the lightest, and experts tried for another replica.


def _bins(table: np.ndarray, experts: int) -> np.ndarray:
    """Each slot's place in a flattened table by expert."""
    return np.where(table < 0, experts, table) + np.arange(len(table))[:, None] * (experts + 1)


def expected_peak(table: np.ndarray, loads: np.ndarray, ep: int) -> np.ndarray:
    """The busiest rank's load, halfway between an even split, which small steps use, and a levelled one."""
    bins = _bins(table, loads.shape[1])
    whole, weight, peaks = np.pad(loads, [(0, 0), (0, 1)]).take(bins), np.ones(table.shape), []
    for _ in range(12):
        load = whole * weight / np.bincount(bins.ravel(), weight.ravel()).take(bins)
        by_rank = load.reshape(len(table), ep, -1).sum(2)
        peaks.append(by_rank.max(1))
        weight /= np.clip(by_rank, 0.25, 4).repeat(table.shape[1] // ep, 1)
    return (peaks[0] + peaks[-1]) / 2


def improve(start: np.ndarray, loads: np.ndarray, ep: int, max_moves: int) -> np.ndarray:
    """Change at most `max_moves` slots of each layer."""
    table, active = start.copy(), np.arange(len(start))
    padded = np.pad(loads, [(0, 0), (0, 1)]).astype(np.float32)
    for _ in range(min(max_moves, start.shape[1])):
        state = _State(table[active], start[active], padded[active], ep, max_moves)
        (swap_gain, first, second), (gain, slot, expert) = state.best_swap(), state.best_replacement()
        replace = gain > np.maximum(swap_gain, _LEAST_GAIN)
        swap = (swap_gain > _LEAST_GAIN) & ~replace
        table[active[replace], slot[replace]] = expert[replace]
        layer, first, second = active[swap], first[swap], second[swap]
        table[layer, first], table[layer, second] = table[layer, second], table[layer, first]
        if not (active := active[swap | replace]).size:
            break
    return table


class _State:
    """Arrays are `[layers, slots]`, but for `loads` and `copies`, which are by expert."""

    def __init__(self, table: np.ndarray, start: np.ndarray, loads: np.ndarray, ep: int, max_moves: int) -> None:
        layers, slots = table.shape
        self.table, self.loads, self.held, self.layer = table, loads, slots // ep, np.arange(layers)[:, None]
        self.rank = np.arange(slots) // self.held
        self.price = (table == start).astype(np.float32)  # A slot that has changed can change again for nothing.
        self.budget = (max_moves - (table != start).sum(1)).astype(np.float32)[:, None, None]
        self.bins = _bins(table, loads.shape[1] - 1)
        self.copies = self._by_expert(None)
        self.holds = np.zeros((*loads.shape, ep), bool)
        self.holds.put(self.bins * ep + self.rank, True)
        self.own_copies, self.whole = self.copies.take(self.bins), loads.take(self.bins)
        self.load = self.whole / self.own_copies
        self.fixed = self.load * (self.own_copies == 1)
        self.rank_load, self.rank_fixed = (
            x.reshape(layers, ep, -1).sum(2).repeat(self.held, 1) for x in (self.load, self.fixed)
        )

    def _by_expert(self, by_slot: np.ndarray | None) -> np.ndarray:
        sums = np.bincount(self.bins.ravel(), None if by_slot is None else by_slot.ravel(), self.loads.size)
        return sums.astype(np.float32).reshape(self.loads.shape)

    def best_swap(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gain, and the two slots. The first is one of the heaviest rank's or of the lightest's."""
        layer, table, count = self.layer, self.table, min(_CANDIDATES, self.held)
        strain = (self.rank_load + _FIXED_WEIGHT * self.rank_fixed)[:, :: self.held]
        ranks = np.stack([strain.argmax(1), strain.argmin(1)], 1)
        order = self.load.reshape(len(table), -1, self.held)[layer, ranks].argsort(2, kind="stable")
        spread = np.arange(count) * (self.held - 1) // max(1, count - 1)
        first = (ranks[..., None] * self.held + order[..., spread]).reshape(len(table), -1)

        def gain_in(part: np.ndarray, whole: np.ndarray, weight: float) -> np.ndarray:
            part, rest = part * (2 * weight), whole - part
            return (part[layer, first][..., None] - part[:, None]) * (rest[layer, first][..., None] - rest[:, None])

        gain = gain_in(self.load, self.rank_load, 1) + gain_in(self.fixed, self.rank_fixed, _FIXED_WEIGHT)
        # Neither expert may already be on the other's rank, and a swap never moves an empty slot.
        barred = self.holds.take(self.bins[:, None] * strain.shape[1] + ranks[..., None]) | (table < 0)[:, None]
        mover = table[layer, first]
        barred = barred.repeat(count, 1) | (self.holds[layer, mover] | (mover < 0)[..., None]).repeat(self.held, 2)
        best, pick, second = self._best(gain, barred, self.price[layer, first][..., None] + self.price[:, None])
        return best, first[layer[:, 0], pick], second

    def best_replacement(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The gain, a slot that holds a spare replica or nothing, and the expert to put there.

        A rank that holds both experts gains a little more than is counted here, so the cost always falls.
        """
        layer, empty, loads, copies = self.layer, self.table < 0, self.loads[:, :-1], self.copies[:, :-1]
        holders_load, holders_fixed = self._by_expert(self.rank_load), self._by_expert(self.rank_fixed)

        # What the other holders of the slot's expert take on.
        whole, others = self.whole, self.own_copies - 1
        extra = whole / np.maximum(others, 1) - self.load
        loss = extra * (2 * (holders_load.take(self.bins) - self.rank_load) + others * extra)
        loss += (others == 1) * whole * (2 * (holders_fixed.take(self.bins) - self.rank_fixed) + whole) * _FIXED_WEIGHT
        loss -= self.load * (2 * self.rank_load - self.load)
        loss[empty] = -1000  # An idle slot is filled before all else.

        # What the holders of each expert would shed.
        share = loads / (copies + 1)
        shed = share / copies
        relief = shed * (2 * holders_load[:, :-1] - copies * shed) - share * share
        relief += (copies == 1) * loads * (2 * holders_fixed[:, :-1] - loads) * _FIXED_WEIGHT
        promise = np.where(copies < self.holds.shape[2], relief - 2 * share, -np.inf)
        picks = []
        for _ in range(_CANDIDATES):
            picks.append(promise.argmax(1))
            promise[layer[:, 0], picks[-1]] = -np.inf
        if empty.any():  # The best experts may all be on its rank already.
            picks.append(self.holds[layer[:, 0], :-1, empty.argmax(1) // self.held].argmin(1))
        expert = np.stack(picks, 1)

        left = 2 * (self.rank_load - self.load)[:, None]
        gain = relief[layer, expert][..., None] - share[layer, expert][..., None] * left - loss[:, None]
        barred = ((others == 0) & ~empty)[:, None] | self.holds[layer, expert].repeat(self.held, 2)
        best, pick, slot = self._best(gain, barred, self.price[:, None])
        return best, slot, expert[layer[:, 0], pick]

    def _best(self, gain: np.ndarray, barred: np.ndarray, price: np.ndarray) -> tuple[np.ndarray, ...]:
        """The best gain for its price in each layer's `[candidates, slots]`, and where it is."""
        gain *= ~barred & (price <= self.budget)
        gain /= price + 0.25
        value = gain.reshape(len(gain), -1)
        best = value.argmax(1)
        return value[self.layer[:, 0], best], *np.divmod(best, gain.shape[2])
