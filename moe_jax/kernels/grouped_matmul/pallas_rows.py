"""Elementwise work on the occupied tiles alone, for Pallas's Triton lowering."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float

from moe_jax.kernels.grouped_matmul.tiles import Tiles
from moe_jax.kernels.pallas_blocks import for_own_blocks, lanes, launch, load, row_grid, store
from moe_jax.quant.activations import BLOCK, as_packed, round_blocks
from moe_jax.quant.packed import Packed

_MOST_ROWS = 16  # That a program takes at once.


def _on_occupied_blocks(
    name: str, finish: Callable[..., None], arrays: Sequence[Array], outs: Sequence[Any], tiles: Tiles, interpret: bool
) -> Any:
    """Call `finish(row, part, blocks, out_refs)` on each `BLOCK` columns of a few rows of all the arrays."""
    height, parts = min(tiles.rows, _MOST_ROWS), pl.cdiv(arrays[0].shape[1], BLOCK)

    def kernel(occupied_ref: Any, refs: Sequence[Any], *out_refs: Any) -> None:
        row = lanes(pl.program_id(0), height)

        def one_part(part: Array) -> None:
            blocks = [load(ref, (), row, row < ref.shape[0], part * BLOCK, BLOCK).astype(jnp.float32) for ref in refs]
            finish(row, part, blocks, out_refs)

        for_own_blocks(parts, pl.program_id(0) * height < occupied_ref[0] * tiles.rows, one_part)

    run = launch(
        kernel, name, tuple(outs), row_grid(tiles.total_rows // height, parts), warps=4, stages=2, interpret=interpret
    )
    return run(tiles.occupied[None], tuple(arrays))


def map_rows(
    fn: Callable[..., Sequence[Array]], arrays: Sequence[Float[Array, "rows d"]], tiles: Tiles, *, interpret: bool
) -> list[Float[Array, "rows d"]]:
    def finish(row: Array, part: Array, blocks: list[Array], out_refs: Any) -> None:
        for ref, result in zip(out_refs, fn(*blocks), strict=True):
            store(ref, (), row, lanes(part, BLOCK), result)

    results = jax.eval_shape(fn, *[jax.ShapeDtypeStruct((), jnp.float32)] * len(arrays))
    outs = [jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)] * len(results)
    return list(_on_occupied_blocks("moe_map_rows", finish, arrays, outs, tiles, interpret))


def quantize(rows: Float[Array, "rows d"], tiles: Tiles, *, interpret: bool) -> Packed:
    """The result has all the tiles' rows. Its scales are stored transposed, as the matmul reads them."""

    def finish(row: Array, part: Array, blocks: list[Array], out_refs: Any) -> None:
        (words_ref, scales_ref), (codes, scales) = out_refs, round_blocks(blocks[0])
        fours = lax.bitcast_convert_type(codes, jnp.uint8).astype(jnp.int32).reshape(len(row), BLOCK // 4, 4)
        store(words_ref, (), row, lanes(part, BLOCK // 4), (fours << 8 * lanes(0, 4)[None, None, :]).sum(2))
        plt.store(scales_ref.at[part, row], scales)

    count, width = tiles.total_rows, rows.shape[1]
    outs = [
        jax.ShapeDtypeStruct((count, width // 4), jnp.int32),
        jax.ShapeDtypeStruct((pl.cdiv(width, BLOCK), count), jnp.float32),
    ]
    words, scales = _on_occupied_blocks("moe_quantize", finish, [rows], outs, tiles, interpret)
    return as_packed(words, scales.T)
