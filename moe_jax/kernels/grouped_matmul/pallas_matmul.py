"""The grouped matmul for Pallas's Triton lowering: one program makes one block of one tile's output."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.dense import Activation, project
from moe_jax.kernels.grouped_matmul.pallas_tiles import banded_grid, load_weights, tile_and_block
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.kernels.pallas_blocks import div, lanes, launch, load, store
from moe_jax.quant.packed import Packed

_LEAST_SHARE = 512  # Of the inputs, for one program of a split.


class Blocks(NamedTuple):
    """Attributes:
    rows: The height of a tile.
    outputs: The outputs that one program makes.
    inputs: The inputs that it takes in each step of its pipeline, which has `stages`.
    split: The most programs that share one output's inputs, to keep a GPU full when tiles are few.
    """

    rows: int
    outputs: int
    inputs: int
    stages: int
    split: int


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
    blocks: Blocks,
    *,
    gather: bool,
    activation: Activation | None,
    interpret: bool,
) -> Float[Array, "rows out"]:
    _check_offsets(projections)
    width, warps = projections[0].weight.shape[1], 8 if tiles.rows * blocks.outputs >= 128 * 128 else 4
    # Hopper's wgmma wants 64 rows on its left, and takes only that side from registers. So the weights go there if
    # the tile is short, or if they are unpacked or narrowed in registers.
    transposed = tiles.rows < 64 or any(isinstance(p.weight, Packed) or p.weight.dtype != x.dtype for p in projections)
    outputs = blocks.outputs if transposed else blocks.outputs // len(projections)
    split = max(1, min(blocks.split, x.shape[1] // _LEAST_SHARE))
    blocks = blocks._replace(outputs=outputs, split=split)
    kernel = functools.partial(
        _kernel, blocks=blocks, k=tiles.pairing.row.shape[1] * gather, activation=activation, transposed=transposed
    )
    shape = (split, len(projections)) * (split > 1) + (tiles.total_rows, width)
    out = jax.ShapeDtypeStruct(shape, x.dtype if split == 1 else jnp.float32)
    grid = banded_grid(tiles, pl.cdiv(width, outputs)), split
    run = launch(kernel, "moe_grouped_matmul", out, grid, warps=warps, stages=blocks.stages, interpret=interpret)
    result = run(tiles.occupied[None], tiles.expert, tiles.pairing.pair, x, tuple(projections))
    if split == 1:
        return result
    sums = result.sum(0)  # In a fixed order, which atomic adds would not keep.
    return (activation(*sums) if activation else sums[0]).astype(x.dtype)


def _kernel(
    occupied_ref: Any,
    expert_ref: Any,
    pair_ref: Any,
    x_ref: Any,
    projections: Sequence[Any],
    out_ref: Any,
    *,
    blocks: Blocks,
    k: int,
    activation: Activation | None,
    transposed: bool,
) -> None:
    """`k` is the choices that a token has, or 0 if `x` is already in the tiles' order."""
    width, steps = out_ref.shape[-1], pl.cdiv(pl.cdiv(x_ref.shape[1], blocks.inputs), blocks.split)
    (tile, block), share = tile_and_block(expert_ref.shape[0], pl.cdiv(width, blocks.outputs)), pl.program_id(1)

    @pl.when(tile < occupied_ref[0])
    def _() -> None:
        expert, row, column = expert_ref[tile], lanes(tile, blocks.rows), lanes(block, blocks.outputs)
        pair = pair_ref[row]

        def accumulate(step: Array, sums: list[Array]) -> list[Array]:
            start = (share * steps + step) * blocks.inputs if blocks.split > 1 else step * blocks.inputs
            rows = load(x_ref, (), div(pair, k) if k else row, pair >= 0, start, blocks.inputs)
            weights = [
                load_weights(p.weight, expert, column, column < width, start, blocks.inputs).astype(rows.dtype)
                for p in projections
            ]
            products = [project(weight, rows) if transposed else project(rows, weight) for weight in weights]
            return [total + product for total, product in zip(sums, products, strict=True)]

        zeros = jnp.zeros((blocks.outputs, blocks.rows) if transposed else (blocks.rows, blocks.outputs), jnp.float32)
        sums = lax.fori_loop(0, steps, accumulate, [zeros] * len(projections))
        for i, projection in enumerate(projections):
            if projection.bias is not None:
                bias = plt.load(projection.bias.at[expert, column], mask=(column < width) & (share == 0), other=0.0)
                sums[i] += (bias[:, None] if transposed else bias[None, :]).astype(jnp.float32)
        places: list[tuple[tuple, Array]]
        if blocks.split == 1:
            places = [((), (activation(*sums) if activation else sums[0]).astype(out_ref.dtype))]
        else:
            places = [((share, i), total) for i, total in enumerate(sums)]
        for leading, out in places:
            store(out_ref, leading, row, column, out.T if transposed else out)
