"""Arrays with a share for each DP rank: their shapes, their padding, and a table with a row for each request."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from moe_jax.sharding import Partition, hosts


def on_ranks(partition: Partition, fn: Callable[..., Any], in_specs: Any, out_spec: Any, *, donate: int = 0) -> Any:
    """Wrap `fn` in `jit` and `shard_map`, donating its first `donate` arguments."""
    mesh = partition.layout.mesh
    run = partition.automatic(lambda *args: partition.per_rank(fn, in_specs, out_spec)(*args), out_spec)
    return jax.jit(run, donate_argnums=range(donate), out_shardings=mesh and jax.NamedSharding(mesh, out_spec))


def shares(partition: Partition, *shape: int, dtype: Any = np.int32) -> Any:
    """Return the `ShapeDtypeStruct` of an array in which each DP rank has a shard of this `shape`."""
    whole = (partition.size("tokens") * shape[0], *shape[1:])
    return jax.ShapeDtypeStruct(whole, dtype, sharding=partition.sharding("tokens"))


def places(counts: np.ndarray, width: int) -> np.ndarray:
    """Return the items' indices in a padded array, where rank `r` has `counts[r]` items in a shard of `width`."""
    gaps = np.arange(len(counts)) * width - (counts.cumsum() - counts)
    return np.arange(counts.sum()) + gaps.repeat(counts)


def padded(values: np.ndarray, where: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    if len(where) == size:
        return values.astype(np.int32)
    whole = np.full(size, fill, np.int32)
    whole[where] = values
    return whole


def joined(fields: Sequence[Any], ranks: int) -> Int[np.ndarray, "ranks width"]:
    """Padded arrays as one, with a row for each rank. Each array that a program takes is a transfer to every device."""
    return np.concatenate([field.reshape(ranks, -1) for field in fields], 1)


def parted(row: Int[Array, "1 width"], sizes: Sequence[int]) -> list[Array]:
    """The reverse of `joined`, for one rank, whose shares have these sizes."""
    return jnp.split(row[0], np.cumsum(sizes)[:-1])


_CLEARED_AT_ONCE = 4  # Rows on each rank.


class SlotTable:
    """An int32 table with a row for each batch slot of every rank. Only the entries that change are sent to it.

    No entry may be set twice between two flushes.

    Args:
        batch: The entries that each rank writes per call. A fixed size means one compiled program.
    """

    def __init__(self, partition: Partition, slots: int, columns: int, batch: int) -> None:
        self._partition, self._slots, self._batch = partition, slots, batch
        self._ranks, self._sharding = partition.size("tokens"), partition.sharding("tokens")
        self.array: Array = hosts.put(np.zeros((self._ranks * slots, columns), np.int32), self._sharding)
        self._cleared: list[int] = []
        self._rows: list[int] = []
        self._columns: list[int] = []
        self._values: list[int] = []
        self.flush(always=True)  # Compile the writer now.

    def clear(self, row: int) -> None:
        """Zero a row, before any entries are set."""
        self._cleared.append(row)

    def set(self, row: int, columns: Iterable[int], values: list[int]) -> None:
        self._rows += [row] * len(values)
        self._columns += columns
        self._values += values

    def flush(self, *, always: bool = False) -> None:
        if not (self._rows or self._cleared or always):
            return
        cleared = self._by_rank(np.array([self._cleared], np.int32).T, _CLEARED_AT_ONCE)
        entries = self._by_rank(np.array([self._rows, self._columns, self._values], np.int32).T, self._batch)
        self._cleared, self._rows, self._columns, self._values = [], [], [], []
        # The last rows to be cleared go with the first entries.
        calls = [(rows, np.full_like(entries[0], -1)) for rows in cleared[:-1]] + [(cleared[-1], entries[0])]
        calls += [(np.full_like(cleared[0], -1), some) for some in entries[1:]]
        write = _writer(self._partition)
        for call in calls:
            self.array = write(self.array, hosts.as_arguments(joined(call, self._ranks), self._sharding))

    def _by_rank(self, items: np.ndarray, batch: int) -> np.ndarray:
        """Lay items out as `[calls, ranks * batch, fields]`, padded with -1, with rows numbered within each rank."""
        items = items[np.argsort(items[:, 0] // self._slots, kind="stable")]
        counts = np.bincount(items[:, 0] // self._slots, minlength=self._ranks)
        items[:, 0] %= self._slots
        calls = max(1, -(-int(counts.max()) // batch))
        whole = np.full((self._ranks * calls * batch, items.shape[1]), -1, np.int32)
        whole[places(counts, calls * batch)] = items
        return whole.reshape(self._ranks, calls, -1).swapaxes(0, 1).reshape(calls, self._ranks * batch, -1)


@functools.cache
def _writer(partition: Partition) -> Any:
    return on_ranks(partition, _write, partition.spec("tokens"), partition.spec("tokens"), donate=1)


def _write(table: Array, changes: Int[Array, "1 width"]) -> Array:
    """`changes` has the rows to clear, and then a row, a column and a value for each entry."""
    cleared, entries = changes[0, :_CLEARED_AT_ONCE], changes[0, _CLEARED_AT_ONCE:].reshape(-1, 3)
    table = table.at[cleared].set(0, mode="drop", wrap_negative_indices=False)
    return table.at[entries[:, 0], entries[:, 1]].set(entries[:, 2], mode="drop", wrap_negative_indices=False)
