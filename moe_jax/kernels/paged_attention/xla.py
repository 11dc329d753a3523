"""The reference paged attention, and the indexer's choice of keys: loops over blocks of queries and of keys."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention.batch import PagedBatch, QueryBlocks, cache_rows, query_blocks, zero_padding
from moe_jax.kernels.paged_attention.interface import PagedAttention
from moe_jax.kernels.paged_attention.softmax import Running
from moe_jax.kernels.paged_attention.variant import Pages, Queries, Variant, index_scores
from moe_jax.kernels.pairing import take

_QUERY_BLOCK, _KEY_BLOCK = 64, 128


class Xla(PagedAttention):
    backend = "xla"

    def attend(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, sinks: Array | None, chosen: Array | None
    ) -> Array:
        def attend_blocks(blocks: QueryBlocks, q: Array, chosen: Array | None = None) -> Array:
            running = _softmax(pages, batch, variant, blocks, blocks.end, q, sinks, chosen)
            return _by_head(running.result()).astype(q.dtype)

        if chosen is not None:  # No two queries share their keys, so each is a block.
            return zero_padding(attend_blocks(query_blocks(batch, len(q), 1), q[:, None], chosen)[:, 0], batch)
        return zero_padding(_map_blocks(attend_blocks, batch, q), batch)

    def attend_to_past(self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant) -> tuple[Array, Array]:
        def attend_blocks(blocks: QueryBlocks, q: Array) -> Array:
            end = (batch.kv_lens - batch.query_lens)[blocks.sequence]
            running = _softmax(pages, batch, variant, blocks, end, q, None, None)
            return _by_head(jnp.concatenate([running.result(), running.lse()[..., None]], -1))

        both = _map_blocks(attend_blocks, batch, q)
        return both[..., :-1].astype(q.dtype), both[..., -1]

    def choose_keys(self, queries: Queries, index_keys: Array, batch: PagedBatch, top_k: int) -> Array:
        return _choose_keys(queries, index_keys, batch, top_k)


def _softmax(
    pages: Pages,
    batch: PagedBatch,
    variant: Variant,
    blocks: QueryBlocks,
    end: Int[Array, " blocks"],
    q: Float[Array, "blocks queries heads dim"],
    sinks: Array | None,
    chosen: Array | None,
) -> Running:
    """Over each block's keys before its `end`. The queries' axes are `[blocks, kv_heads, queries, group]`."""
    count, size, heads, dim = q.shape
    kv_heads = pages.keys.shape[1]
    grouped = q.reshape(count, size, kv_heads, heads // kv_heads, dim)
    position = blocks.first_position[:, None] + jnp.arange(size)
    start = variant.first_key(blocks.first_position)

    def add_keys(step: Array, running: Running) -> Running:
        key_position = start[:, None] + step * _KEY_BLOCK + jnp.arange(_KEY_BLOCK)
        if chosen is not None:
            key_position = jnp.take_along_axis(chosen, key_position, 1, mode="fill", fill_value=-1)
        written = (key_position >= 0) & (key_position < end[:, None])
        # Unwritten rows may hold NaN, which a weight of zero would not hide.
        rows = jnp.where(written, cache_rows(batch, blocks.sequence[:, None], key_position), -1)
        keys = take(pages.keys, rows).astype(q.dtype)
        values = keys[..., : variant.value_dim] if pages.values is None else take(pages.values, rows)
        visible = written[:, None] & variant.sees(position[:, :, None], key_position[:, None])
        return running.add(
            einsum("bqhgd,bkhd->bhqgk", grouped, keys) * variant.scale,
            visible[:, None, :, None],
            lambda weights: einsum("bhqgk,bkhd->bhqgd", weights.astype(q.dtype), values.astype(q.dtype)),
        )

    span = (end - start).max() if chosen is None else jnp.minimum(end.max(), chosen.shape[1])
    sink = None if sinks is None else sinks.reshape(kv_heads, 1, -1)
    running = Running.start((count, kv_heads, size, heads // kv_heads), variant.value_dim or dim, sink)
    return lax.fori_loop(0, -(-span // _KEY_BLOCK), add_keys, running)


def _by_head(x: Float[Array, "blocks kv_heads queries group dim"]) -> Float[Array, "blocks queries heads dim"]:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1, x.shape[4])


def _choose_keys(queries: Queries, index_keys: Array, batch: PagedBatch, top_k: int) -> Int[Array, "tokens top_k"]:
    """A running best, into which each stretch of keys is merged."""
    stride = max(top_k, _KEY_BLOCK)

    def choose_blocks(blocks: QueryBlocks, heads: Array, weights: Array) -> Array:
        position = blocks.first_position[:, None] + jnp.arange(heads.shape[1])

        def merge_keys(step: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            key_position = step * stride + jnp.arange(stride, dtype=jnp.int32)
            keys = take(index_keys[:, 0], cache_rows(batch, blocks.sequence[:, None], key_position))
            scores = jax.vmap(index_scores)(Queries(heads, heads, weights), keys.astype(heads.dtype))
            visible = key_position <= position[:, :, None]
            scores, kept = lax.top_k(jnp.concatenate([best[0], jnp.where(visible, scores, -jnp.inf)], -1), top_k)
            positions = jnp.concatenate([best[1], jnp.where(visible, key_position, -1)], -1)
            return scores, jnp.take_along_axis(positions, kept, -1)

        shape = (*position.shape, top_k)
        none = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
        return lax.fori_loop(0, -(-blocks.end.max() // stride), merge_keys, none)[1]

    assert queries.index_heads is not None
    assert queries.index_weights is not None
    return _map_blocks(choose_blocks, batch, queries.index_heads, queries.index_weights)


def _map_blocks(fn: Callable[..., Array], batch: PagedBatch, *arrays: Array) -> Array:
    """A row for each token, from `fn(blocks, *arrays)`, whose arrays and result are `[blocks, queries, ...]`."""
    tokens = len(arrays[0])
    size = 1 if batch.decode_only else min(_QUERY_BLOCK, tokens)
    blocks = query_blocks(batch, tokens, size)
    if batch.decode_only:
        return fn(blocks, *(x[:, None] for x in arrays))[:, 0]

    padded = [jnp.pad(x, [(0, size)] + [(0, 0)] * (x.ndim - 1)) for x in arrays]

    def one_block(i: Array) -> Array:
        block = jax.tree.map(lambda field: field[i][None], blocks)
        return fn(block, *(lax.dynamic_slice_in_dim(x, block.first_token[0], size)[None] for x in padded))[0]

    def write_block(i: Array, out: Array) -> Array:
        # A block's unused rows spill over the next block's, which is written after it.
        return lax.dynamic_update_slice_in_dim(out, one_block(i), blocks.first_token[i], 0)

    like = jax.eval_shape(one_block, 0)
    out = jnp.zeros((tokens + size, *like.shape[1:]), like.dtype)
    return lax.fori_loop(0, (blocks.length > 0).sum(), write_block, out)[:tokens]
