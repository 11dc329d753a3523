"""Reading each device's shard of a weight from memory-mapped views, and nothing more."""

import dataclasses
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoint.reading.matching import View
from moe_jax.errors import MoEJaxError
from moe_jax.quant.packed import FORMATS, Packed, expand, forbidden_code
from moe_jax.quant.quantize import quantize

type Index = tuple[slice, ...]

_ALIGNMENT = 64
_MOST_THREADS = 16


def read_weight(view: View | list[View], like: Any, name: str = "A weight") -> Any:
    """An array, or a `Packed` of arrays, with the shapes and shardings of `like`. A list has a view for each expert."""
    shape, sharding = like.shape, jax.tree.leaves(like)[0].sharding
    if sharding is None:
        weight = jax.device_put(_shard(view, like, tuple(slice(0, size) for size in shape), name))
    else:
        holders: dict[Index, list[jax.Device]] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            bounded = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))
            holders.setdefault(bounded, []).append(device)
        shards = []
        for index, devices in holders.items():
            shard = _shard(view, like, index, name)
            shards += [jax.device_put(shard, device) for device in devices]
        weight = jax.tree.map(
            lambda whole, *parts: jax.make_array_from_single_device_arrays(whole.shape, sharding, parts), like, *shards
        )
    return jax.block_until_ready(weight)  # Or host copies would pile up ahead of the transfers.


def _shard(view: View | list[View], like: Any, index: Index, name: str) -> Any:
    """The shard at `index` in host memory. Always a copy, since a CPU device could keep using the mapped file."""
    if not isinstance(view, list):
        part = _part(view, like, index, name)
        shard = jax.tree.map(lambda x: _aligned(x.shape, x.dtype), part)
        jax.tree.map(np.copyto, shard, part)
        return shard
    experts = view[index[0]]
    first = _part(experts[0], like, index[1:], name)
    stack = jax.tree.map(lambda x: _aligned((len(experts), *x.shape), x.dtype), first)

    def fill(i: int) -> None:
        jax.tree.map(np.copyto, stack[i], _part(experts[i], like, index[1:], name) if i else first)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(fill, range(len(stack))))
    return stack


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array whose alignment lets a CPU device take it without another copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _part(view: View, like: Any, index: Index, name: str) -> Any:
    if isinstance(like, Packed):
        if isinstance(view, Packed):
            return _checked(_cut(view, like, index), name)
        view, index = _quantize_around(view, like.format, index)
        return _cut(view, like, index)
    if isinstance(view, Packed):  # A matrix that the model uses only expanded.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            view = np.asarray(jax.jit(expand, static_argnums=1)(_checked(view, name), np.float32))
    return _padded(view[index].astype(like.dtype, copy=False), index[0].stop - index[0].start)


def _checked(stored: Packed, name: str) -> Packed:
    if code := forbidden_code(stored):
        raise MoEJaxError(f"{name} holds {code}, so the checkpoint is damaged. Download or quantise it again.")
    return stored


def _padded(part: np.ndarray, rows: int) -> np.ndarray:
    """`part`, padded with zeros to `rows`. A vocabulary may have more rows in the model than in the checkpoint."""
    return np.pad(part, [(0, rows - len(part)), (0, 0)]) if rows > len(part) else part


def _quantize_around(matrix: np.ndarray, format: str, index: Index) -> tuple[Packed, Index]:
    """Quantise the whole blocks that a shard touches, so no layout changes values. Also returns its index in them."""
    around = tuple(
        slice(part.start // side * side, -(-part.stop // side) * side)
        for part, side in zip(index, FORMATS[format].block, strict=True)
    )
    inside = tuple(
        slice(part.start - big.start, part.stop - big.start) for part, big in zip(index, around, strict=True)
    )
    return quantize(_padded(matrix[around], inside[0].stop), format), inside


def _cut(view: Packed, like: Packed, index: Index) -> Packed:
    """The shard of a packed weight at `index`. Each of its blocks lies in one stored block, whose scale it takes."""
    (rows, columns), per_word = index, FORMATS[view.format].per_word
    words = view.words[rows, columns.start // per_word : columns.stop // per_word]
    stored_rows, stored_columns = (
        np.arange(part.start, part.stop, side) // stored
        for part, side, stored in zip(index, like.block, view.block, strict=True)
    )
    scales = view.scales[stored_rows][:, stored_columns].astype(like.scales.dtype, copy=False)
    return dataclasses.replace(like, words=words, scales=scales, overall_scale=view.overall_scale)
