"""Both gradients of the grouped matmul on Hopper, for plain weights and tiles of at least `STEP` rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.kernels.grouped_matmul.mosaic_blocks import for_each_block, launch, store
from moe_jax.kernels.grouped_matmul.tiles import Tiles, first_rows

STEP = 64  # The terms of each sum that one step of a pipeline adds.
_STAGES = 3


def _side(size: int) -> int:
    return 128 if size % 128 == 0 else 64


def _pipeline(step: Any, steps: Array | int, *blocks: tuple[tuple[int, int], Any]) -> Any:
    """A step's wgmma stays in flight while the next begins, so buffers are released a step late."""
    specs = [plgpu.BlockSpec(shape, place, delay_release=1) for shape, place in blocks]
    return plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)


def input_gradient(
    grads: Sequence[Float[Array, "rows out"]],
    weights: Sequence[Float[Array, "experts out in"]],
    tiles: Tiles,
    interpret: Any,
) -> Float[Array, "rows in"]:
    """The sum of each of `grads` times its weights, which have its type."""
    (_, outputs, inputs), side = weights[0].shape, _side(weights[0].shape[2])

    def body(occupied_ref: Any, expert_ref: Any, grad_refs: Any, weight_refs: Any, out_ref: Any) -> None:
        def one_block(tile: Array, block: Array) -> None:
            def add_up(total: Any) -> Array:
                def step(_: Any, grad: Any, weight: Any) -> None:
                    plgpu.wgmma(total, grad, weight)
                    plgpu.wgmma_wait(1)

                places = ((tiles.rows, STEP), lambda k: (tile, k)), ((STEP, side), lambda k: (k, block))
                for grad_ref, weight_ref in zip(grad_refs, weight_refs, strict=True):
                    _pipeline(step, outputs // STEP, *places)(grad_ref, weight_ref.at[expert_ref[tile]])
                    plgpu.wgmma_wait(0)  # The next pipeline has the same buffers.
                return total[...]

            store(pl.run_scoped(add_up, plgpu.ACC((tiles.rows, side))), out_ref, tile, block, transposed=False)

        for_each_block(occupied_ref[0], inputs // side, one_block)

    out = jax.ShapeDtypeStruct((tiles.total_rows, inputs), grads[0].dtype)
    run = launch(body, "moe_mosaic_input_gradient", out, len(tiles.expert) * inputs // side, interpret)
    return run(tiles.occupied[None], tiles.expert, list(grads), list(weights))


def weight_gradient(
    x: Float[Array, "rows in"], grad: Float[Array, "rows out"], like: Array, tiles: Tiles, interpret: Any
) -> Float[Array, "experts out in"]:
    """A program sums one block over all of an expert's rows, in order."""
    experts, outputs, inputs = like.shape
    height, width = _side(outputs), _side(inputs)
    across = inputs // width

    def body(first_step_ref: Any, pair_ref: Any, x_ref: Any, grad_ref: Any, out_ref: Any) -> None:
        def one_block(place: Array, column: Array) -> None:
            expert, row = lax.div(place, jnp.int32(outputs // height)), lax.rem(place, jnp.int32(outputs // height))
            first, end = first_step_ref[expert], first_step_ref[expert + 1]

            def add_up(total: Any) -> Array:
                def step(index: tuple[Array], grad: Any, x: Any) -> None:
                    _zero_padding(pair_ref.at[pl.ds((first + index[0]) * STEP, STEP)], grad, x)
                    plgpu.wgmma(total, grad.T, x)
                    plgpu.wgmma_wait(1)

                places = ((STEP, height), lambda k: (first + k, row)), ((STEP, width), lambda k: (first + k, column))
                _pipeline(step, end - first, *places)(grad_ref, x_ref)
                return total[...]

            store(pl.run_scoped(add_up, plgpu.ACC((height, width))), out_ref.at[expert], row, column, transposed=False)

        for_each_block(jnp.int32(experts * outputs // height), across, one_block)

    out = jax.ShapeDtypeStruct(like.shape, like.dtype)
    run = launch(body, "moe_mosaic_weight_gradient", out, like.size // (height * width), interpret)
    return run(first_rows(tiles, experts) // STEP, tiles.pairing.pair, x, grad)


def _zero_padding(pair_ref: Any, *refs: Any) -> None:
    """An expert's last tile ends in rows that nobody wrote. They may hold NaN, so both operands must be cleared."""

    @pl.when(pair_ref[STEP - 1] < 0)
    def _() -> None:
        pairs = plgpu.load(pair_ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
        for ref in refs:
            ref[...] = jnp.where(lax.broadcast_in_dim(pairs, ref.shape, [0]) >= 0, ref[...], 0)
        plgpu.commit_smem()
