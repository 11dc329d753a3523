"""The matmuls of the experts' adapters in Triton. A program of an unoccupied tile ends at once."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels.low_rank import LowRankMatmul
from moe_jax.kernels.pairing import Tiles, first_rows
from moe_jax.kernels.triton_calls import MIN_SIDE, InPlace, Pointer, dot, launch, load_rows, power_of_two, store_rows


@dataclasses.dataclass(frozen=True)
class _Plan:
    """A factor's sizes, and the sides of a program's blocks: `height` rows, `block` outputs and `depth` inputs.

    Attributes:
        rows: The height of a tile.
        k: The choices that a token has, or 0 if the input is already in the tiles' order.
    """

    outputs: int
    inputs: int
    rows: int
    k: int
    height: int
    block: int
    depth: int

    @classmethod
    def of(cls, x: Array, outputs: int, tiles: Tiles, gather: bool) -> Self:
        longest = 32 if x.dtype == jnp.float32 else 64  # Exact float32 gets no tensor cores, and so takes registers.
        sides = (min(power_of_two(size, MIN_SIDE), longest) for size in (tiles.rows, outputs, x.shape[1]))
        return cls(outputs, x.shape[1], tiles.rows, tiles.pairing.row.shape[1] * gather, *sides)


class Triton(LowRankMatmul):
    """Both kernels take tiles of any height, and factors of any size."""

    backend = "triton"

    def matmul(
        self, x: Array, factor: Array, tiles: Tiles, *, gather: bool = False, onto: Array | None = None
    ) -> Array:
        plan, rows = _Plan.of(x, factor.shape[1], tiles, gather), tiles.total_rows
        grid = len(tiles.expert) * triton.cdiv(plan.rows, plan.height), triton.cdiv(plan.outputs, plan.block)

        def run(operands: tuple[Any, ...], onto: Array | None) -> Array:
            out = jax.ShapeDtypeStruct((rows, plan.outputs), x.dtype) if onto is None else InPlace(onto)
            return launch(moe_low_rank_matmul, grid, self.target, *operands, out, onto is not None, plan, stages=3)[0]

        places = tiles.occupied[None], tiles.expert, tiles.pairing.pair
        # `launch` gives no rule for `vmap` to a kernel that updates an array.
        return (run if onto is None else jax.custom_batching.sequential_vmap(run))((places, x, factor), onto)

    def factor_gradient(self, x: Array, grad: Array, experts: int, tiles: Tiles, *, gather: bool = False) -> Array:
        plan = _Plan.of(x, grad.shape[1], tiles, gather)
        out = jax.ShapeDtypeStruct((experts, plan.outputs, plan.inputs), jnp.float32)
        grid = triton.cdiv(plan.inputs, plan.depth), triton.cdiv(plan.outputs, plan.block), experts
        operands = first_rows(tiles, experts), tiles.pairing.pair, x, grad, out, plan
        return launch(moe_low_rank_gradient, grid, self.target, *operands, stages=3)[0]


@triton.jit
def moe_low_rank_matmul(
    places: tl.tuple, x: Pointer, factor: Pointer, out: Pointer, adds: tl.constexpr, plan: tl.constexpr
) -> None:
    """A program makes one block of one tile's results."""
    occupied, expert_of_tile, pair_of_row = places
    parts: tl.constexpr = triton.cdiv(plan.rows, plan.height)
    tile, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    if tile < tl.load(occupied):
        within = part * plan.height + tl.arange(0, plan.height)
        row, output = tile * plan.rows + within, tl.program_id(1) * plan.block + tl.arange(0, plan.block)
        pair = tl.load(pair_of_row + row, mask=within < plan.rows, other=-1)
        source, factor_row = pair // plan.k if plan.k else row, tl.load(expert_of_tile + tile) * plan.outputs + output
        total = tl.zeros([plan.height, plan.block], tl.float32)
        for start in range(0, plan.inputs, plan.depth):
            column = start + tl.arange(0, plan.depth)
            weights = load_rows(factor, factor_row, output < plan.outputs, column, plan.inputs)
            total = dot(load_rows(x, source, pair >= 0, column, plan.inputs), tl.trans(weights), total)
        if adds:
            total += load_rows(out, row, pair >= 0, output, plan.outputs).to(tl.float32)
        store_rows(out, row, pair >= 0, output, plan.outputs, total)


@triton.jit
def moe_low_rank_gradient(
    expert_starts: Pointer, pair_of_row: Pointer, x: Pointer, grads: Pointer, out: Pointer, plan: tl.constexpr
) -> None:
    """A program makes one block of one expert's gradient, from all that expert's rows in order."""
    column = tl.program_id(0) * plan.depth + tl.arange(0, plan.depth)
    output, expert = tl.program_id(1) * plan.block + tl.arange(0, plan.block), tl.program_id(2)
    first, end = tl.load(expert_starts + expert), tl.load(expert_starts + expert + 1)
    total = tl.zeros([plan.block, plan.depth], tl.float32)
    for start in range(first, end, plan.height):
        row = start + tl.arange(0, plan.height)
        pair = tl.load(pair_of_row + row, mask=row < end, other=-1)
        rows = load_rows(x, pair // plan.k if plan.k else row, pair >= 0, column, plan.inputs)
        total = dot(tl.trans(load_rows(grads, row, pair >= 0, output, plan.outputs)), rows, total)
    store_rows(out, expert * plan.outputs + output, output < plan.outputs, column, plan.inputs, total)
