"""The grouped matmul for Pallas's Triton lowering: one program makes one block of one tile's output."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.dense import ACTIVATIONS, project
from moe_jax.kernels.grouped_matmul.choice import Choice
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.quant.packed import FORMATS, Packed, unpack

_BAND = 8  # Tiles whose programs run side by side, so that they share an expert's weights through the L2 cache.
_LEAST_SHARE = 512  # Of the inputs, for one program of a split.


def launch(kernel: Callable[..., None], name: str, out: Any, grid: tuple[int, ...], choice: Choice, warps: int) -> Any:
    params = plt.CompilerParams(num_warps=warps, num_stages=choice.stages)
    return pl.pallas_call(
        kernel, out, grid=grid, compiler_params=params, interpret=choice.backend == "interpret", name=name
    )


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


def _check_offsets(projections: Sequence[Projection]) -> None:
    """Pallas widens offsets to 64 bits only past 4 GiB, which is too late for arrays of single bytes."""
    for array in jax.tree.leaves(projections):
        if array.dtype.itemsize == 1 and array.size >= 2**31:
            raise MoEJaxError(
                f"One rank's scales of shape {array.shape} pass the kernel's limit of 2**31. Use more ranks, or "
                "kernels='xla'."
            )


def matmul(
    x: Float[Array, "tokens_or_rows in"],
    projections: Sequence[Projection],
    tiles: Tiles,
    choice: Choice,
    *,
    gather: bool,
    activation: str | None,
) -> Float[Array, "rows out"]:
    _check_offsets(projections)
    width, warps = projections[0].weight.shape[1], 8 if tiles.rows * choice.outputs >= 128 * 128 else 4
    # Hopper's wgmma wants 64 rows on its left, and takes only that side from registers. So the weights go there if
    # the tile is short, or if they are unpacked or narrowed in registers.
    transposed = tiles.rows < 64 or any(isinstance(p.weight, Packed) or p.weight.dtype != x.dtype for p in projections)
    outputs = choice.outputs // 2 if activation and not transposed else choice.outputs
    split = max(1, min(choice.split, x.shape[1] // _LEAST_SHARE))
    choice = choice._replace(outputs=outputs, split=split)
    kernel = functools.partial(
        _kernel, choice=choice, k=tiles.pairing.row.shape[1] * gather, activation=activation, transposed=transposed
    )
    shape = (split, len(projections)) * (split > 1) + (tiles.total_rows, width)
    out = jax.ShapeDtypeStruct(shape, x.dtype if split == 1 else jnp.float32)
    run = launch(kernel, "moe_grouped_matmul", out, (banded_grid(tiles, pl.cdiv(width, outputs)), split), choice, warps)
    result = run(tiles.occupied[None], tiles.expert, tiles.pairing.pair, x, tuple(projections))
    if split == 1:
        return result
    sums = result.sum(0)  # In a fixed order, which atomic adds would not keep.
    return (ACTIVATIONS[activation](*sums) if activation else sums[0]).astype(x.dtype)


def _kernel(
    occupied_ref: Any,
    expert_ref: Any,
    pair_ref: Any,
    x_ref: Any,
    projections: Sequence[Any],
    out_ref: Any,
    *,
    choice: Choice,
    k: int,
    activation: str | None,
    transposed: bool,
) -> None:
    """`k` is the choices that a token has, or 0 if `x` is already in the tiles' order."""
    width, steps = out_ref.shape[-1], pl.cdiv(pl.cdiv(x_ref.shape[1], choice.inputs), choice.split)
    (tile, block), share = tile_and_block(expert_ref.shape[0], pl.cdiv(width, choice.outputs)), pl.program_id(1)

    @pl.when(tile < occupied_ref[0])
    def _() -> None:
        expert, row, column = expert_ref[tile], lanes(tile, choice.rows), lanes(block, choice.outputs)
        pair = pair_ref[row]

        def accumulate(step: Array, sums: list[Array]) -> list[Array]:
            start = (share * steps + step) * choice.inputs if choice.split > 1 else step * choice.inputs
            rows = load(x_ref, (), div(pair, k) if k else row, pair >= 0, start, choice.inputs)
            weights = [
                load_weights(p.weight, expert, column, column < width, start, choice.inputs).astype(rows.dtype)
                for p in projections
            ]
            products = [project(weight, rows) if transposed else project(rows, weight) for weight in weights]
            return [total + product for total, product in zip(sums, products, strict=True)]

        zeros = jnp.zeros((choice.outputs, choice.rows) if transposed else (choice.rows, choice.outputs), jnp.float32)
        sums = lax.fori_loop(0, steps, accumulate, [zeros] * len(projections))
        for i, projection in enumerate(projections):
            if projection.bias is not None:
                bias = plt.load(projection.bias.at[expert, column], mask=(column < width) & (share == 0), other=0.0)
                sums[i] += (bias[:, None] if transposed else bias[None, :]).astype(jnp.float32)
        places: list[tuple[tuple, Array]]
        if choice.split == 1:
            places = [((), (ACTIVATIONS[activation](*sums) if activation else sums[0]).astype(out_ref.dtype))]
        else:
            places = [((share, i), total) for i, total in enumerate(sums)]
        for leading, out in places:
            store(out_ref, leading, row, column, out.T if transposed else out)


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
