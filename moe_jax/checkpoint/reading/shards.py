"""Reading each device's shard of a weight from its views, and nothing more."""

import dataclasses
import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoint.reading import huge_pages
from moe_jax.checkpoint.reading.views import Converted, View
from moe_jax.errors import MoEJaxError
from moe_jax.quant.packed import Packed, expand, forbidden_code
from moe_jax.quant.quantize import ROWS_AT_ONCE, Importance, block_for, quantize

type Index = tuple[slice, ...]

_MOST_THREADS = 16
_CONVERTED_AT_ONCE = 2**20  # Weights. Their temporaries then stay in the CPU's cache.


def read_weight(
    view: View | list[View], like: Any, name: str = "A weight", kind: str | None = None, importance: Any = None
) -> Any:
    """An array, or a `Packed` of arrays, with the shapes and shardings of `like`. A list has a view for each expert.

    Args:
        kind: For a weight that is quantised here, its `Kind`.
        importance: For the same: `quantize`'s argument, or one for each of a list's views.
    """
    shape, sharding = like.shape, jax.tree.leaves(like)[0].sharding
    read = functools.partial(_shard, view, like, name, kind, importance)
    if sharding is None:
        weight = jax.device_put(read(tuple(slice(0, size) for size in shape)))
    else:
        holders: dict[Index, list[jax.Device]] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            bounded = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))
            holders.setdefault(bounded, []).append(device)
        shards, on = [], functools.partial(jax.sharding.make_single_device_sharding, memory_kind=sharding.memory_kind)
        for index, devices in holders.items():
            shard = read(index)
            shards += [jax.device_put(shard, on(device)) for device in devices]
        weight = jax.tree.map(
            lambda whole, *parts: jax.make_array_from_single_device_arrays(whole.shape, sharding, parts), like, *shards
        )
    return jax.block_until_ready(weight)  # Or host copies would pile up ahead of the transfers.


def read_on_host(view: View, like: Any, name: str, kind: str | None, importance: Importance | None) -> Any:
    """`read_weight` for all of one matrix or vector, as NumPy arrays, which may lie in the mapped file."""
    return _part(view, like, tuple(slice(0, size) for size in like.shape), name, kind, importance)


def values_of_view(view: View) -> np.ndarray:
    """All of one matrix or vector on the host, dequantised if it is packed."""
    if isinstance(view, Converted):
        view = _convert(view, slice(None))
    if not isinstance(view, Packed):
        return view
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return np.asarray(jax.jit(expand, static_argnums=1)(view, np.float32))


def _shard(view: View | list[View], like: Any, name: str, kind: str | None, importance: Any, index: Index) -> Any:
    """The shard at `index` in host memory. Always a copy, since a CPU device could keep using the mapped file."""
    if not isinstance(view, list):
        part = _part(view, like, index, name, kind, importance)
        shard = jax.tree.map(lambda x: huge_pages.empty(x.shape, x.dtype), part)
        jax.tree.map(np.copyto, shard, part)
        return shard
    slots = range(len(view))[index[0]]

    def part_of(i: int) -> Any:
        return _part(view[slots[i]], like, index[1:], name, kind, None if importance is None else importance[slots[i]])

    first = part_of(0)
    stack = jax.tree.map(lambda x: huge_pages.empty((len(slots), *x.shape), x.dtype), first)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(lambda i: jax.tree.map(np.copyto, stack[i], part_of(i) if i else first), range(len(slots))))
    return stack


def _part(view: View, like: Any, index: Index, name: str, kind: str | None, importance: Importance | None) -> Any:
    """The part of one matrix or vector at `index`. A vocabulary may have more rows there than in the checkpoint."""
    around, inside = index, None
    if isinstance(like, Packed):
        in_order = importance is not None and importance.feedback is not None
        block, whole_rows = block_for(like.format, kind, view.shape[1]), (min(ROWS_AT_ONCE, len(view)), view.shape[1])
        around, inside = _whole_blocks_around(index, whole_rows if in_order else block)
    if isinstance(view, Converted):
        rows = around[0] if view.storage.block is None else index[0]
        view, index, around = _convert(view, rows), _from_row(rows.start, index), _from_row(rows.start, around)
    if not isinstance(view, Packed):
        values = _padded(view[around], index[0].stop - around[0].start)
        if inside is None:
            return values.astype(like.dtype, copy=False)
        # Whole blocks are quantised, so that no layout changes the values.
        own = importance and importance._replace(weights=importance.weights[around[1]])
        return _cut(quantize(values, like.format, own, block), like, inside)
    part = _cut(view, like, index) if isinstance(like, Packed) else view
    if code := forbidden_code(part):
        raise MoEJaxError(f"{name} holds {code}, so the checkpoint is damaged. Download or quantise it again.")
    # The model may use a matrix only expanded.
    return part if isinstance(like, Packed) else _part(values_of_view(view), like, index, name, None, None)


def _convert(view: Converted, rows: slice) -> np.ndarray | Packed:
    numbers, at_once = np.arange(len(view))[rows], max(1, _CONVERTED_AT_ONCE // math.prod(view.shape[1:]))
    if len(numbers) <= at_once:
        return view.read(numbers)
    parts = [view.read(numbers[start : start + at_once]) for start in range(0, len(numbers), at_once)]
    whole = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    return whole.sharded_like(parts[0]) if isinstance(whole, Packed) else whole  # type: ignore[arg-type]


def _from_row(first: int, index: Index) -> Index:
    return slice(index[0].start - first, index[0].stop - first), *index[1:]


def _padded(part: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(part, [(0, rows - len(part)), (0, 0)]) if rows > len(part) else part


def _whole_blocks_around(index: Index, block: tuple[int, int]) -> tuple[Index, Index]:
    """The index of the blocks that a shard touches, and the shard's own index in them."""
    around = tuple(
        slice(part.start // side * side, -(-part.stop // side) * side) for part, side in zip(index, block, strict=True)
    )
    inside = (slice(part.start - big.start, part.stop - big.start) for part, big in zip(index, around, strict=True))
    return around, tuple(inside)


def _cut(view: Packed, like: Packed, index: Index) -> Packed:
    """The shard of a packed weight at `index`. Each of its blocks lies in one stored block, whose scale it takes."""
    (rows, columns), inputs = index, view.shape[1]
    block_rows, block_columns = (
        np.arange(part.start, part.stop, side) // stored
        for part, side, stored in zip(index, like.block, view.block, strict=True)
    )

    def of_codes(words: np.ndarray) -> np.ndarray:
        per_word = inputs // words.shape[1]
        return _padded(words[rows, columns.start // per_word : columns.stop // per_word], rows.stop - rows.start)

    def of_scales(scales: np.ndarray) -> np.ndarray:
        return _padded(scales[block_rows[block_rows < len(scales)]][:, block_columns], len(block_rows))

    shard = view.changed(of_codes, of_scales, like.block)
    order = None if view.order is None else view.order[:, columns]
    return dataclasses.replace(shard, scales=shard.scales.astype(like.scales.dtype, copy=False), order=order)
