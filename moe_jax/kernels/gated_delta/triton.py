"""The gated delta rule in Triton. The reference explains the arithmetic.

One program keeps a block of one head's memory in registers through all of a sequence's new tokens, so a step reads and
writes each memory once, in place.
"""

import dataclasses
from typing import Self

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels.gated_delta import DeltaInputs, GatedDeltaRule
from moe_jax.kernels.paged_attention.batch import PagedBatch
from moe_jax.kernels.triton_calls import InPlace, Pointer, dot, lanes_of, launch, like, load_rows, store_rows


@dataclasses.dataclass(frozen=True)
class _DeltaPlan:
    """The sizes that the kernel is compiled for."""

    heads: int
    key_dim: int
    value_dim: int
    chunked: bool
    # A program takes chunks of 2**levels tokens, and `width` lanes of values. More would spill from the registers.
    levels: int = 4
    width: int = 32


@dataclasses.dataclass(frozen=True)
class Triton(GatedDeltaRule):
    """The kernel and its one setting.

    Attributes:
        chunks_float32: Float32 has no tensor cores, and its matmuls would spill, so by default it goes token by token.
    """

    backend = "triton"
    chunks_float32: bool = False

    def variants(self) -> list[Self]:
        return [dataclasses.replace(self, chunks_float32=chunks) for chunks in (False, True)]

    def update(self, tokens: DeltaInputs, pool: Array, slots: Array, batch: PagedBatch) -> tuple[Array, Array]:
        (_, heads, key_dim, value_dim), lens = pool.shape, batch.query_lens
        chunked = not batch.decode_only and (tokens.q.dtype != jnp.float32 or self.chunks_float32)
        plan, firsts = (
            _DeltaPlan(heads, key_dim, value_dim, chunked),
            None if batch.decode_only else jnp.cumsum(lens) - lens,
        )
        operands = tuple(tokens), slots, firsts, lens, batch.kv_lens, InPlace(pool), like(tokens.v), plan
        grid = len(lens), heads, triton.cdiv(value_dim, plan.width)
        pool, out = launch(moe_gated_delta, grid, self.target, *operands)
        return out, pool


@triton.jit
def moe_gated_delta(
    tokens: tl.tuple,
    slots: Pointer,
    firsts: Pointer,
    query_lens: Pointer,
    kv_lens: Pointer,
    pool: Pointer,
    out: Pointer,
    plan: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    length = tl.load(query_lens + sequence)
    if length > 0:
        first = (sequence if firsts is None else tl.load(firsts + sequence)).to(tl.int64)
        key_lane, value_lane = lanes_of(plan.key_dim), tl.program_id(2) * plan.width + tl.arange(0, plan.width)
        rows = (tl.load(slots + sequence).to(tl.int64) * plan.heads + head) * plan.key_dim + key_lane
        continues = tl.load(kv_lens + sequence) > length
        memory = load_rows(pool, rows, (key_lane < plan.key_dim) & continues, value_lane, plan.value_dim)
        if plan.chunked and length > 1:
            for start in range(0, length, 2**plan.levels):
                place = start + tl.arange(0, 2**plan.levels)
                own = (first + place) * plan.heads + head
                memory = _add_chunk(memory, tokens, out, own, place < length, key_lane, value_lane, plan)
        else:
            for index in range(length):
                memory = _add_token(
                    memory, tokens, out, (first + index) * plan.heads + head, key_lane, value_lane, plan
                )
        store_rows(pool, rows, key_lane < plan.key_dim, value_lane, plan.value_dim, memory)


@triton.jit
def _add_token(
    memory: tl.tensor,
    tokens: tl.tuple,
    out: Pointer,
    row: tl.tensor,
    key_lane: tl.tensor,
    value_lane: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    queries, keys, values, log_decays, betas = tokens
    in_keys, in_values = key_lane < plan.key_dim, value_lane < plan.value_dim
    q = tl.load(queries + row * plan.key_dim + key_lane, mask=in_keys, other=0).to(tl.float32)[:, None]
    k = tl.load(keys + row * plan.key_dim + key_lane, mask=in_keys, other=0).to(tl.float32)[:, None]
    v = tl.load(values + row * plan.value_dim + value_lane, mask=in_values, other=0).to(tl.float32)
    memory *= tl.exp(tl.load(log_decays + row))
    memory += k * (tl.load(betas + row) * (v - tl.sum(k * memory, 0)))[None, :]
    tl.store(out + row * plan.value_dim + value_lane, tl.sum(q * memory, 0).to(out.dtype.element_ty), mask=in_values)
    return memory


@triton.jit
def _add_chunk(
    memory: tl.tensor,
    tokens: tl.tuple,
    out: Pointer,
    rows: tl.tensor,
    real: tl.tensor,
    key_lane: tl.tensor,
    value_lane: tl.tensor,
    plan: tl.constexpr,
) -> tl.tensor:
    queries, keys, values, log_decays, betas = tokens
    q, k = load_rows(queries, rows, real, key_lane, plan.key_dim), load_rows(keys, rows, real, key_lane, plan.key_dim)
    v = load_rows(values, rows, real, value_lane, plan.value_dim)
    log_decay, beta = tl.load(log_decays + rows, mask=real, other=0), tl.load(betas + rows, mask=real, other=0)

    place = tl.arange(0, 2**plan.levels)
    later, earlier = place[:, None], place[None, :]
    steps = tl.where(later > earlier, log_decay[:, None], 0.0)
    decay = tl.where(later >= earlier, tl.exp(tl.cumsum(steps, 0)), 0.0)
    below = tl.where(later > earlier, beta[:, None] * dot(k, tl.trans(k)) * decay, 0.0)
    precision: tl.constexpr = "ieee" if q.dtype == tl.float32 else "tf32"
    inverse = (later == earlier).to(tl.float32) - tl.where((later ^ earlier) == 1, below, 0.0)
    for level in tl.static_range(1, tl.constexpr(plan.levels)):
        corners = tl.where((later ^ earlier) >> level == 1, below, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=precision), inverse, input_precision=precision)

    decay_in, rounded = tl.exp(tl.cumsum(log_decay, 0))[:, None], memory.to(q.dtype)
    errors = v.to(tl.float32) - decay_in * dot(k, rounded)
    added = dot((inverse * beta[None, :]).to(q.dtype), errors.to(q.dtype))
    results = dot((dot(q, tl.trans(k)) * decay).to(q.dtype), added.to(q.dtype), decay_in * dot(q, rounded))
    store_rows(out, rows, real, value_lane, plan.value_dim, results)
    left = (added * tl.exp(tl.sum(steps, 0))[:, None]).to(q.dtype)
    return dot(tl.trans(k), left, memory * tl.exp(tl.sum(log_decay)))
