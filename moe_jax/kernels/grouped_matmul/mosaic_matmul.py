"""Hopper's matmul in Mosaic GPU: sharing out its blocks among programs, and finishing and storing each."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.dense import Activation
from moe_jax.kernels.grouped_matmul.mosaic_sums import Blocks, Operand, Work, sums
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.quant.packed import Matrix, Packed, Storage

# A program takes every so-manyth block, so the worst routing's empty tiles cost nothing. This many make whole waves
# on an H100's 132 cores, whether each holds 2, 3, 4 or 6 programs.
_MOST_PROGRAMS = 12 * 132
_BAND = 8  # Tiles whose blocks run side by side, so that they share an expert's weights through the L2 cache.


def as_operand(matrix: Matrix) -> Operand:
    """XLA does these casts without a copy."""
    if not isinstance(matrix, Packed):
        return Operand(matrix)
    codes = lax.bitcast_convert_type(matrix.words, jnp.float8_e4m3fn if matrix.format == "fp8" else jnp.uint8)
    return Operand(codes.reshape(*codes.shape[:-2], -1), matrix.scales)


def fp8_rows(x: Packed) -> Operand:
    return as_operand(x)._replace(scales=x.scales.T)


def grouped_matmul(
    x: Operand,
    projections: Sequence[Projection],
    tiles: Tiles,
    blocks: Blocks,
    *,
    activation: Activation | None,
    dtype: DTypeLike,
    interpret: Any,
) -> Float[Array, "rows out"]:
    """`x` is in the tiles' order."""
    storage, width = Storage.of(projections[0].weight), projections[0].weight.shape[1]

    def body(occupied_ref: Any, expert_ref: Any, x: Operand, matrices: Any, biases: Any, out_ref: Any) -> None:
        def one_block(tile: Array, block: Array) -> None:
            expert = expert_ref[tile]
            own = jax.tree.map(lambda ref: ref.at[expert], matrices)
            totals = sums(Work(blocks, storage, x, tile, own, block))
            for i, bias_ref in enumerate(biases):
                bias_ref = bias_ref.at[expert, pl.ds(block * blocks.outputs, blocks.outputs)]
                bias = plgpu.load(bias_ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
                totals[i] += lax.broadcast_in_dim(bias.astype(jnp.float32), totals[i].shape, [0])
            _store(activation(*totals) if activation else totals[0], out_ref, tile, block)

        _for_each_block(occupied_ref[0], width // blocks.outputs, one_block)

    out = jax.ShapeDtypeStruct((tiles.total_rows, width), dtype)
    run = _launch(body, "moe_mosaic_matmul", out, len(tiles.expert) * width // blocks.outputs, interpret)
    biases = [p.bias for p in projections if p.bias is not None]
    return run(tiles.occupied[None], tiles.expert, x, [as_operand(p.weight) for p in projections], biases)


def dense_matmuls(
    x: Operand, matrices: Sequence[Matrix], blocks: Blocks, *, dtype: DTypeLike, interpret: Any
) -> list[Float[Array, "tokens out"]]:
    """`x @ matrix.T` for each matrix, in one launch. TMA cuts off the last tile where `x` ends."""
    tokens, counts = len(x.values), [matrix.shape[0] // blocks.outputs for matrix in matrices]
    tiles = pl.cdiv(tokens, blocks.rows)

    def body(x: Operand, operands: Any, *out_refs: Any) -> None:
        def one_block(tile: Array, place: Array) -> None:
            for i, matrix in enumerate(matrices):
                block = place - sum(counts[:i])
                with_this = Work(blocks, Storage.of(matrix), x, tile, [operands[i]], block)
                pl.when((block >= 0) & (block < counts[i]))(
                    lambda work=with_this, out_ref=out_refs[i]: _store(sums(work)[0], out_ref, work.tile, work.block)
                )

        _for_each_block(jnp.int32(tiles), sum(counts), one_block)

    outs = [jax.ShapeDtypeStruct((tokens, matrix.shape[0]), dtype) for matrix in matrices]
    return list(
        _launch(body, "moe_mosaic_linear", outs, tiles * sum(counts), interpret)(x, [*map(as_operand, matrices)])
    )


def _launch(body: Callable[..., None], name: str, out: Any, most_blocks: int, interpret: Any) -> Any:
    grid = (min(most_blocks, _MOST_PROGRAMS),)
    return plgpu.kernel(body, out_type=out, grid=grid, grid_names=("program",), interpret=interpret, kernel_name=name)


def _for_each_block(tiles: Array, blocks: int, run: Callable[[Array, Array], None]) -> None:
    """`run(tile, block)` for this program's share of them."""

    @pl.loop(lax.axis_index("program"), tiles * blocks, step=lax.axis_size("program"))
    def _(place: Array) -> None:
        first = lax.div(place, jnp.int32(_BAND * blocks)) * _BAND
        within, band = place - first * blocks, jnp.minimum(tiles - first, _BAND)
        run(first + lax.rem(within, band), lax.div(within, band))


def _store(totals: Float[Array, "outputs rows"], out_ref: Any, tile: Array, block: Array) -> None:
    """The sums are transposed on their way through shared memory."""
    outputs, rows = totals.shape

    def through(staging: Any) -> None:
        staging.T[...] = plgpu.layout_cast(totals.astype(out_ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, out_ref.at[pl.ds(tile * rows, rows), pl.ds(block * outputs, outputs)])
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through, plgpu.SMEM((rows, outputs), out_ref.dtype))
