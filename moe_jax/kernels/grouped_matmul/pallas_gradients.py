"""Both gradients of the grouped matmul, for Pallas's Triton lowering."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.grouped_matmul.pallas_tiles import banded_grid, load_weights, tile_and_block
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles, first_rows
from moe_jax.kernels.pallas_blocks import div, lanes, launch, load, store
from moe_jax.quant.packed import Packed


def input_gradient(
    grads: Sequence[Float[Array, "rows out"]], projections: Sequence[Projection], tiles: Tiles, *, interpret: bool
) -> Float[Array, "rows in"]:
    """One program makes one block of one tile's gradient."""
    exact, width = grads[0].dtype == jnp.float32, projections[0].weight.shape[2]
    block, depth = (32, 16) if exact else (128 if tiles.rows > 64 else 64, 64 // len(grads))
    kernel = functools.partial(_input_kernel, rows=tiles.rows, block=block, depth=depth)
    out, grid = (
        jax.ShapeDtypeStruct((tiles.total_rows, width), grads[0].dtype),
        (banded_grid(tiles, pl.cdiv(width, block)),),
    )
    run = launch(kernel, "moe_input_gradient", out, grid, warps=8 if block == 128 else 4, stages=3, interpret=interpret)
    return run(
        tiles.occupied[None], tiles.expert, tiles.pairing.pair, tuple(grads), tuple(p.weight for p in projections)
    )


def _input_kernel(
    occupied_ref: Any,
    expert_ref: Any,
    pair_ref: Any,
    grads: Any,
    weights: Any,
    out_ref: Any,
    *,
    rows: int,
    block: int,
    depth: int,
) -> None:
    tile, part = tile_and_block(expert_ref.shape[0], pl.cdiv(out_ref.shape[1], block))
    outputs = grads[0].shape[1]

    @pl.when(tile < occupied_ref[0])
    def _() -> None:
        expert, row = expert_ref[tile], lanes(tile, rows)
        real = pair_ref[row] >= 0

        def accumulate(step: Array, total: Array) -> Array:
            for grad_ref, weight_ref in zip(grads, weights, strict=True):
                grad, output = load(grad_ref, (), row, real, step * depth, depth), lanes(step, depth)
                weight = load_weights(weight_ref, expert, output, output < outputs, part * block, block)
                total += einsum("oi,ro->ir", weight.astype(grad.dtype), grad)  # Weights on the left, for short tiles.
            return total

        total = lax.fori_loop(0, pl.cdiv(outputs, depth), accumulate, jnp.zeros((block, rows), jnp.float32))
        store(out_ref, (), row, lanes(part, block), total.astype(out_ref.dtype).T)


def projection_gradient(
    x: Float[Array, "tokens_or_rows in"],
    grad: Float[Array, "rows out"],
    like: Projection,
    tiles: Tiles,
    *,
    gather: bool,
    interpret: bool,
) -> tuple[Array | None, Array | None]:
    """One program makes one block of one expert's gradient, from all that expert's rows."""
    (experts, outputs, inputs), side = like.weight.shape, 32 if x.dtype == jnp.float32 else 128
    weight = None if isinstance(like.weight, Packed) else jax.ShapeDtypeStruct(like.weight.shape, like.weight.dtype)
    bias = None if like.bias is None else jax.ShapeDtypeStruct(like.bias.shape, like.bias.dtype)
    if weight is None and bias is None:
        return None, None
    depth = min(tiles.rows, side // 2)
    kernel = functools.partial(_weight_kernel, side=side, depth=depth, k=tiles.pairing.row.shape[1] * gather)
    grid = (1 if weight is None else pl.cdiv(inputs, side), pl.cdiv(outputs, side), experts)
    run = launch(
        kernel,
        "moe_weight_gradient",
        (weight, bias),
        grid,
        warps=8 if side == 128 else 4,
        stages=3,
        interpret=interpret,
    )
    return run(first_rows(tiles, experts), tiles.pairing.pair, x, grad)


def _weight_kernel(
    bounds_ref: Any,
    pair_ref: Any,
    x_ref: Any,
    grad_ref: Any,
    weight_ref: Any,
    bias_ref: Any,
    *,
    side: int,
    depth: int,
    k: int,
) -> None:
    across, down, expert = pl.program_id(0), pl.program_id(1), pl.program_id(2)

    def accumulate(step: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        (weight, bias), row = sums, lanes(step, depth)
        pair = pair_ref[row]
        grad = load(grad_ref, (), row, pair >= 0, down * side, side)
        if weight_ref is not None:
            weight += einsum(
                "ro,ri->oi", grad, load(x_ref, (), div(pair, k) if k else row, pair >= 0, across * side, side)
            )
        return weight, bias if bias_ref is None else bias + grad.astype(jnp.float32).sum(0)

    zeros = jnp.zeros((side, side), jnp.float32), jnp.zeros(side, jnp.float32)
    weight, bias = lax.fori_loop(div(bounds_ref[expert], depth), div(bounds_ref[expert + 1], depth), accumulate, zeros)
    output = lanes(down, side)
    if weight_ref is not None:
        store(weight_ref, (expert,), output, lanes(across, side), weight)
    if bias_ref is not None:
        plt.store(
            bias_ref.at[expert, output], bias.astype(bias_ref.dtype), mask=(output < bias_ref.shape[1]) & (across == 0)
        )
