"""The experts on Hopper, in Mosaic GPU: the matmul, and both its gradients for plain weights and tall tiles."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.activation import activation_named
from moe_jax.kernels.devices import Target
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, GroupedProblem, Projection
from moe_jax.kernels.hopper.blocks import SIDE, BlockLimits, default_rows, fitted, multiplies_fp8, obstacle
from moe_jax.kernels.hopper.matmul import (
    MOST_PROGRAMS,
    Operand,
    TileWork,
    by_output,
    for_each_block,
    fp8_rows,
    launch,
    store,
    store_sums,
    sums,
    weights_for,
)
from moe_jax.kernels.hopper.unpacking import BY_OUTPUT
from moe_jax.kernels.pairing import Tiles, first_rows
from moe_jax.quant.packed import Packed, Storage, expand

_STEP = 64  # The terms of each sum that one step of a gradient's pipeline adds.
_STAGES = 3
_LIMITS = BlockLimits()


@dataclasses.dataclass(frozen=True)
class Mosaic(GroupedMatmul):
    """The fields are those of `BlockLimits`, to be `fitted` to each projection, and the most programs in a launch."""

    backend = "mosaic"
    gathers = False  # TMA copies only boxes.
    outputs: int = _LIMITS.outputs
    memory: int = _LIMITS.memory
    programs: int = MOST_PROGRAMS

    @classmethod
    def obstacle(cls, problem: GroupedProblem) -> str | None:
        sides = [(problem.outputs, problem.inputs)] * 2 + [(problem.inputs, problem.outputs)]
        each = zip(problem.storages, sides, strict=True)
        found = (obstacle(storage, problem.dtype, problem.fp8_activations, sizes) for storage, sizes in each)
        return next(filter(None, found), None)

    @classmethod
    def suits(cls, problem: GroupedProblem, target: Target) -> bool:
        return not problem.gradient_rows or (_STEP <= problem.gradient_rows <= 128 and not problem.packed)

    @classmethod
    def default(cls, problem: GroupedProblem, target: Target) -> Self:
        return cls(default_rows(problem.fp8_activations, problem.busy_rows), target=target)

    @classmethod
    def candidates(cls, problem: GroupedProblem, target: Target) -> list[Self]:
        base = cls.default(problem, target)
        changes = [{"rows": default_rows(problem.fp8_activations, rows)} for rows in base.other_heights(problem)]
        changes += [{"outputs": SIDE}, {"memory": base.memory * 2 // 3}, {"memory": base.memory * 4 // 3}]
        return list(dict.fromkeys([base, *map(base.changed, changes)]))

    def with_few_programs(self) -> Self:
        return dataclasses.replace(self, programs=3)

    def matmul(
        self, x: Array, projections: Sequence[Projection], tiles: Tiles, *, gather: bool, activation: str | None = None
    ) -> Array:
        return self._multiply(Operand(x), projections, tiles, activation, x.dtype)

    def matmul_fp8(
        self,
        x: Packed,
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: str | None = None,
        dtype: DTypeLike,
    ) -> Array:
        if not multiplies_fp8(Storage.of(projections[0].weight), x.shape[1]):
            return super().matmul_fp8(x, projections, tiles, gather=gather, activation=activation, dtype=dtype)
        return self._multiply(fp8_rows(x), projections, tiles, activation, dtype)

    def _launch(self, body: Callable[..., None], name: str, out: Any, blocks: int) -> Any:
        return launch(body, f"moe_mosaic_{name}", out, min(blocks, self.programs), self.target)

    def _multiply(
        self, x: Operand, projections: Sequence[Projection], tiles: Tiles, activation: str | None, dtype: DTypeLike
    ) -> Array:
        storage, (_, width, depth) = Storage.of(projections[0].weight), projections[0].weight.shape
        limits = BlockLimits(self.rows, self.outputs, self.memory)
        blocks = fitted(limits, storage, x.scales is not None, [width], depth, len(projections))
        count = pl.cdiv(width, blocks.outputs)

        def body(occupied_ref: Any, expert_ref: Any, x: Operand, matrices: Any, biases: Any, out_ref: Any) -> None:
            def one_block(tile: Array, block: Array) -> None:
                expert = expert_ref[tile]
                own = jax.tree.map(lambda ref: ref.at[expert], matrices)
                totals = sums(TileWork(self.target, blocks, storage, x, tile, own, block))
                for i, bias_ref in enumerate(biases):
                    totals[i] += by_output(bias_ref.at[expert], block, totals[i].shape)
                store_sums(totals, out_ref, tile, block, activation_named(activation) if activation else None)

            for_each_block(occupied_ref[0], count, one_block)

        out = jax.ShapeDtypeStruct((tiles.total_rows, width), dtype)
        run = self._launch(body, "matmul", out, len(tiles.expert) * count)
        biases = [p.bias for p in projections if p.bias is not None]
        return run(tiles.occupied[None], tiles.expert, x, [weights_for(x, p.weight) for p in projections], biases)

    def input_gradient(self, grads: Sequence[Array], projections: Sequence[Projection], tiles: Tiles) -> Array:
        weights = [expand(projection.weight, grads[0].dtype) for projection in projections]
        (_, outputs, inputs), side = weights[0].shape, _side(weights[0].shape[2])

        def body(occupied_ref: Any, expert_ref: Any, grad_refs: Any, weight_refs: Any, out_ref: Any) -> None:
            def one_block(tile: Array, block: Array) -> None:
                def add_up(total: Any) -> Array:
                    def step(_: Any, grad: Any, weight: Any) -> None:
                        plgpu.wgmma(total, grad, weight)
                        plgpu.wgmma_wait(1)

                    places = ((tiles.rows, _STEP), lambda k: (tile, k)), ((_STEP, side), lambda k: (k, block))
                    for grad_ref, weight_ref in zip(grad_refs, weight_refs, strict=True):
                        _pipeline(step, outputs // _STEP, *places)(grad_ref, weight_ref.at[expert_ref[tile]])
                        plgpu.wgmma_wait(0)  # The next pipeline has the same buffers.
                    return total[...]

                store(pl.run_scoped(add_up, plgpu.ACC((tiles.rows, side))), out_ref, tile, block)

            for_each_block(occupied_ref[0], inputs // side, one_block)

        out = jax.ShapeDtypeStruct((tiles.total_rows, inputs), grads[0].dtype)
        run = self._launch(body, "input_gradient", out, len(tiles.expert) * inputs // side)
        return run(tiles.occupied[None], tiles.expert, list(grads), weights)

    def projection_gradient(self, x: Array, grad: Array, like: Projection, tiles: Tiles, *, gather: bool) -> tuple:
        weight = self._weight_gradient(x, grad, like.weight, tiles)
        if like.bias is None:
            return weight, None
        # A bias is the weight of an input that is always one.
        columns = jax.ShapeDtypeStruct((*like.bias.shape, SIDE), like.bias.dtype)
        return weight, self._weight_gradient(jnp.ones((len(x), SIDE), x.dtype), grad, columns, tiles)[..., 0]

    def _weight_gradient(self, x: Float[Array, "rows in"], grad: Array, like: Any, tiles: Tiles) -> Array:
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
                        _zero_padding(pair_ref.at[pl.ds((first + index[0]) * _STEP, _STEP)], grad, x)
                        plgpu.wgmma(total, grad.T, x)
                        plgpu.wgmma_wait(1)

                    places = (
                        ((_STEP, height), lambda k: (first + k, row)),
                        ((_STEP, width), lambda k: (first + k, column)),
                    )
                    _pipeline(step, end - first, *places)(grad_ref, x_ref)
                    return total[...]

                store(pl.run_scoped(add_up, plgpu.ACC((height, width))), out_ref.at[expert], row, column)

            for_each_block(jnp.int32(experts * outputs // height), across, one_block)

        out = jax.ShapeDtypeStruct(like.shape, like.dtype)
        run = self._launch(body, "weight_gradient", out, like.size // (height * width))
        return run(first_rows(tiles, experts) // _STEP, tiles.pairing.pair, x, grad)


def _side(size: int) -> int:
    return 128 if size % 128 == 0 else 64


def _pipeline(step: Any, steps: Array | int, *blocks: tuple[tuple[int, int], Any]) -> Any:
    """A step's wgmma stays in flight while the next begins, so buffers are released a step late."""
    specs = [plgpu.BlockSpec(shape, place, delay_release=1) for shape, place in blocks]
    return plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)


def _zero_padding(pair_ref: Any, *refs: Any) -> None:
    """An expert's last tile ends in rows that nobody wrote. They may hold NaN, so both operands must be cleared."""

    @pl.when(pair_ref[_STEP - 1] < 0)
    def _() -> None:
        pairs = plgpu.load(pair_ref, layout=BY_OUTPUT, optimized=False)
        for ref in refs:
            ref[...] = jnp.where(lax.broadcast_in_dim(pairs, ref.shape, [0]) >= 0, ref[...], 0)
        plgpu.commit_smem()
