"""Paged attention for Pallas's Triton lowering: one program serves one block of queries under one KV head."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention.batch import PagedBatch, query_blocks
from moe_jax.kernels.paged_attention.softmax import Running

_MIN_SIDE = 16  # Of a matmul in Triton.


class _Blocks(NamedTuple):
    """A program's matrix of queries has `tokens * heads` rows: the heads that share a KV head share its loads."""

    tokens: int
    heads: int
    keys: int


def _blocks(group: int, dtype: jnp.dtype, decode_only: bool) -> _Blocks:
    exact = dtype == jnp.float32  # No tensor cores, so the operands take registers too.
    rows, keys = (16, 16) if exact else (64, 64)
    heads = min(pl.next_power_of_2(group), rows)
    return _Blocks(1, max(heads, _MIN_SIDE), keys) if decode_only else _Blocks(rows // heads, heads, keys)


def attend(
    q: Float[Array, "tokens heads dim"],
    keys: Float[Array, "rows kv_heads dim"],
    values: Float[Array, "rows kv_heads dim"],
    batch: PagedBatch,
    scale: float,
    *,
    interpret: bool,
) -> Float[Array, "tokens heads dim"]:
    kv_heads = keys.shape[1]
    group = q.shape[1] // kv_heads
    blocks = _blocks(group, q.dtype, batch.decode_only)
    work = query_blocks(batch, len(q), blocks.tokens)
    return pl.pallas_call(
        functools.partial(_kernel, blocks=blocks, page_size=batch.page_size, scale=scale),
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(len(work.length), kv_heads, pl.cdiv(group, blocks.heads)),
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="moe_paged_attention",
    )(work, batch.page_table, q, keys, values)


def _kernel(
    work: Any,
    table_ref: Any,
    q_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    out_ref: Any,
    *,
    blocks: _Blocks,
    page_size: int,
    scale: float,
) -> None:
    block, kv_head, head_block = pl.program_id(0), pl.program_id(1), pl.program_id(2)
    group, dim = q_ref.shape[1] // keys_ref.shape[1], q_ref.shape[2]
    count = work.length[block]

    @pl.when(count > 0)
    def _() -> None:
        sequence, first_position = work.sequence[block], work.first_position[block]
        row = jnp.arange(blocks.tokens * blocks.heads, dtype=jnp.int32)
        offset = lax.div(row, jnp.int32(blocks.heads))
        member = head_block * blocks.heads + lax.rem(row, jnp.int32(blocks.heads))
        lane = jnp.arange(max(_MIN_SIDE, pl.next_power_of_2(dim)), dtype=jnp.int32)[None, :]
        place = ((work.first_token[block] + offset)[:, None], (kv_head * group + member)[:, None], lane)
        real = ((offset < count) & (member < group))[:, None] & (lane < dim)
        q = plt.load(q_ref.at[place], mask=real, other=0.0)
        end = first_position + count

        def add_keys(step: Array, running: Running) -> Running:
            position = step * blocks.keys + jnp.arange(blocks.keys, dtype=jnp.int32)
            page = plt.load(
                table_ref.at[sequence, lax.div(position, jnp.int32(page_size))], mask=position < end, other=0
            )
            cached = (page * page_size + lax.rem(position, jnp.int32(page_size)))[:, None]
            written = (position < end)[:, None] & (lane < dim)
            k, v = (plt.load(ref.at[cached, kv_head, lane], mask=written, other=0.0) for ref in (keys_ref, values_ref))
            visible = position[None, :] <= (first_position + offset)[:, None]
            scores = einsum("qd,kd->qk", q, k) * scale
            return running.add(scores, visible, lambda weights: einsum("qk,kd->qd", weights.astype(v.dtype), v))

        steps = lax.div(end + (blocks.keys - 1), jnp.int32(blocks.keys))
        running = lax.fori_loop(0, steps, add_keys, Running.start(row.shape, lane.size))
        plt.store(out_ref.at[place], running.result().astype(out_ref.dtype), mask=real)
