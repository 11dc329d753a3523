"""Flash attention in Triton: for Ampere, float32, and what tokamax's kernels do not take.

The backward pass is two kernels, one over blocks of queries and one over blocks of keys. Each computes the weights
again, and so no two programs add to the same place.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels.devices import Target
from moe_jax.kernels.flash_attention import Attended, FlashProblem, Gradients
from moe_jax.kernels.flash_attention.blockwise import Blockwise, query_ends
from moe_jax.kernels.paged_attention.interface import NO_PEAK
from moe_jax.kernels.triton_calls import Pointer, add_to_softmax, dot, lanes_of, launch, like, row_starts, store_rows

_NO_PEAK = tl.constexpr(NO_PEAK)


@dataclasses.dataclass(frozen=True)
class _FlashPlan:
    """The sizes that the kernels are compiled for."""

    length: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    scale: float
    held: int
    streamed: int


@dataclasses.dataclass(frozen=True)
class Triton(Blockwise):
    """A program keeps `held` tokens of one head in registers, and loops over the others, `streamed` at a time."""

    backend = "triton"
    held: int = 64
    streamed: int = 64
    warps: int = 4

    @classmethod
    def suits(cls, problem: FlashProblem, target: Target) -> bool:
        return max(problem.dim, problem.value_dim) <= 256

    @classmethod
    def default(cls, problem: FlashProblem, target: Target) -> Self:
        """Sizes whose accumulators stay in registers."""
        wide = max(problem.dim, problem.value_dim) > 128
        if problem.dtype == jnp.float32:  # No tensor cores, so the operands take registers too.
            return cls(held=16, streamed=16, warps=8, target=target)
        if wide:
            return cls(held=32, streamed=32, warps=8, target=target)
        return cls(held=64, streamed=32 if problem.backward else 64, warps=4, target=target)

    def forward_runs(self, q: Array, k: Array, v: Array, first_key: Array, scale: float) -> Attended:
        out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype)
        lse = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
        return Attended(*self._launch(moe_flash_attention, (q, k, v, first_key), scale, out, lse))

    def backward_runs(
        self, q: Array, k: Array, v: Array, first_key: Array, scale: float, attended: Attended, grad_out: Array
    ) -> Gradients:
        inputs = q, k, v, first_key, attended.lse, grad_out, attended.along(grad_out)
        (grad_q,) = self._launch(moe_flash_attention_dq, inputs, scale, like(q))
        ends = query_ends(first_key, self.held)
        grad_k, grad_v = self._launch(moe_flash_attention_dkv, (*inputs, ends), scale, like(k), like(v))
        return grad_q, grad_k, grad_v

    def _launch(self, kernel: Any, inputs: tuple[Array, ...], scale: float, *results: Any) -> list[Array]:
        """A program for each block of tokens, head and row of the results."""
        (batch, length, heads, dim), (kv_heads, value_dim) = inputs[0].shape, inputs[2].shape[2:]
        plan = _FlashPlan(length, heads, kv_heads, dim, value_dim, float(scale), self.held, self.streamed)
        grid = length // self.held, results[0].shape[2], batch
        return launch(kernel, grid, self.target, *inputs, *results, plan, warps=self.warps, stages=2)


@triton.jit
def _places(tokens: tl.tensor, head: tl.tensor, heads: tl.constexpr, plan: tl.constexpr) -> tl.tensor:
    """Where some tokens of this program's row lie in an array of `[batch, length, heads]`."""
    return (tl.program_id(2) * plan.length + tokens) * heads + head


@triton.jit
def _load(array: Pointer, places: tl.tensor, width: tl.constexpr) -> tl.tensor:
    lane = lanes_of(width)[None, :]
    return tl.load(row_starts(array, places, width) + lane, mask=lane < width, other=0)


@triton.jit
def _store(array: Pointer, places: tl.tensor, width: tl.constexpr, tile: tl.tensor) -> None:
    store_rows(array, places, places >= 0, lanes_of(width), width, tile)


@triton.jit
def _held_queries(first_keys: Pointer, plan: tl.constexpr) -> tuple:
    """This program's queries, their places, the first key of each, and the range of steps over the keys they see."""
    start = tl.program_id(0) * plan.held
    query = start + tl.arange(0, plan.held)
    first_step = tl.load(first_keys + _places(start, 0, 1, plan)) // plan.streamed  # The first sees furthest back.
    first_key = tl.load(first_keys + _places(query, 0, 1, plan))
    return (
        query,
        _places(query, tl.program_id(1), plan.heads, plan),
        first_key,
        first_step,
        (start + plan.held) // plan.streamed,
    )


@triton.jit
def _streamed_keys(
    keys: Pointer, values: Pointer, step: tl.tensor, query: tl.tensor, first_key: tl.tensor, plan: tl.constexpr
) -> tuple:
    """A step's keys and values, and which queries see which."""
    key = step * plan.streamed + tl.arange(0, plan.streamed)
    places = _places(key, tl.program_id(1) // (plan.heads // plan.kv_heads), plan.kv_heads, plan)
    visible = (key[None, :] >= first_key[:, None]) & (key[None, :] <= query[:, None])
    return _load(keys, places, plan.dim), _load(values, places, plan.value_dim), visible


@triton.jit
def moe_flash_attention(
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    first_keys: Pointer,
    out: Pointer,
    lses: Pointer,
    plan: tl.constexpr,
) -> None:
    query, places, first_key, first_step, end_step = _held_queries(first_keys, plan)
    q, sums = _load(queries, places, plan.dim), tl.full([plan.held, lanes_of(plan.value_dim).shape[0]], 0, tl.float32)
    peak, total = tl.full([plan.held], _NO_PEAK, tl.float32), tl.full([plan.held], 0, tl.float32)
    for step in range(first_step, end_step):
        k, v, visible = _streamed_keys(keys, values, step, query, first_key, plan)
        scores = tl.where(visible, dot(q, tl.trans(k)) * plan.scale, -float("inf"))
        weights, decay, peak, total = add_to_softmax(scores, peak, total, 1)
        sums = dot(weights.to(v.dtype), v, sums * decay[:, None])
    _store(out, places, plan.value_dim, sums / total[:, None])
    tl.store(lses + places, peak + tl.log(total))


@triton.jit
def moe_flash_attention_dq(
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    first_keys: Pointer,
    lses: Pointer,
    grad_outs: Pointer,
    along_outs: Pointer,
    out: Pointer,
    plan: tl.constexpr,
) -> None:
    query, places, first_key, first_step, end_step = _held_queries(first_keys, plan)
    q, grad_out = _load(queries, places, plan.dim), _load(grad_outs, places, plan.value_dim)
    lse, along_out = tl.load(lses + places)[:, None], tl.load(along_outs + places)[:, None]
    grad_q = tl.zeros(q.shape, tl.float32)
    for step in range(first_step, end_step):
        k, v, visible = _streamed_keys(keys, values, step, query, first_key, plan)
        weights = tl.where(visible, tl.exp(dot(q, tl.trans(k)) * plan.scale - lse), 0.0)
        grad_q = dot((weights * (dot(grad_out, tl.trans(v)) - along_out)).to(k.dtype), k, grad_q)
    _store(out, places, plan.dim, grad_q * plan.scale)


@triton.jit
def moe_flash_attention_dkv(
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    first_keys: Pointer,
    lses: Pointer,
    grad_outs: Pointer,
    along_outs: Pointer,
    ends: Pointer,
    keys_out: Pointer,
    values_out: Pointer,
    plan: tl.constexpr,
) -> None:
    """Its matrices are keys by queries. A step takes a block of queries, under one of the heads that share the keys."""
    group: tl.constexpr = plan.heads // plan.kv_heads
    block, kv_head = tl.program_id(0), tl.program_id(1)
    key = block * plan.held + tl.arange(0, plan.held)
    own = _places(key, kv_head, plan.kv_heads, plan)
    k, v = _load(keys, own, plan.dim), _load(values, own, plan.value_dim)
    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    end = tl.load(ends + tl.program_id(2) * (plan.length // plan.held) + block)
    for step in range(block * (plan.held // plan.streamed) * group, tl.cdiv(end, plan.streamed) * group):
        query = step // group * plan.streamed + tl.arange(0, plan.streamed)
        places = _places(query, kv_head * group + step % group, plan.heads, plan)
        q, grad_out = _load(queries, places, plan.dim), _load(grad_outs, places, plan.value_dim)
        first_key = tl.load(first_keys + _places(query, 0, 1, plan))
        visible = (key[:, None] >= first_key[None, :]) & (key[:, None] <= query[None, :])
        weights = tl.where(visible, tl.exp(dot(k, tl.trans(q)) * plan.scale - tl.load(lses + places)[None, :]), 0.0)
        grad_scores = weights * (dot(v, tl.trans(grad_out)) - tl.load(along_outs + places)[None, :])
        grad_k, grad_v = dot(grad_scores.to(q.dtype), q, grad_k), dot(weights.to(q.dtype), grad_out, grad_v)
    _store(keys_out, own, plan.dim, grad_k * plan.scale)
    _store(values_out, own, plan.value_dim, grad_v)
