"""Prefix caching for linear attention: one rank's index of state snapshots. It runs on the host only.

A recurrent state summarises every token so far, and cannot be rolled back. So a sequence can continue from cached pages
only at a length at which a snapshot was taken.
"""

import collections

from moe_jax.engine.cache.plan import CachePlan


class Snapshots:
    """An LRU cache of state snapshots, kept in the rows after the running sequences' slots.

    Attributes:
        copies: Pairs of a source row and a target row. The caller carries them out, in order, before the next step.
    """

    def __init__(self, plan: CachePlan) -> None:
        self._free = list(range(plan.num_slots, plan.num_slots + plan.num_snapshots))
        self._rows = collections.OrderedDict[bytes, int]()
        self.copies: list[tuple[int, int]] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._rows

    def save(self, key: bytes, slot: int) -> None:
        if key not in self._rows:
            self._rows[key] = self._free.pop() if self._free else self._rows.popitem(last=False)[1]
            self.copies.append((slot, self._rows[key]))

    def restore(self, key: bytes, slot: int) -> None:
        self._rows.move_to_end(key)
        self.copies.append((self._rows[key], slot))
