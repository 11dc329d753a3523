"""The two matmuls in Triton, which read each head's part of `kv_up` where it lies.

A program makes one tile of one head's result. It skips the matmul if none of its tokens needs it.
"""

import dataclasses
from typing import Any, Self

import jax
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels.devices import Target
from moe_jax.kernels.latent_projection import FEW_TOKENS, Blend, LatentProblem, LatentProjection
from moe_jax.kernels.triton_calls import Pointer, dot, lanes_of, launch, load_rows, row_starts, store_rows


@dataclasses.dataclass(frozen=True)
class _LatentPlan:
    """The compiled sizes. `width` is that of the activations that come in. The last three are `Triton`'s fields."""

    count: int
    heads: int
    width: int
    kv_up_rows: int
    rank: int
    nope_dim: int
    tokens: int
    outputs: int
    inputs: int


@dataclasses.dataclass(frozen=True)
class Triton(LatentProjection):
    """A program's tile is `tokens` by `outputs`, and it takes `inputs` at a time."""

    backend = "triton"
    tokens: int = FEW_TOKENS
    outputs: int = 64
    inputs: int = 64

    @classmethod
    def default(cls, problem: LatentProblem, target: Target) -> Self:
        if problem.dtype == "float32":  # No tensor cores, so the operands take registers too.
            return cls(inputs=16, target=target)
        return cls(target=target) if problem.few_tokens else cls(tokens=64, outputs=128, target=target)

    def absorb(self, q: Array, kv_up: Array, nope_dim: int, needed: Array | None = None) -> Array:
        rank = kv_up.shape[2]
        return self._launch(moe_absorb, nope_dim, rank, rank + q.shape[2] - nope_dim, q, kv_up, needed)

    def emit(self, mixed: Array, kv_up: Array, nope_dim: int, blend: Blend | None = None) -> Array:
        value_dim = kv_up.shape[1] - nope_dim
        return self._launch(moe_emit, nope_dim, value_dim, value_dim, mixed, kv_up, *(blend or (None, None)))

    def _launch(
        self, kernel: Any, nope_dim: int, outputs: int, width: int, x: Array, kv_up: Array, *more: Any
    ) -> Array:
        (count, heads, inputs), (_, rows, rank) = x.shape, kv_up.shape
        plan = _LatentPlan(count, heads, inputs, rows, rank, nope_dim, **self.settings)
        grid = triton.cdiv(count, self.tokens), triton.cdiv(outputs, self.outputs), heads
        out = jax.ShapeDtypeStruct((count, heads, width), x.dtype)
        return launch(kernel, grid, self.target, x, kv_up, *more, out, plan, stages=3)[0]


@triton.jit
def _own_tile(plan: tl.constexpr) -> tuple:
    """This program's tokens, their rows under its head, that head's first row of `kv_up`, and its outputs."""
    token, head = tl.program_id(0) * plan.tokens + tl.arange(0, plan.tokens), tl.program_id(2)
    output = tl.program_id(1) * plan.outputs + tl.arange(0, plan.outputs)
    return token, token * plan.heads + head, head * plan.kv_up_rows, output


@triton.jit
def moe_absorb(queries: Pointer, kv_up: Pointer, needed: Pointer, out: Pointer, plan: tl.constexpr) -> None:
    token, rows, first_weight, output = _own_tile(plan)
    real = token < plan.count if needed is None else tl.load(needed + token, mask=token < plan.count, other=0) != 0
    if tl.max(real.to(tl.int32)) > 0:
        total = tl.full([plan.tokens, plan.outputs], 0, tl.float32)
        for start in range(0, plan.nope_dim, plan.inputs):
            lane = start + tl.arange(0, plan.inputs)
            mask = real[:, None] & (lane < plan.nope_dim)[None, :]
            q = tl.load(row_starts(queries, rows, plan.width) + lane[None, :], mask=mask, other=0)
            total = dot(
                q, load_rows(kv_up, first_weight + lane, lane < plan.nope_dim, output, plan.rank).to(q.dtype), total
            )
        starts = row_starts(out, rows, plan.rank + plan.width - plan.nope_dim)
        tl.store(
            starts + output[None, :], total.to(out.dtype.element_ty), mask=real[:, None] & (output < plan.rank)[None, :]
        )
        if tl.program_id(1) == 0:  # It also copies the rotary lanes.
            rotary = plan.nope_dim + lanes_of(plan.width - plan.nope_dim)
            inside = real[:, None] & (rotary < plan.width)[None, :]
            places = starts + (plan.rank - plan.nope_dim + rotary)[None, :]
            tl.store(places, load_rows(queries, rows, real, rotary, plan.width), mask=inside)


@triton.jit
def moe_emit(
    mixed: Pointer, kv_up: Pointer, others: Pointer, past_shares: Pointer, out: Pointer, plan: tl.constexpr
) -> None:
    value_dim: tl.constexpr = plan.kv_up_rows - plan.nope_dim
    token, rows, first_weight, output = _own_tile(plan)
    real = token < plan.count
    share = real.to(tl.float32) if others is None else tl.load(past_shares + rows, mask=real, other=0)
    total = tl.full([plan.tokens, plan.outputs], 0, tl.float32)
    for start in range(0, tl.max(tl.where(share != 0, plan.rank, 0)), plan.inputs):
        lane = start + tl.arange(0, plan.inputs)
        latents = load_rows(mixed, rows, share != 0, lane, plan.rank)
        weights = load_rows(kv_up, first_weight + plan.nope_dim + output, output < value_dim, lane, plan.rank)
        total = dot(latents, tl.trans(weights.to(latents.dtype)), total)
    if others is not None:
        total = share[:, None] * total + (1 - share[:, None]) * load_rows(others, rows, real, output, value_dim)
    store_rows(out, rows, real, output, value_dim, total)
