"""The gated delta rule in Triton. The reference explains the arithmetic.

One program keeps a block of one head's memory in registers through all of a sequence's new tokens, so a step reads and
writes each memory once, in place.
"""

import dataclasses
from typing import Any, Self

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
    decays_rows: bool
    corrects: bool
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

    def update(
        self, tokens: DeltaInputs, pool: Array, slots: Array, batch: PagedBatch, stores: Array | None = None
    ) -> tuple[Array, Array]:
        (_, heads, key_dim, value_dim), lens = pool.shape, batch.query_lens
        chunked = not batch.decode_only and (tokens.q.dtype != jnp.float32 or self.chunks_float32)
        plan = _DeltaPlan(heads, key_dim, value_dim, tokens.log_decay.shape[2] > 1, tokens.beta is not None, chunked)
        firsts = None if batch.decode_only else jnp.cumsum(lens) - lens
        given = tokens if plan.corrects else tokens._replace(beta=tokens.log_decay)  # It is then never read.
        flags = None if stores is None else stores.astype(jnp.int32)
        operands = tuple(given), slots, flags, firsts, lens, batch.kv_lens, InPlace(pool), like(tokens.v), plan
        grid = len(lens), heads, triton.cdiv(value_dim, plan.width)
        wide: dict[str, Any] = {"warps": 8, "registers": 255} if chunked and plan.decays_rows else {}  # Or it spills.
        pool, out = launch(moe_gated_delta, grid, self.target, *operands, **wide)
        return out, pool


@triton.jit
def moe_gated_delta(
    tokens: tl.tuple,
    slots: Pointer,
    stores: Pointer,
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
            for start in tl.range(0, length, 2**plan.levels, disable_licm=plan.decays_rows):
                place = start + tl.arange(0, 2**plan.levels)
                own = (first + place) * plan.heads + head
                memory = _add_chunk(memory, tokens, out, own, place < length, key_lane, value_lane, plan)
        else:
            for index in range(length):
                memory = _add_token(
                    memory, tokens, out, (first + index) * plan.heads + head, key_lane, value_lane, plan
                )
        stored = key_lane < plan.key_dim
        if stores is not None:
            stored &= tl.load(stores + sequence) != 0
        store_rows(pool, rows, stored, value_lane, plan.value_dim, memory)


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
    if plan.decays_rows:
        memory *= tl.exp(tl.load(log_decays + row * plan.key_dim + key_lane, mask=in_keys, other=0))[:, None]
    else:
        memory *= tl.exp(tl.load(log_decays + row))
    if plan.corrects:
        v = tl.load(betas + row) * (v - tl.sum(k * memory, 0))
    memory += k * v[None, :]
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
    added = load_rows(values, rows, real, value_lane, plan.value_dim)
    precision: tl.constexpr = "ieee" if q.dtype == tl.float32 else "tf32"
    if plan.decays_rows:
        log_decay = load_rows(log_decays, rows, real, key_lane, plan.key_dim)
        overlaps, scores, decay_in, decay_out = _terms_by_row(q, k, log_decay, plan.levels, precision)
        memory_left = tl.exp(tl.sum(log_decay, 0))[:, None]
    else:
        log_decay = tl.load(log_decays + rows, mask=real, other=0)
        overlaps, scores, decay_in, decay_out = _terms(q, k, log_decay, plan.levels)
        memory_left = tl.exp(tl.sum(log_decay))

    rounded = memory.to(q.dtype)
    if plan.corrects:
        beta = tl.load(betas + rows, mask=real, other=0)
        inverse = _unit_lower_inverse(beta[:, None] * overlaps, plan.levels, precision)
        errors = added.to(tl.float32) - dot((k * decay_in).to(q.dtype), rounded)
        added = dot((inverse * beta[None, :]).to(q.dtype), errors.to(q.dtype)).to(q.dtype)
    results = dot(scores.to(q.dtype), added, dot((q * decay_in).to(q.dtype), rounded))
    store_rows(out, rows, real, value_lane, plan.value_dim, results)
    return dot(tl.trans((k * decay_out).to(q.dtype)), added, memory * memory_left)


@triton.jit
def _terms(q: tl.tensor, k: tl.tensor, log_decay: tl.tensor, levels: tl.constexpr) -> tuple:
    """The decayed products of the keys and of the queries with the keys, and `ChunkTerms`' two decays."""
    later, earlier = tl.arange(0, 2**levels)[:, None], tl.arange(0, 2**levels)[None, :]
    steps = tl.where(later > earlier, log_decay[:, None], 0.0)
    decay = tl.where(later >= earlier, tl.exp(tl.cumsum(steps, 0)), 0.0)
    decay_in, decay_out = tl.exp(tl.cumsum(log_decay, 0))[:, None], tl.exp(tl.sum(steps, 0))[:, None]
    return dot(k, tl.trans(k)) * decay, dot(q, tl.trans(k)) * decay, decay_in, decay_out


@triton.jit
def _terms_by_row(
    q: tl.tensor, k: tl.tensor, log_decay: tl.tensor, levels: tl.constexpr, precision: tl.constexpr
) -> tuple:
    """`_terms` with a decay for each lane. A matmul by a mask sums the stretches of logs."""
    later, earlier = tl.arange(0, 2**levels)[:, None], tl.arange(0, 2**levels)[None, :]
    scores = tl.where(later == earlier, dot(q, tl.trans(k)), 0.0)
    overlaps = tl.zeros_like(scores)
    for level in tl.range(levels, disable_licm=True):
        # A token of a pair's second block is decayed from the border through itself, and one of its first up to there.
        in_stretch = tl.where((later >> level) & 1 == 1, earlier <= later, earlier > later)
        in_stretch &= (later ^ earlier) >> level == 0
        decay = tl.exp(tl.dot(in_stretch.to(tl.float32), log_decay, input_precision=precision))
        keys, across = (k * decay).to(k.dtype), (later > earlier) & ((later ^ earlier) >> level == 1)
        overlaps = tl.where(across, dot(keys, tl.trans(keys)), overlaps)
        scores = tl.where(across, dot((q * decay).to(q.dtype), tl.trans(keys)), scores)
    decay_out = tl.exp(tl.dot((earlier > later).to(tl.float32), log_decay, input_precision=precision))
    return overlaps, scores, tl.exp(tl.cumsum(log_decay, 0)), decay_out


@triton.jit
def _unit_lower_inverse(matrix: tl.tensor, levels: tl.constexpr, precision: tl.constexpr) -> tl.tensor:
    later, earlier = tl.arange(0, 2**levels)[:, None], tl.arange(0, 2**levels)[None, :]
    below = tl.where(later > earlier, matrix, 0.0)
    inverse = (later == earlier).to(tl.float32) - tl.where((later ^ earlier) == 1, below, 0.0)
    for level in tl.static_range(1, levels):
        corners = tl.where((later ^ earlier) >> level == 1, below, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=precision), inverse, input_precision=precision)
    return inverse
