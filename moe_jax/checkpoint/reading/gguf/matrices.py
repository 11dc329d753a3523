"""Rearranging stored matrices before they are read: joining their rows, and moving their columns."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from moe_jax.checkpoint.reading.shards import values_of_view
from moe_jax.checkpoint.reading.views import Converted, rows_of_part
from moe_jax.quant.packed import FORMATS, IQ4_LEVELS, Packed, Storage, codes_of, pack_codes

FLOAT32 = Storage("float32")


def values_of(matrix: Converted, rows: np.ndarray | None = None) -> np.ndarray:
    """Some rows, or all, in float32."""
    return values_of_view(matrix if rows is None else matrix.read(rows)).astype(np.float32)


def mapped(matrix: Converted, change: Callable[[np.ndarray], np.ndarray]) -> Converted:
    """A float32 matrix or vector whose rows are those of another, changed."""
    return Converted(matrix.shape, FLOAT32, lambda rows: change(values_of(matrix, rows)))


def with_columns_moved(matrix: Converted, order: np.ndarray) -> Converted:
    """The matrix with its columns cut into equal runs, which are put in this order. It stays packed if it can."""

    def move(array: np.ndarray) -> np.ndarray:
        return np.take(array.reshape(len(array), len(order), -1), order, axis=1).reshape(array.shape)

    def read(rows: np.ndarray) -> Packed:
        packed = matrix.read(rows)
        assert isinstance(packed, Packed)
        return packed.changed(move, move)

    if matrix.storage.block is None or matrix.shape[1] % (32 * len(order)):
        return mapped(matrix, move)
    return dataclasses.replace(matrix, read=read)


def joined(parts: Sequence[Converted]) -> Converted:
    """The rows of several matrices or vectors, one after another, in a storage that holds them all without loss."""
    storage, starts = _common([part.storage for part in parts]), np.cumsum([0, *map(len, parts)])

    def read(rows: np.ndarray) -> np.ndarray | Packed:
        owners = np.searchsorted(starts, rows, side="right") - 1
        pieces = [_rows_in(storage, parts[one], rows[owners == one] - starts[one]) for one in np.unique(owners)]
        back = np.argsort(np.argsort(owners, kind="stable"))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[back], *pieces)

    return Converted((int(starts[-1]), *parts[0].shape[1:]), storage, read)


def _common(storages: Sequence[Storage]) -> Storage:
    if len(set(storages)) == 1 and storages[0].format != "nvfp4":  # Each NVFP4 matrix has its own overall scale.
        return storages[0]
    if not all(one.format.startswith(("int", "iq4")) for one in storages):
        return FLOAT32
    bits = max(8 if one.format == "iq4" else FORMATS[one.format].bits for one in storages)
    block = min(one.block for one in storages if one.block)
    return Storage(f"int{bits}", block, "float16", "float16" if any(one.offsets for one in storages) else None)


def _rows_in(storage: Storage, matrix: Converted, rows: np.ndarray) -> np.ndarray | Packed:
    if matrix.storage == storage:
        return matrix.read(rows)
    if storage.block is None:
        return values_of(matrix, rows)
    packed = matrix.read(rows)
    assert isinstance(packed, Packed)
    codes, zero, repeats = codes_of(packed), 2 ** (FORMATS[packed.format].bits - 1), packed.block[1] // storage.block[1]
    if packed.format == "iq4":
        codes, zero = np.take(IQ4_LEVELS, codes) + 128, 128
    offsets = None
    if storage.offsets:
        offsets = (-zero * packed.scales if packed.offsets is None else packed.offsets).repeat(repeats, axis=1)
    else:
        codes += 2 ** (FORMATS[storage.format].bits - 1) - zero
    scales = packed.scales.repeat(repeats, axis=1)
    return pack_codes(codes.astype(np.uint8), scales, storage.format, storage.block, offsets=offsets)


@dataclasses.dataclass(frozen=True)
class Fused(Converted):
    """Two matrices as the one that a family stores. Either half, taken back out, has its own storage again."""

    halves: tuple[tuple[slice, Converted], ...] = ()

    @classmethod
    def of(cls, halves: dict[str, Converted]) -> "Fused":
        """`halves` are by the names of `Stored.part`."""
        both = joined(list(halves.values()))
        places = [rows_of_part(part, len(both) // 2) for part in halves]

        def read(rows: np.ndarray) -> np.ndarray | Packed:
            return both.read(np.argsort(np.concatenate([np.arange(len(both))[place] for place in places]))[rows])

        return cls(both.shape, both.storage, read, tuple(zip(places, halves.values(), strict=True)))

    def take(self, rows: slice | np.ndarray) -> Converted:
        own = [half for place, half in self.halves if isinstance(rows, slice) and rows == place]
        return own[0] if own else super().take(rows)
