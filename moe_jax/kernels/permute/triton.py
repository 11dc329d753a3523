"""The steps around the experts in Triton. A program takes a token or a few rows, and empty rows cost nothing."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels.pairing import Pairing, Tiles, count_tiles, plan_tiles
from moe_jax.kernels.permute import Permute
from moe_jax.kernels.triton_calls import (
    Pointer,
    activate,
    encode_fp8,
    launch,
    like,
    load_rows,
    power_of_two,
    store_rows,
)
from moe_jax.quant.packed import Packed
from moe_jax.quant.quantize import BLOCK, LARGEST_CODE, SMALLEST_PEAK, as_packed

_MOST_SORTED = 2**19  # Pairs times experts. Every program reads all the pairs, so larger steps are sorted by XLA.
_PAIRS_AT_ONCE = tl.constexpr(128)
_LARGEST_CODE, _SMALLEST_PEAK = tl.constexpr(LARGEST_CODE), tl.constexpr(SMALLEST_PEAK)


@dataclasses.dataclass(frozen=True)
class _SortPlan:
    """The sizes that the sort is compiled for."""

    pairs: int
    experts: int
    expert_lanes: int
    counted_at_once: int
    rows: int
    tiles: int


@dataclasses.dataclass(frozen=True)
class _TokenPlan:
    """A program takes all of a token's `k` rows, `block` columns at a time."""

    k: int
    k_lanes: int
    rows: int
    width: int
    block: int

    @classmethod
    def of(cls, pairing: Pairing, width: int, most_values: int = 8192) -> Self:
        k = pairing.row.shape[1]
        block = min(1024, power_of_two(width), most_values // power_of_two(k))
        return cls(k, power_of_two(k), len(pairing.pair), width, block)


@dataclasses.dataclass(frozen=True)
class _RowPlan:
    """A program takes `height` of the `rows` that it is given, `block` columns at a time."""

    rows: int
    width: int
    height: int
    tile_rows: int
    total_rows: int
    block: int = BLOCK


@dataclasses.dataclass(frozen=True)
class Triton(Permute):
    """The kernels, and how they share out their work.

    Attributes:
        few_programs: Up to this many, each block of columns has a program. With more, idle ones would add up.
    """

    backend = "triton"
    few_programs: int = 8192

    def with_few_programs(self) -> Self:
        return dataclasses.replace(self, few_programs=0)

    def sort(self, ids: Array, num_experts: int, rows: int) -> Tiles:
        if ids.size * num_experts > _MOST_SORTED:
            return plan_tiles(ids, num_experts, rows)
        tiles, lanes = count_tiles(len(ids), ids.shape[1], num_experts, rows), power_of_two(num_experts)
        plan = _SortPlan(ids.size, num_experts, lanes, max(1, min(128, 4096 // lanes)), rows, tiles)
        out = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (ids.shape, (tiles * rows,), (tiles,), (1,)))
        row, pair, expert, occupied = launch(moe_sort, (num_experts + 1,), self.target, ids, *out, plan)
        return Tiles(Pairing(row, pair), expert, occupied[0], rows)

    def spread(self, x: Array, pairing: Pairing, transposed: bool = False) -> Array:
        plan = _TokenPlan.of(pairing, x.shape[1])
        out = jax.ShapeDtypeStruct((plan.width, plan.rows) if transposed else (plan.rows, plan.width), x.dtype)
        return launch(moe_spread, self._grid(len(x), plan), self.target, x, pairing.row, out, plan, transposed)[0]

    def spread_fp8(self, x: Packed, pairing: Pairing) -> Packed:
        """The scales are stored transposed, as Hopper's matmul reads them."""
        return as_packed(self.spread(x.words, pairing), self.spread(x.scales, pairing, transposed=True).T)

    def collect(
        self, rows: Array, pairing: Pairing, weights: Array | None = None, skip_unrouted: bool = False
    ) -> Array:
        plan, tokens = _TokenPlan.of(pairing, rows.shape[1]), len(pairing.row)
        operands = rows, pairing.row, weights, jax.ShapeDtypeStruct((tokens, plan.width), rows.dtype), plan
        return launch(moe_combine, self._grid(tokens, plan), self.target, *operands, skip_unrouted)[0]

    def collect_gradient(self, rows: Array, pairing: Pairing, weights: Array, grad: Array) -> tuple[Array, Array]:
        plan = _TokenPlan.of(pairing, rows.shape[1], most_values=4096)
        operands = rows, pairing.row, weights, grad, like(rows), like(weights), plan
        grad_rows, grad_weights = launch(moe_combine_gradient, (len(weights),), self.target, *operands, stages=2)
        return grad_rows, grad_weights

    def activate(self, name: str, gate: Array, up: Array, tiles: Tiles) -> Array:
        return self._on_rows(moe_activate, tiles, gate, up, None, like(gate), None, name)[0]

    def activate_gradient(self, name: str, gate: Array, up: Array, tiles: Tiles, grad: Array) -> list[Array]:
        return self._on_rows(moe_activate, tiles, gate, up, grad, like(gate), like(up), name)

    def quantize(self, rows: Array, tiles: Tiles) -> Packed:
        """The scales are stored transposed, as Hopper's matmul reads them."""
        words = jax.ShapeDtypeStruct((tiles.total_rows, rows.shape[1] // 4), jnp.int32)
        scales = jax.ShapeDtypeStruct((triton.cdiv(rows.shape[1], BLOCK), tiles.total_rows), jnp.float32)
        codes, transposed = self._on_rows(moe_quantize, tiles, rows, words, scales)
        return as_packed(codes, transposed.T)

    def _on_rows(self, kernel: Any, tiles: Tiles, x: Array, *rest: Any) -> list[Array]:
        plan = _RowPlan(len(x), x.shape[1], math.gcd(tiles.rows, 16), tiles.rows, tiles.total_rows)
        grid = self._grid(tiles.total_rows // plan.height, plan)
        return launch(kernel, grid, self.target, tiles.occupied[None], x, *rest, plan, stages=2)

    def _grid(self, count: int, plan: _TokenPlan | _RowPlan) -> tuple[int, int]:
        blocks = triton.cdiv(plan.width, plan.block)
        return count, blocks if count * blocks <= self.few_programs else 1


@triton.jit
def moe_sort(
    ids: Pointer,
    row_of_pair: Pointer,
    pair_of_row: Pointer,
    expert_of_tile: Pointer,
    occupied: Pointer,
    plan: tl.constexpr,
) -> None:
    """A counting sort with a program for each expert, and a last one that marks what is left over."""
    own, expert = tl.program_id(0), tl.arange(0, plan.expert_lanes)
    is_last, sizes = own == plan.experts, tl.zeros_like(expert)
    for start in range(0, plan.pairs, plan.counted_at_once):
        some = start + tl.arange(0, plan.counted_at_once)
        named = tl.load(ids + some, mask=some < plan.pairs, other=-1)
        sizes += tl.sum((named[:, None] == expert[None, :]).to(tl.int32), 0)
    spans = tl.cdiv(sizes, plan.rows)
    first_tile = tl.sum(tl.where(expert < own, spans, 0))
    end_tile = tl.where(is_last, plan.tiles, tl.sum(tl.where(expert <= own, spans, 0)))

    next_row = first_tile * plan.rows
    for start in range(0, plan.pairs, _PAIRS_AT_ONCE):
        pair = start + tl.arange(0, _PAIRS_AT_ONCE)
        wanted = tl.load(ids + pair, mask=pair < plan.pairs, other=-2)
        mine = wanted == own
        row = next_row + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(row_of_pair + pair, tl.where(is_last, -1, row), mask=wanted == tl.where(is_last, -1, own))
        tl.store(pair_of_row + row, pair, mask=mine)
        next_row += tl.sum(mine.to(tl.int32))
    _fill(pair_of_row, next_row, end_tile * plan.rows, -1)
    _fill(expert_of_tile, first_tile, end_tile, tl.minimum(own, plan.experts - 1))
    tl.store(occupied, first_tile, mask=is_last)


@triton.jit
def _fill(array: Pointer, start: tl.tensor, stop: tl.tensor, value: tl.tensor) -> None:
    for first in range(start, stop, _PAIRS_AT_ONCE):
        index = first + tl.arange(0, _PAIRS_AT_ONCE)
        tl.store(array + index, value, mask=index < stop)


@triton.jit
def _own_rows(row_of_pair: Pointer, plan: tl.constexpr) -> tuple:
    """This program's token, its pairs, and their rows."""
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, plan.k_lanes)
    pair = token * plan.k + choice
    return token, pair, tl.load(row_of_pair + pair, mask=choice < plan.k, other=-1)


@triton.jit
def moe_spread(x: Pointer, row_of_pair: Pointer, out: Pointer, plan: tl.constexpr, transposed: tl.constexpr) -> None:
    token, _, row = _own_rows(row_of_pair, plan)
    if tl.max(row) >= 0:
        for block in range(tl.program_id(1), tl.cdiv(plan.width, plan.block), tl.num_programs(1)):
            column = block * plan.block + tl.arange(0, plan.block)
            values = tl.load(x + token * plan.width + column, mask=column < plan.width)[None, :]
            if transposed:
                inside = (row >= 0)[:, None] & (column < plan.width)[None, :]
                tl.store(out + column[None, :].to(tl.int64) * plan.rows + row[:, None], values, mask=inside)
            else:
                store_rows(out, row, row >= 0, column, plan.width, values)


@triton.jit
def moe_combine(
    rows: Pointer, row_of_pair: Pointer, weights: Pointer, out: Pointer, plan: tl.constexpr, skip_unrouted: tl.constexpr
) -> None:
    token, pair, row = _own_rows(row_of_pair, plan)
    if not skip_unrouted or tl.max(row) >= 0:
        for block in range(tl.program_id(1), tl.cdiv(plan.width, plan.block), tl.num_programs(1)):
            column = block * plan.block + tl.arange(0, plan.block)
            values = load_rows(rows, row, row >= 0, column, plan.width).to(tl.float32)
            if weights is not None:
                values *= tl.load(weights + pair, mask=row >= 0, other=0)[:, None]
            tl.store(
                out + token * plan.width + column, tl.sum(values, 0).to(out.dtype.element_ty), mask=column < plan.width
            )


@triton.jit
def moe_combine_gradient(
    rows: Pointer,
    row_of_pair: Pointer,
    weights: Pointer,
    grads: Pointer,
    grad_rows: Pointer,
    grad_weights: Pointer,
    plan: tl.constexpr,
) -> None:
    token, pair, row = _own_rows(row_of_pair, plan)
    weight, products = tl.load(weights + pair, mask=row >= 0, other=0)[:, None], tl.full([plan.k_lanes], 0, tl.float32)
    for start in range(0, tl.where(tl.max(row) >= 0, plan.width, 0), plan.block):
        column = start + tl.arange(0, plan.block)
        grad = tl.load(grads + token * plan.width + column, mask=column < plan.width, other=0).to(tl.float32)[None, :]
        store_rows(grad_rows, row, row >= 0, column, plan.width, grad * weight)
        products += tl.sum(load_rows(rows, row, row >= 0, column, plan.width).to(tl.float32) * grad, 1)
    products = tl.where(row >= 0, products, 0.0).to(grad_weights.dtype.element_ty)
    tl.store(grad_weights + pair, products, mask=tl.arange(0, plan.k_lanes) < plan.k)


@triton.jit
def _occupied_rows(occupied: Pointer, plan: tl.constexpr) -> tuple:
    """This program's rows, and how many blocks of columns they have: none, if their tile is empty."""
    first = tl.program_id(0) * plan.height
    blocks = tl.where(first < tl.load(occupied) * plan.tile_rows, tl.cdiv(plan.width, plan.block), 0)
    return first + tl.arange(0, plan.height), blocks


@triton.jit
def moe_activate(
    occupied: Pointer,
    gates: Pointer,
    ups: Pointer,
    grads: Pointer,
    out: Pointer,
    second_out: Pointer,
    activation: tl.constexpr,
    plan: tl.constexpr,
) -> None:
    """The activation or, given the gradient of that, the gradients of the gates and the ups."""
    row, blocks = _occupied_rows(occupied, plan)
    for block in range(tl.program_id(1), blocks, tl.num_programs(1)):
        column, valid = block * plan.block + tl.arange(0, plan.block), row < plan.rows
        gate = load_rows(gates, row, valid, column, plan.width).to(tl.float32)
        value, by_gate, by_up = activate(
            gate, load_rows(ups, row, valid, column, plan.width).to(tl.float32), activation
        )
        if grads is None:
            store_rows(out, row, valid, column, plan.width, value)
        else:
            grad = load_rows(grads, row, valid, column, plan.width).to(tl.float32)
            store_rows(out, row, valid, column, plan.width, grad * by_gate)
            store_rows(second_out, row, valid, column, plan.width, grad * by_up)


@triton.jit
def moe_quantize(occupied: Pointer, x: Pointer, words: Pointer, scales: Pointer, plan: tl.constexpr) -> None:
    row, blocks = _occupied_rows(occupied, plan)
    for block in range(tl.program_id(1), blocks, tl.num_programs(1)):
        column = block * plan.block + tl.arange(0, plan.block)
        values = load_rows(x, row, row < plan.rows, column, plan.width).to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(values), 1), _SMALLEST_PEAK) * (1 / _LARGEST_CODE)
        # FP8 would hide a NaN, so the scale carries it. Only then is this sum of zeros not zero.
        tl.store(scales + block * plan.total_rows + row, scale + tl.sum(values * 0, 1))
        fours = tl.reshape(encode_fp8(tl.div_rn(values, scale[:, None])), [plan.height, plan.block // 4, 4])
        word = block * (plan.block // 4) + tl.arange(0, plan.block // 4)
        store_rows(words, row, row >= 0, word, plan.width // 4, tl.sum(fours << 8 * tl.arange(0, 4)[None, None, :], 2))
