"""Improving a placement by a few moves. Each is the one that lowers the cost most for the slots that it changes."""

import numpy as np

from moe_jax.balance.cost import Gains, Network

_LEAST_GAIN = 5e-4  # For each slot that a move changes.
_CANDIDATES = 4  # Slots tried from the heaviest rank and from the lightest, and experts tried for another replica.
_NETWORK_PRICE = 8  # A move between machines must gain this many times as much, since NVLink is about that much faster.
_FILLING_GAIN = 1000  # An idle slot is filled before all else.


def improve(start: np.ndarray, loads: np.ndarray, ep: int, ranks_per_machine: int, max_moves: int) -> np.ndarray:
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
