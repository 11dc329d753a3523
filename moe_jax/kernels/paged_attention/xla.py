"""The reference paged attention: loops over blocks of queries and of keys."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention.batch import PagedBatch, QueryBlocks, cache_rows, query_blocks
from moe_jax.kernels.paged_attention.softmax import Running
from moe_jax.kernels.pairing import take

_QUERY_BLOCK, _KEY_BLOCK = 64, 128


def attend(
    q: Float[Array, "tokens heads dim"],
    keys: Float[Array, "rows kv_heads dim"],
    values: Float[Array, "rows kv_heads dim"],
    batch: PagedBatch,
    scale: float,
) -> Float[Array, "tokens heads dim"]:
    size = 1 if batch.decode_only else min(_QUERY_BLOCK, len(q))
    blocks = query_blocks(batch, len(q), size)
    if batch.decode_only:
        return _attend_blocks(q[:, None], keys, values, batch, blocks, scale)[:, 0]

    # A block's unused rows spill over the next block's, which is written after it.
    padded = jnp.pad(q, [(0, size), (0, 0), (0, 0)])

    def one_block(i: Array, out: Array) -> Array:
        block = jax.tree.map(lambda field: field[i][None], blocks)
        queries = lax.dynamic_slice_in_dim(padded, block.first_token[0], size)
        rows = _attend_blocks(queries[None], keys, values, batch, block, scale)[0]
        return lax.dynamic_update_slice_in_dim(out, rows, block.first_token[0], 0)

    return lax.fori_loop(0, (blocks.length > 0).sum(), one_block, jnp.zeros_like(padded))[: len(q)]


def _attend_blocks(
    q: Float[Array, "blocks size heads dim"],
    keys: Array,
    values: Array,
    batch: PagedBatch,
    blocks: QueryBlocks,
    scale: float,
) -> Float[Array, "blocks size heads dim"]:
    count, size, heads, dim = q.shape
    kv_heads = keys.shape[1]
    grouped = q.reshape(count, size, kv_heads, heads // kv_heads, dim)
    position = blocks.first_position[:, None] + jnp.arange(size)
    end = jnp.where(blocks.length > 0, blocks.first_position + blocks.length, 0)

    def add_keys(step: Array, running: Running) -> Running:
        key_position = step * _KEY_BLOCK + jnp.arange(_KEY_BLOCK)
        written = key_position < end[:, None]
        # Unwritten rows may hold NaN, which a weight of zero would not hide.
        rows = jnp.where(written, cache_rows(batch, blocks.sequence[:, None], key_position), -1)
        visible = written[:, None] & (key_position <= position[:, :, None])
        scores = einsum("bqhgd,bkhd->bhqgk", grouped, take(keys, rows)) * scale
        return running.add(
            scores,
            visible[:, None, :, None],
            lambda weights: einsum("bhqgk,bkhd->bhqgd", weights.astype(q.dtype), take(values, rows)),
        )

    start = Running.start((count, kv_heads, size, heads // kv_heads), dim)
    running = lax.fori_loop(0, -(-end.max() // _KEY_BLOCK), add_keys, start)
    return running.result().swapaxes(1, 2).reshape(q.shape).astype(q.dtype)
