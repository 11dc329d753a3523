"""Reading each device's shard of a weight from memory-mapped views, and nothing more."""

import dataclasses
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoint.matching import View
from moe_jax.quant.packed import FORMATS, Packed, expand
from moe_jax.quant.quantize import quantize

type Index = tuple[slice, ...]


def read_weight(view: View | list[View], like: Any) -> Any:
    """An array, or a `Packed` of arrays, with the shapes and shardings of `like`. A list has a view for each expert."""
    shape, sharding = like.shape, jax.tree.leaves(like)[0].sharding
    if sharding is None:
        weight = jax.device_put(_shard(view, like, _bounded([slice(None)] * len(shape), shape)))
    else:
        holders: dict[Index, list[jax.Device]] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            holders.setdefault(_bounded(index, shape), []).append(device)
        shards = []
        for index, devices in holders.items():
            shard = _shard(view, like, index)
            shards += [jax.device_put(shard, device) for device in devices]
        weight = jax.tree.map(
            lambda whole, *parts: jax.make_array_from_single_device_arrays(whole.shape, sharding, parts), like, *shards
        )
    return jax.block_until_ready(weight)  # Or host copies would pile up ahead of the transfers.


def _bounded(index: Any, shape: tuple[int, ...]) -> Index:
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True))


def _shard(view: View | list[View], like: Any, index: Index) -> Any:
    """Always a copy: a CPU device could otherwise keep using the file's own memory."""
    if isinstance(view, list):
        return jax.tree.map(lambda *parts: np.stack(parts), *(_part(one, like, index[1:]) for one in view[index[0]]))
    return jax.tree.map(lambda part: np.array(part, order="C"), _part(view, like, index))


def _part(view: View, like: Any, index: Index) -> Any:
    if isinstance(like, Packed):
        if not isinstance(view, Packed):
            view, index = _quantize_around(view, like.format, index)
        return _cut(view, like, index)
    if isinstance(view, Packed):  # A matrix that the model uses only expanded.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            view = np.asarray(jax.jit(expand, static_argnums=1)(view, np.float32))
    return _padded(view[index].astype(like.dtype, copy=False), index[0].stop - index[0].start)


def _padded(part: np.ndarray, rows: int) -> np.ndarray:
    """A vocabulary has more rows in the model than in the checkpoint."""
    return np.pad(part, [(0, rows - len(part)), (0, 0)]) if rows > len(part) else part


def _quantize_around(matrix: np.ndarray, format: str, index: Index) -> tuple[Packed, Index]:
    """The whole blocks that a shard touches, so that values do not depend on the layout; and its place in them."""
    around = tuple(
        slice(part.start // side * side, -(-part.stop // side) * side)
        for part, side in zip(index, FORMATS[format].block, strict=True)
    )
    inside = tuple(
        slice(part.start - big.start, part.stop - big.start) for part, big in zip(index, around, strict=True)
    )
    return quantize(_padded(matrix[around], inside[0].stop), format), inside


def _cut(view: Packed, like: Packed, index: Index) -> Packed:
    """Each of the shard's blocks lies within one stored block, whose scale it takes."""
    (rows, columns), per_word = index, FORMATS[view.format].per_word
    words = view.words[rows, columns.start // per_word : columns.stop // per_word]
    stored_rows, stored_columns = (
        np.arange(part.start, part.stop, side) // stored
        for part, side, stored in zip(index, like.block, view.block, strict=True)
    )
    scales = view.scales[stored_rows][:, stored_columns].astype(like.scales.dtype, copy=False)
    return dataclasses.replace(like, words=words, scales=scales)
