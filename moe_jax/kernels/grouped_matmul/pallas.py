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
from moe_jax.kernels.dense import ACTIVATIONS, project
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.quant.packed import FORMATS, Packed, unpack


class _Blocks(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    transposed: bool  # Multiply weights by rows, not rows by weights.


def _blocks(rows: int, dtype: jnp.dtype, gated: bool, packed: bool) -> _Blocks:
    """Sizes whose accumulators, two when gated, stay in registers."""
    if dtype == jnp.float32:  # Exact float32 gets no tensor cores, so the operands take registers too.
        return _Blocks(rows, 32, 16, 4, transposed=rows < 64)
    # Hopper's wgmma wants 64 rows on its left, and takes only that side from registers. So the weights go there if
    # the tile is short, or if they are unpacked in registers.
    if packed:
        return _Blocks(rows, 128, 64, 8, True) if rows > 64 else _Blocks(rows, 64, 64, 4, True)
    if rows < 64:
        return _Blocks(rows, 64, 128, 4, transposed=True)
    return _Blocks(rows, 64 if gated else 128, 64, rows // 16, transposed=False)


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
    *,
    gather: bool,
    activation: str | None,
    interpret: bool,
) -> Float[Array, "rows out"]:
    width = projections[0].weight.shape[1]
    packed = any(isinstance(projection.weight, Packed) for projection in projections)
    blocks = _blocks(tiles.rows, x.dtype, activation is not None, packed)
    _check_offsets(projections)
    return pl.pallas_call(
        functools.partial(_kernel, blocks=blocks, gather=gather, activation=activation),
        out_shape=jax.ShapeDtypeStruct((tiles.total_rows, width), x.dtype),
        grid=(len(tiles.expert) * pl.cdiv(width, blocks.outputs),),
        compiler_params=plt.CompilerParams(num_warps=blocks.warps, num_stages=3),
        interpret=interpret,
        name="moe_grouped_matmul",
    )(tiles.occupied[None], tiles.expert, tiles.pairing.token, x, tuple(projections))


def _kernel(
    occupied_ref: Any,
    expert_ref: Any,
    token_ref: Any,
    x_ref: Any,
    projections: Sequence[Any],
    out_ref: Any,
    *,
    blocks: _Blocks,
    gather: bool,
    activation: str | None,
) -> None:
    depth, width = x_ref.shape[1], out_ref.shape[1]
    # Neighbouring programs share a tile's rows, and neighbouring tiles an expert's weights, through the L2 cache.
    per_tile = jnp.int32(pl.cdiv(width, blocks.outputs))
    tile, block = lax.div(pl.program_id(0), per_tile), lax.rem(pl.program_id(0), per_tile)
    transposed = blocks.transposed

    @pl.when(tile < occupied_ref[0])
    def _() -> None:
        expert = expert_ref[tile]
        row = tile * blocks.rows + jnp.arange(blocks.rows, dtype=jnp.int32)
        column = block * blocks.outputs + jnp.arange(blocks.outputs, dtype=jnp.int32)
        token = token_ref[row]
        source = token if gather else row

        def accumulate(step: Array, sums: list[Array]) -> list[Array]:
            start = step * blocks.inputs
            rows = _load(x_ref, (), source, token >= 0, start, blocks.inputs)
            weights = [
                _load_weights(p.weight, expert, column, column < width, start, blocks.inputs).astype(rows.dtype)
                for p in projections
            ]
            products = [project(weight, rows) if transposed else project(rows, weight) for weight in weights]
            return [total + product for total, product in zip(sums, products, strict=True)]

        zeros = jnp.zeros((blocks.outputs, blocks.rows) if transposed else (blocks.rows, blocks.outputs), jnp.float32)
        sums = lax.fori_loop(0, pl.cdiv(depth, blocks.inputs), accumulate, [zeros] * len(projections))
        for i, projection in enumerate(projections):
            if projection.bias is not None:
                bias = plt.load(projection.bias.at[expert, column], mask=column < width, other=0.0).astype(jnp.float32)
                sums[i] += bias[:, None] if transposed else bias[None, :]
        out = (ACTIVATIONS[activation](*sums) if activation else sums[0]).astype(out_ref.dtype)
        inside = jnp.broadcast_to((column < width)[None, :], (blocks.rows, blocks.outputs))
        plt.store(out_ref.at[row[:, None], column[None, :]], out.T if transposed else out, mask=inside)


def _load(ref: Any, leading: tuple[Array, ...], rows: Array, valid: Array, start: Array, count: int) -> Array:
    """`count` columns of the given rows, with zeros for invalid rows and past the last column."""
    columns = (start + jnp.arange(count, dtype=jnp.int32))[None, :]
    mask = valid[:, None] & (columns < ref.shape[-1])
    return plt.load(ref.at[*leading, rows[:, None], columns], mask=mask, other=0)


def _load_weights(weight: Any, expert: Array, outputs: Array, valid: Array, start: Array, count: int) -> Array:
    """An `[outputs, count]` block. Packed weights cross the memory bus packed, and are expanded in registers."""
    if not isinstance(weight, Packed):
        return _load(weight, (expert,), outputs, valid, start, count)
    per_word, (height, width) = FORMATS[weight.format].per_word, weight.block
    words = _load(weight.words, (expert,), outputs, valid, lax.div(start, jnp.int32(per_word)), count // per_word)
    blocks, first_block = lax.div(outputs, jnp.int32(height)), lax.div(start, jnp.int32(width))
    return unpack(
        weight.format, words, _load(weight.scales, (expert,), blocks, valid, first_block, max(1, count // width))
    )
