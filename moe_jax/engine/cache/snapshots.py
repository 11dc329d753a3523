"""One DP rank's snapshots of sequences' states, such as linear attention's. It runs on the host only."""

import collections

from moe_jax.engine.cache.plan import CachePlan


class Snapshots:
    """An LRU cache of snapshots, kept in the rows after the running sequences' slots.

    A running sequence may also hold a row, in which its state is saved again as its reply grows.

    Attributes:
        copies: Pairs of a source row and a target row. The caller carries them out, in order, before the next step.
    """

    def __init__(self, plan: CachePlan) -> None:
        self._free = list(range(plan.num_slots, plan.num_slots + plan.num_snapshots))
        self._rows = collections.OrderedDict[bytes, int]()
        self._held: dict[int, int] = {}  # By slot.
        self._most_held = plan.num_snapshots // 2  # So that a large batch does not push out a shared prefix.
        self._anchors: dict[bytes, bytes] = {}
        self.copies: list[tuple[int, int]] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._rows

    def save(self, key: bytes, slot: int) -> None:
        if key not in self._rows:
            self._rows[key] = self._take_row()
            self.copies.append((slot, self._rows[key]))

    def restore(self, key: bytes, slot: int) -> bytes | None:
        """Copy a snapshot to a slot. Returns its anchor, if it has one."""
        self._rows.move_to_end(key)
        self.copies.append((self._rows[key], slot))
        return self._anchors.get(key)

    def hold(self, slot: int) -> bool:
        """Save a slot's state in the row that it holds. False if it holds none, and none is spare."""
        if slot not in self._held:
            if len(self._held) == self._most_held:
                return False
            self._held[slot] = self._take_row()
        self.copies.append((slot, self._held[slot]))
        return True

    def let_go(self, slot: int, key: bytes | None) -> None:
        """Put the row that a slot holds into the cache, or with no `key` free it."""
        row = self._held.pop(slot)
        if key is None or key in self._rows:
            self._free.append(row)
        else:
            self._rows[key] = row

    def anchor(self, key: bytes, anchor: bytes) -> None:
        """Count an earlier snapshot as used now, and have `restore` name it for `key`."""
        if key in self._rows and anchor in self._rows:
            self._anchors[key] = anchor
            self._rows.move_to_end(anchor)

    def _take_row(self) -> int:
        if self._free:
            return self._free.pop()
        key, row = self._rows.popitem(last=False)
        self._anchors.pop(key, None)
        return row
