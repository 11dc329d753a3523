"""What the experts' Pallas kernels share: their launch, their grid, and masked loads and stores of blocks."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from moe_jax.kernels.grouped_matmul.tiles import Tiles
from moe_jax.quant.packed import FORMATS, Packed, unpack

_BAND = 8  # Tiles whose programs run side by side, so that they share an expert's weights through the L2 cache.


def launch(
    kernel: Callable[..., None], name: str, out: Any, grid: tuple[int, ...], *, warps: int, stages: int, interpret: bool
) -> Any:
    params = plt.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(kernel, out, grid=grid, compiler_params=params, interpret=interpret, name=name)


def lanes(block: Array | int, count: int) -> Array:
    return block * count + jnp.arange(count, dtype=jnp.int32)


def div(x: Array, by: int) -> Array:
    """For numbers that are not negative, where `//` would spend instructions on the sign."""
    return lax.div(x, jnp.int32(by))


def banded_grid(tiles: Tiles, blocks: int) -> int:
    band = min(_BAND, len(tiles.expert))
    return pl.cdiv(len(tiles.expert), band) * band * blocks


def tile_and_block(tiles: int, blocks: int) -> tuple[Array, Array]:
    band, program = min(_BAND, tiles), pl.program_id(0)
    within = lax.rem(program, jnp.int32(band * blocks))
    return div(program, band * blocks) * band + lax.rem(within, jnp.int32(band)), div(within, band)


def load(ref: Any, leading: tuple[Array, ...], rows: Array, valid: Array, start: Array, count: int) -> Array:
    """`count` columns of the given rows, with zeros for invalid rows and past the last column."""
    columns = (start + jnp.arange(count, dtype=jnp.int32))[None, :]
    mask = valid[:, None] & (columns < ref.shape[-1])
    return plt.load(ref.at[*leading, rows[:, None], columns], mask=mask, other=0)


def store(ref: Any, leading: tuple[Any, ...], rows: Array, columns: Array, values: Array) -> None:
    mask = (rows < ref.shape[-2])[:, None] & (columns < ref.shape[-1])[None, :]
    plt.store(ref.at[*leading, rows[:, None], columns[None, :]], values.astype(ref.dtype), mask=mask)


def load_weights(weight: Any, expert: Array, outputs: Array, valid: Array, start: Array, count: int) -> Array:
    """An `[outputs, count]` block. Packed weights cross the memory bus packed, and are expanded in registers."""
    if not isinstance(weight, Packed):
        return load(weight, (expert,), outputs, valid, start, count)
    per_word, (height, width) = FORMATS[weight.format].per_word, weight.block
    words = load(weight.words, (expert,), outputs, valid, div(start, per_word), count // per_word)
    scales = load(weight.scales, (expert,), div(outputs, height), valid, div(start, width), max(1, count // width))
    return unpack(weight.format, words, scales)
