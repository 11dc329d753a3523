"""The experts' matmul and both of its gradients in Triton. Packed weights are expanded in registers."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels import triton_calls
from moe_jax.kernels.activation import activation_named
from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU, Target
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, GroupedProblem, Projection
from moe_jax.kernels.grouped_matmul.triton_weights import StackLayout, arrays_of, load_weights
from moe_jax.kernels.pairing import Tiles, first_rows
from moe_jax.kernels.triton_calls import MIN_SIDE, Pointer, activate, dot, launch, load_rows, store_rows
from moe_jax.quant.packed import Packed, Storage

_LEAST_SHARE = 512  # Of the inputs, for one program of a split.
_BAND = 8  # Tiles whose programs run side by side, so that they share an expert's weights through the L2 cache.


def _operands(projections: Sequence[Projection]) -> list[tuple[Array, ...] | None]:
    """The arrays of each of two matrices. The second may be absent."""
    return [*(arrays_of(projection.weight) for projection in projections), None][:2]


@dataclasses.dataclass(frozen=True)
class _MatmulPlan:
    """A program makes `block` columns of one tile's results, and adds `depth` terms of their sums in each step.

    Attributes:
        k: The choices that a token has, or 0 if the input is already in the tiles' order.
        split: The programs that share a sum.
        weights_first: Whether the weights are the left operand, and the sums so `[block, rows]`.
    """

    tiles: int
    rows: int
    band: int
    block: int
    blocks: int
    depth: int
    k: int = 0
    split: int = 1
    weights_first: bool = True

    @classmethod
    def of(cls, tiles: Tiles, width: int, block: int, depth: int, **others: Any) -> Self:
        count = len(tiles.expert)
        return cls(count, tiles.rows, min(_BAND, count), block, triton.cdiv(width, block), depth, **others)

    @property
    def grid(self) -> tuple[int, int]:
        return triton.cdiv(self.tiles, self.band) * self.band * self.blocks, self.split


@dataclasses.dataclass(frozen=True)
class Triton(GroupedMatmul):
    """The three kernels, and the forward one's blocks.

    Attributes:
        outputs: The outputs that one program makes.
        inputs: The inputs that it takes in each step of its pipeline, which has `stages`.
        split: The most programs that share one output's inputs, to keep a GPU full when tiles are few.
    """

    backend = "triton"
    outputs: int = 64
    inputs: int = 64
    stages: int = 3
    split: int = 1

    @classmethod
    def suits(cls, problem: GroupedProblem, target: Target) -> bool:
        return not problem.gradient_rows or MIN_SIDE <= problem.gradient_rows <= 128

    @classmethod
    def default(cls, problem: GroupedProblem, target: Target) -> Self:
        # Only Hopper's tensor cores read shared memory. Elsewhere both operands take registers, so blocks are smaller.
        crowded = problem.packed and (problem.biased or not target.is_hopper)
        tallest = 32 if problem.dtype == "float32" else 64 if crowded else 128
        kernel = cls._with_rows(problem, max(MIN_SIDE, min(problem.busy_rows, tallest)), target)
        return kernel if target.is_hopper else dataclasses.replace(kernel, inputs=min(kernel.inputs, 64))

    @classmethod
    def _with_rows(cls, problem: GroupedProblem, rows: int, target: Target) -> Self:
        """Blocks whose accumulators stay in registers."""
        if problem.dtype == "float32":  # Exact float32 gets no tensor cores, so the operands take registers too.
            return cls(rows, outputs=32, inputs=16, target=target)
        if problem.packed:
            outputs, inputs = 128 if rows > 64 else 64, 64
        elif rows < 64:
            outputs, inputs = 64, 128 if jnp.dtype(problem.storage.format).itemsize == 2 else 64
        else:
            outputs, inputs = 128, 64
        pairs = problem.rows_per_slot * problem.held
        tiles = max(1, min(pairs, problem.held), pairs / rows)
        programs = tiles * math.ceil(min(problem.inputs, problem.outputs) / outputs)
        split = 2 ** int(math.log2(max(1, min(8, PROGRAMS_TO_FILL_A_GPU / programs))))
        return cls(rows, outputs, inputs, split=split, target=target)

    @classmethod
    def candidates(cls, problem: GroupedProblem, target: Target) -> list[Self]:
        base = cls.default(problem, target)
        heights = [cls._with_rows(problem, rows, target) for rows in base.other_heights(problem) if 16 <= rows <= 128]
        changes = [{"stages": base.stages - 1}, {"stages": base.stages + 1}]
        if problem.dtype != "float32":
            changes += [{"inputs": 64}, {"inputs": 128}, {"outputs": 64}, {"outputs": 128}]
        if base.rows == 16:
            changes += [{"split": 1}, {"split": 2 * base.split}]
        return list(dict.fromkeys([base, *heights, *map(base.changed, changes)]))

    def matmul(
        self, x: Array, projections: Sequence[Projection], tiles: Tiles, *, gather: bool, activation: str | None = None
    ) -> Array:
        weight, count = projections[0].weight, len(projections)
        width, stored = weight.shape[1], StackLayout.of(weight, self.inputs)
        # Hopper's wgmma wants 64 rows on its left, and takes only that side from registers. So the weights go there if
        # the tile is short, or if they are unpacked or narrowed in registers.
        weights_first = tiles.rows < 64 or Storage.of(weight).format != x.dtype.name
        split, k = max(1, min(self.split, x.shape[1] // _LEAST_SHARE)), tiles.pairing.row.shape[1] * gather
        block = self.outputs if weights_first else self.outputs // count
        plan = _MatmulPlan.of(tiles, width, block, self.inputs, k=k, split=split, weights_first=weights_first)
        shape = (split, count) * (split > 1) + (tiles.total_rows, width)
        out = jax.ShapeDtypeStruct(shape, x.dtype if split == 1 else jnp.float32)
        biases = [p.bias for p in projections] + [None] * (2 - count)
        operands = _places(tiles), x, *_operands(projections), *biases, out, stored, activation, plan
        warps = 8 if tiles.rows * self.outputs >= 128 * 128 else 4
        (result,) = launch(moe_grouped_matmul, plan.grid, self.target, *operands, warps=warps, stages=self.stages)
        if split == 1:
            return result
        sums = result.sum(0)  # In a fixed order, which atomic adds would not keep.
        return (activation_named(activation)(*sums) if activation else sums[0]).astype(x.dtype)

    def input_gradient(self, grads: Sequence[Array], projections: Sequence[Projection], tiles: Tiles) -> Array:
        exact, width = grads[0].dtype == jnp.float32, projections[0].weight.shape[2]
        block, depth = (32, 16) if exact else (128 if tiles.rows > 64 else 64, 64 // len(grads))
        plan = _MatmulPlan.of(tiles, width, block, depth)
        stored = [StackLayout.of(projections[i].weight, block) for i in (0, -1)]  # Here the two may differ.
        out = jax.ShapeDtypeStruct((tiles.total_rows, width), grads[0].dtype)
        operands = _places(tiles), tuple(grads), *_operands(projections), out, *stored, plan
        return launch(moe_input_gradient, plan.grid, self.target, *operands, warps=max(4, block // 16), stages=3)[0]

    def projection_gradient(self, x: Array, grad: Array, like: Projection, tiles: Tiles, *, gather: bool) -> tuple:
        (experts, outputs, inputs), side = like.weight.shape, 32 if x.dtype == jnp.float32 else 128
        wanted = None if isinstance(like.weight, Packed) else like.weight, like.bias
        if wanted[0] is None and wanted[1] is None:
            return None, None
        sizes = outputs, inputs, side, min(tiles.rows, side // 2), tiles.pairing.row.shape[1] * gather
        operands = first_rows(tiles, experts), tiles.pairing.pair, x, grad, *jax.tree.map(triton_calls.like, wanted)
        grid = 1 if wanted[0] is None else triton.cdiv(inputs, side), triton.cdiv(outputs, side), experts
        found = launch(moe_weight_gradient, grid, self.target, *operands, *sizes, warps=max(4, side // 16), stages=3)
        return jax.tree.unflatten(jax.tree.structure(wanted), found)


def _places(tiles: Tiles) -> tuple[Array, Array, Array]:
    return tiles.occupied[None], tiles.expert, tiles.pairing.pair


@triton.jit
def _tile_and_columns(plan: tl.constexpr) -> tuple:
    """This program's tile, and the first of its columns."""
    band, within = tl.program_id(0) // (plan.band * plan.blocks), tl.program_id(0) % (plan.band * plan.blocks)
    return band * plan.band + within % plan.band, within // plan.band * plan.block


@triton.jit
def _add_product(total: tl.tensor, x: tl.tensor, weights: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    weights = weights.to(x.dtype)
    return dot(weights, tl.trans(x), total) if plan.weights_first else dot(x, tl.trans(weights), total)


@triton.jit
def _with_bias(total: tl.tensor, bias: Pointer, place: tl.tensor, wanted: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    if bias is not None:
        total += tl.expand_dims(
            tl.load(bias + place, mask=wanted, other=0).to(tl.float32), 1 if plan.weights_first else 0
        )
    return total


@triton.jit
def _store_block(
    out: Pointer, row: tl.tensor, column: tl.tensor, width: tl.constexpr, block: tl.tensor, plan: tl.constexpr
) -> None:
    block = block.to(out.dtype.element_ty)
    store_rows(out, row, row >= 0, column, width, tl.trans(block) if plan.weights_first else block)


@triton.jit
def moe_grouped_matmul(
    places: tl.tuple,
    x: Pointer,
    first: tl.tuple,
    second: tl.tuple,
    first_bias: Pointer,
    second_bias: Pointer,
    out: Pointer,
    stored: tl.constexpr,
    activation: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """With a split, `out` is `[share, projection, rows, outputs]`, and the caller adds up and activates it."""
    occupied, expert_of_tile, pair_of_row = places
    tile, first_column = _tile_and_columns(plan)
    if tile < tl.load(occupied):
        expert, share = tl.load(expert_of_tile + tile), tl.program_id(1)
        row, column = tile * plan.rows + tl.arange(0, plan.rows), first_column + tl.arange(0, plan.block)
        pair = tl.load(pair_of_row + row)
        source = pair // plan.k if plan.k else row
        steps: tl.constexpr = triton.cdiv(triton.cdiv(stored.inputs, plan.depth), plan.split)
        total = tl.full([plan.block, plan.rows] if plan.weights_first else [plan.rows, plan.block], 0, tl.float32)
        second_total = total
        for step in range(steps):
            start = (share * steps + step) * plan.depth
            rows = load_rows(x, source, pair >= 0, start + tl.arange(0, plan.depth), stored.inputs)
            total = _add_product(total, rows, load_weights(first, stored, expert, column, start), plan)
            if second is not None:
                weights = load_weights(second, stored, expert, column, start)
                second_total = _add_product(second_total, rows, weights, plan)

        place, biased = expert * stored.outputs + column, (column < stored.outputs) & (share == 0)
        total = _with_bias(total, first_bias, place, biased, plan)
        second_total = _with_bias(second_total, second_bias, place, biased, plan)
        if second is None:
            _store_block(out, share * plan.tiles * plan.rows + row, column, stored.outputs, total, plan)
        elif plan.split == 1:
            _store_block(out, row, column, stored.outputs, activate(total, second_total, activation)[0], plan)
        else:
            _store_block(out, 2 * share * plan.tiles * plan.rows + row, column, stored.outputs, total, plan)
            _store_block(
                out, (2 * share + 1) * plan.tiles * plan.rows + row, column, stored.outputs, second_total, plan
            )


@triton.jit
def moe_input_gradient(
    places: tl.tuple,
    grads: tl.tuple,
    first: tl.tuple,
    second: tl.tuple,
    out: Pointer,
    stored: tl.constexpr,
    second_stored: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    occupied, expert_of_tile, pair_of_row = places
    tile, first_column = _tile_and_columns(plan)
    if tile < tl.load(occupied):
        expert, row = tl.load(expert_of_tile + tile), tile * plan.rows + tl.arange(0, plan.rows)
        real, total = tl.load(pair_of_row + row) >= 0, tl.full([plan.block, plan.rows], 0, tl.float32)
        for start in range(0, stored.outputs, plan.depth):
            output = start + tl.arange(0, plan.depth)
            weights = tl.trans(load_weights(first, stored, expert, output, first_column))
            total = _add_product(total, load_rows(grads[0], row, real, output, stored.outputs), weights, plan)
            if second is not None:
                weights = tl.trans(load_weights(second, second_stored, expert, output, first_column))
                total = _add_product(total, load_rows(grads[1], row, real, output, stored.outputs), weights, plan)
        _store_block(out, row, first_column + tl.arange(0, plan.block), stored.inputs, total, plan)


@triton.jit
def moe_weight_gradient(
    expert_starts: Pointer,
    pair_of_row: Pointer,
    x: Pointer,
    grads: Pointer,
    weight_out: Pointer,
    bias_out: Pointer,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    side: tl.constexpr,
    depth: tl.constexpr,
    k: tl.constexpr,
) -> None:
    """A program makes one square block of one expert's gradient, from all that expert's rows, `depth` at a time."""
    column, output = tl.program_id(0) * side + tl.arange(0, side), tl.program_id(1) * side + tl.arange(0, side)
    expert = tl.program_id(2).to(tl.int64)
    weight, bias = tl.zeros([side, side], tl.float32), tl.zeros([side], tl.float32)
    for step in range(tl.load(expert_starts + expert) // depth, tl.load(expert_starts + expert + 1) // depth):
        row = step * depth + tl.arange(0, depth)
        pair = tl.load(pair_of_row + row)
        grad = load_rows(grads, row, pair >= 0, output, outputs)
        if weight_out is not None:
            weight = dot(tl.trans(grad), load_rows(x, pair // k if k else row, pair >= 0, column, inputs), weight)
        if bias_out is not None:
            bias += tl.sum(grad.to(tl.float32), 0)
    place = expert * outputs + output
    if weight_out is not None:
        store_rows(weight_out, place, output < outputs, column, inputs, weight)
    if bias_out is not None:
        tl.store(
            bias_out + place, bias.to(bias_out.dtype.element_ty), mask=(output < outputs) & (tl.program_id(0) == 0)
        )
