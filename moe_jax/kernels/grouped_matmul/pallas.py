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

from moe_jax.kernels.dense import ACTIVATIONS, project
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles


class _Blocks(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int


def _blocks(rows: int, dtype: jnp.dtype, gated: bool) -> _Blocks:
    """Sizes whose accumulators, two when gated, stay in registers."""
    if dtype == jnp.float32:  # Exact float32 gets no tensor cores, so the operands take registers too.
        return _Blocks(rows, 32, 16, 4)
    if rows < 64:
        return _Blocks(rows, 64, 128, 4)
    return _Blocks(rows, 64 if gated else 128, 64, rows // 16)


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
    blocks = _blocks(tiles.rows, x.dtype, activation is not None)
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
    # Hopper's wgmma needs 64 rows on its left, so a short tile goes on the right and the result is transposed.
    transposed = blocks.rows < 64

    @pl.when(tile < occupied_ref[0])
    def _() -> None:
        expert = expert_ref[tile]
        row = tile * blocks.rows + jnp.arange(blocks.rows, dtype=jnp.int32)
        column = block * blocks.outputs + jnp.arange(blocks.outputs, dtype=jnp.int32)
        token = token_ref[row]
        source = token if gather else row

        def accumulate(step: Array, sums: list[Array]) -> list[Array]:
            inner = (step * blocks.inputs + jnp.arange(blocks.inputs, dtype=jnp.int32))[None, :]

            def load(ref: Any, valid: Array) -> Array:
                mask = valid[:, None] & (inner < depth)
                return plt.load(ref, mask=mask, other=0.0).astype(x_ref.dtype)

            rows = load(x_ref.at[source[:, None], inner], token >= 0)
            weights = [load(p.weight.at[expert, column[:, None], inner], column < width) for p in projections]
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
