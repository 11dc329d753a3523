"""Flash attention for Pallas's Triton lowering: Ampere, float32, and what tokamax's kernels do not take.

The backward pass is two kernels, one over blocks of queries and one over blocks of keys. Each computes the weights
again, and so no two programs add to the same place.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.flash_attention.blockwise import Blockwise, query_ends
from moe_jax.kernels.flash_attention.interface import Attended, Gradients, Problem
from moe_jax.kernels.paged_attention.softmax import Running

_MIN_SIDE = 16  # Of a matmul in Triton.


@dataclasses.dataclass(frozen=True)
class Pallas(Blockwise):
    """A program keeps `held` tokens of one head in registers, and loops over the others, `streamed` at a time."""

    backend = "pallas"
    interpret = False
    held: int = 64
    streamed: int = 64
    warps: int = 4

    @classmethod
    def suits(cls, problem: Problem, device: jax.Device) -> bool:
        return max(problem.dim, problem.value_dim) <= 256

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        """Sizes whose accumulators stay in registers."""
        wide = max(problem.dim, problem.value_dim) > 128
        if problem.dtype == jnp.float32:  # No tensor cores, so the operands take registers too.
            return cls(held=16, streamed=16, warps=8)
        if wide:
            return cls(held=32, streamed=32, warps=8)
        return cls(held=64, streamed=32 if problem.backward else 64, warps=4)

    def forward_runs(self, q: Array, k: Array, v: Array, first_key: Array, scale: float) -> Attended:
        out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype)
        lse = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
        return Attended(*self._launch(_forward, "moe_flash_attention", scale, (out, lse))(q, k, v, first_key))

    def backward_runs(
        self, q: Array, k: Array, v: Array, first_key: Array, scale: float, attended: Attended, grad_out: Array
    ) -> Gradients:
        operands = q, k, v, first_key, attended.lse, grad_out, attended.along(grad_out)
        (grad_q,) = self._launch(_query_gradient, "moe_flash_attention_dq", scale, (q,))(*operands)
        ends = query_ends(first_key, self.held)
        grad_k, grad_v = self._launch(_key_gradients, "moe_flash_attention_dkv", scale, (k, v))(*operands, ends)
        return grad_q, grad_k, grad_v

    def _launch(self, body: Callable[..., None], name: str, scale: float, results: tuple) -> Callable[..., Any]:
        """A program for each block of tokens, head and row of the results."""
        batch, length, heads = results[0].shape[:3]
        return pl.pallas_call(
            functools.partial(body, tiles=self, scale=scale),
            out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
            grid=(length // self.held, heads, batch),
            compiler_params=plt.CompilerParams(num_warps=self.warps, num_stages=2),
            interpret=self.interpret,
            name=name,
        )


class Interpreted(Pallas):
    backend = "interpret"
    interpret = True


def _span(start: Array, size: int) -> Array:
    return start + jnp.arange(size, dtype=jnp.int32)


def _divide(x: Array, by: int) -> Array:
    return lax.div(x, jnp.int32(by))


def _lanes(ref: Any) -> Array:
    """A power of two of lanes that covers a head."""
    return jnp.arange(max(_MIN_SIDE, pl.next_power_of_2(ref.shape[3])), dtype=jnp.int32)[None, :]


def _load(ref: Any, row: Array, tokens: Array, head: Array) -> Array:
    lanes = _lanes(ref)
    return plt.load(ref.at[row, tokens[:, None], head, lanes], mask=lanes < ref.shape[3], other=0.0)


def _store(ref: Any, row: Array, tokens: Array, head: Array, tile: Array) -> None:
    lanes = _lanes(ref)
    plt.store(ref.at[row, tokens[:, None], head, lanes], tile.astype(ref.dtype), mask=lanes < ref.shape[3])


def _key_steps(first_key_ref: Any, row: Array, block: Array, tiles: Pallas) -> tuple[Array, Array]:
    """The range of streamed blocks of keys that a held block of queries sees. Its first query sees furthest back."""
    start = block * tiles.held
    return _divide(first_key_ref[row, start], tiles.streamed), _divide(start + tiles.held, tiles.streamed)


def _forward(
    q_ref: Any, k_ref: Any, v_ref: Any, first_key_ref: Any, out_ref: Any, lse_ref: Any, *, tiles: Pallas, scale: float
) -> None:
    block, head, row = (pl.program_id(axis) for axis in range(3))
    kv_head, queries = _divide(head, q_ref.shape[2] // k_ref.shape[2]), _span(block * tiles.held, tiles.held)
    q, first_key = _load(q_ref, row, queries, head), first_key_ref[row, queries]

    def add_keys(step: Array, running: Running) -> Running:
        keys = _span(step * tiles.streamed, tiles.streamed)
        k, v = _load(k_ref, row, keys, kv_head), _load(v_ref, row, keys, kv_head)
        visible = (keys[None, :] >= first_key[:, None]) & (keys[None, :] <= queries[:, None])
        scores = einsum("qd,kd->qk", q, k) * scale
        return running.add(scores, visible, lambda weights: einsum("qk,kd->qd", weights.astype(v.dtype), v))

    empty = Running.start(queries.shape, _lanes(v_ref).size, None)
    running = lax.fori_loop(*_key_steps(first_key_ref, row, block, tiles), add_keys, empty)
    _store(out_ref, row, queries, head, running.result())
    lse_ref[row, queries, head] = running.lse()


def _query_gradient(*refs: Any, tiles: Pallas, scale: float) -> None:
    q_ref, k_ref, v_ref, first_key_ref, lse_ref, grad_out_ref, along_out_ref, grad_q_ref = refs
    block, head, row = (pl.program_id(axis) for axis in range(3))
    kv_head, queries = _divide(head, q_ref.shape[2] // k_ref.shape[2]), _span(block * tiles.held, tiles.held)
    q, grad_out = _load(q_ref, row, queries, head), _load(grad_out_ref, row, queries, head)
    first_key = first_key_ref[row, queries]
    lse, along_out = lse_ref[row, queries, head], along_out_ref[row, queries, head]

    def add_keys(step: Array, grad_q: Array) -> Array:
        keys = _span(step * tiles.streamed, tiles.streamed)
        k, v = _load(k_ref, row, keys, kv_head), _load(v_ref, row, keys, kv_head)
        visible = (keys[None, :] >= first_key[:, None]) & (keys[None, :] <= queries[:, None])
        weights = jnp.where(visible, jnp.exp(einsum("qd,kd->qk", q, k) * scale - lse[:, None]), 0)
        grad_scores = weights * (einsum("qd,kd->qk", grad_out, v) - along_out[:, None])
        return grad_q + einsum("qk,kd->qd", grad_scores.astype(k.dtype), k)

    grad_q = lax.fori_loop(*_key_steps(first_key_ref, row, block, tiles), add_keys, jnp.zeros(q.shape, jnp.float32))
    _store(grad_q_ref, row, queries, head, grad_q * scale)


def _key_gradients(*refs: Any, tiles: Pallas, scale: float) -> None:
    """Its matrices are keys by queries, so that none has to be transposed."""
    q_ref, k_ref, v_ref, first_key_ref, lse_ref, grad_out_ref, along_out_ref, query_ends_ref, *result_refs = refs
    block, kv_head, row = (pl.program_id(axis) for axis in range(3))
    group, keys = q_ref.shape[2] // k_ref.shape[2], _span(block * tiles.held, tiles.held)
    k, v = _load(k_ref, row, keys, kv_head), _load(v_ref, row, keys, kv_head)

    def add_queries(step: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        """A step takes one block of queries, under one of the heads that share these keys."""
        queries = _span(_divide(step, group) * tiles.streamed, tiles.streamed)
        head = kv_head * group + lax.rem(step, jnp.int32(group))
        q, grad_out = _load(q_ref, row, queries, head), _load(grad_out_ref, row, queries, head)
        lse, along_out = lse_ref[row, queries, head], along_out_ref[row, queries, head]
        visible = (keys[:, None] >= first_key_ref[row, queries][None, :]) & (keys[:, None] <= queries[None, :])
        weights = jnp.where(visible, jnp.exp(einsum("kd,qd->kq", k, q) * scale - lse[None, :]), 0)
        grad_scores = weights * (einsum("kd,qd->kq", v, grad_out) - along_out[None, :])
        grad_k, grad_v = grads
        return (
            grad_k + einsum("kq,qd->kd", grad_scores.astype(q.dtype), q),
            grad_v + einsum("kq,qd->kd", weights.astype(q.dtype), grad_out),
        )

    first = block * (tiles.held // tiles.streamed)
    end = _divide(query_ends_ref[row, block] + (tiles.streamed - 1), tiles.streamed)
    zeros = jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32)
    grad_k, grad_v = lax.fori_loop(first * group, end * group, add_queries, zeros)
    grad_k_ref, grad_v_ref = result_refs
    _store(grad_k_ref, row, keys, kv_head, grad_k * scale)
    _store(grad_v_ref, row, keys, kv_head, grad_v)
