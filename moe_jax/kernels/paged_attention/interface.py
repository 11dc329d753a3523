"""What a backend implements to attend over pages, and the reference: loops over blocks of queries and of keys."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention.batch import (
    PagedBatch,
    Pages,
    Queries,
    QueryBlocks,
    Variant,
    cache_rows,
    index_scores,
    pooled_rows,
    query_blocks,
    zero_padding,
)
from moe_jax.kernels.pairing import take
from moe_jax.kernels.table import Kernel

NO_PEAK = -1e30  # A finite peak keeps -inf - -inf out of a query that sees no key.
_QUERY_BLOCK, _KEY_BLOCK = 64, 128


class IndexerSizes(NamedTuple):
    """An indexer's query heads, their width, the type of its cached keys, and `Variant`'s `pool` and `block`."""

    heads: int
    dim: int
    stored: str
    pool: int = 1
    block: int | None = None


class PagedProblem(NamedTuple):
    """All that decides which code runs, and with what tiles, on one rank.

    Attributes:
        value_dim: As `Variant`'s: None unless the attention is latent.
        stored: The pages' type.
        indexer: None unless keys are chosen. A layer that is given another's choice has the smallest.
        lse: Whether it is `attend_with_lse` that runs.
    """

    heads: int
    kv_heads: int
    dim: int
    value_dim: int | None
    page_size: int
    dtype: str
    stored: str
    windowed: bool = False
    sinks: bool = False
    indexer: IndexerSizes | None = None
    lse: bool = False

    @classmethod
    def of(cls, queries: Queries, pages: Pages, batch: PagedBatch, variant: Variant, sinks: Array | None) -> Self:
        indexer = None
        if variant.selects(batch.max_length) and queries.index_heads is None:
            indexer = IndexerSizes(heads=16, dim=16, stored=pages.keys.dtype.name)
        elif variant.selects(batch.max_length) or variant.block:
            assert queries.index_heads is not None
            assert pages.index_keys is not None
            _, index_heads, index_dim = queries.index_heads.shape
            indexer = IndexerSizes(index_heads, index_dim, pages.index_keys.dtype.name, variant.pool, variant.block)
        _, kv_heads, dim = pages.keys.shape
        return cls(
            heads=queries.heads.shape[1],
            kv_heads=kv_heads,
            dim=dim,
            value_dim=variant.value_dim,
            page_size=batch.page_size,
            dtype=queries.heads.dtype.name,
            stored=pages.keys.dtype.name,
            windowed=variant.window is not None,
            sinks=sinks is not None,
            indexer=indexer,
        )


class PagedAttention(Kernel):
    """The interface of attention over pages, and of the indexer's choice of keys."""

    # Whether flash attention is the faster way among a prompt's own tokens, leaving this kernel only `attend_to_past`.
    flash_prompts: ClassVar[bool] = False

    def attend(
        self,
        q: Float[Array, "tokens heads dim"],
        pages: Pages,
        batch: PagedBatch,
        variant: Variant,
        sinks: Float[Array, " heads"] | None,
        chosen: Int[Array, "tokens top_k"] | None,
    ) -> Float[Array, "tokens heads value_dim"]:
        """Padding tokens get zeros.

        `chosen` has the only positions that each token sees, and -1 in its other places. A token at position `p` has
        them all in its first `p + 1` places.
        """
        raise NotImplementedError

    def attend_with_lse(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, chosen: Array | None
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "tokens heads"]]:
        """`attend` with no sinks, in a batch that only decodes, and its scores' log-sum-exp, but for padding."""
        raise NotImplementedError

    def attend_to_past(
        self, q: Float[Array, "tokens heads dim"], pages: Pages, batch: PagedBatch, variant: Variant
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "tokens heads"]]:
        """Attention to the tokens of earlier steps alone, and its scores' log-sum-exp.

        Padding, and tokens that see none of those, may get anything.
        """
        raise NotImplementedError

    def choose_keys(
        self, queries: Queries, index_keys: Float[Array, "rows 1 dim"], batch: PagedBatch, top_k: int, pool: int = 1
    ) -> Int[Array, "tokens top_k"]:
        """The numbers of the keys that the indexer scores highest for each token, in any order, then -1s.

        There is a key for each `pool` tokens. Ties go to the earlier key. Padding tokens may get anything.
        """
        raise NotImplementedError

    def score_blocks(
        self, q: Float[Array, "tokens heads dim"], index_keys: Float[Array, "rows 1 dim"], batch: PagedBatch, block: int
    ) -> Float[Array, "tokens heads blocks"]:
        """Each head's largest product with a key that it sees, in each block of keys. Later blocks may get anything."""
        raise NotImplementedError


class Xla(PagedAttention):
    """The reference: an online softmax over blocks of keys."""

    def attend(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, sinks: Array | None, chosen: Array | None
    ) -> Array:
        def attend_blocks(blocks: QueryBlocks, q: Array, chosen: Array | None = None) -> Array:
            running = _softmax(pages, batch, variant, blocks, blocks.end, q, sinks, chosen)
            return _by_head(running.result()).astype(q.dtype)

        if chosen is not None:  # No two queries share their keys, so each is a block.
            return zero_padding(attend_blocks(query_blocks(batch, len(q), 1), q[:, None], chosen)[:, 0], batch)
        return zero_padding(_map_blocks(attend_blocks, batch, q), batch)

    def attend_with_lse(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, chosen: Array | None
    ) -> tuple[Array, Array]:
        blocks = query_blocks(batch, len(q), 1)
        running = _softmax(pages, batch, variant, blocks, blocks.end, q[:, None], None, chosen)
        return _by_head(running.result())[:, 0].astype(q.dtype), running.lse().reshape(q.shape[:2])

    def attend_to_past(self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant) -> tuple[Array, Array]:
        def attend_blocks(blocks: QueryBlocks, q: Array) -> Array:
            end = (batch.kv_lens - batch.query_lens)[blocks.sequence]
            running = _softmax(pages, batch, variant, blocks, end, q, None, None)
            return _by_head(jnp.concatenate([running.result(), running.lse()[..., None]], -1))

        both = _map_blocks(attend_blocks, batch, q)
        return both[..., :-1].astype(q.dtype), both[..., -1]

    def choose_keys(self, queries: Queries, index_keys: Array, batch: PagedBatch, top_k: int, pool: int = 1) -> Array:
        """A running best, into which each stretch of keys is merged."""
        stride = max(top_k, _KEY_BLOCK)

        def choose_blocks(blocks: QueryBlocks, heads: Array, weights: Array) -> Array:
            seen = (blocks.first_position[:, None] + jnp.arange(heads.shape[1]) + 1) // pool

            def merge_keys(step: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
                number = step * stride + jnp.arange(stride, dtype=jnp.int32)
                keys = take(index_keys[:, 0], pooled_rows(batch, blocks.sequence[:, None], number, pool))
                scores = jax.vmap(index_scores)(Queries(heads, heads, weights), keys.astype(heads.dtype))
                visible = number < seen[:, :, None]
                scores, kept = lax.top_k(jnp.concatenate([best[0], jnp.where(visible, scores, -jnp.inf)], -1), top_k)
                numbers = jnp.concatenate([best[1], jnp.where(visible, number, -1)], -1)
                return scores, jnp.take_along_axis(numbers, kept, -1)

            shape = (*seen.shape, top_k)
            none = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
            return lax.fori_loop(0, -(-blocks.end.max() // (stride * pool)), merge_keys, none)[1]

        assert queries.index_heads is not None
        assert queries.index_weights is not None
        return _map_blocks(choose_blocks, batch, queries.index_heads, queries.index_weights)

    def score_blocks(self, q: Array, index_keys: Array, batch: PagedBatch, block: int) -> Array:
        def score_for(blocks: QueryBlocks, q: Array) -> Array:
            position = blocks.first_position[:, None] + jnp.arange(q.shape[1])

            def add_block(number: Array, best: Array) -> Array:
                key_position = number * block + jnp.arange(block)
                keys = take(index_keys[:, 0], cache_rows(batch, blocks.sequence[:, None], key_position))
                scores = einsum("bqhd,bkd->bqhk", q, keys.astype(q.dtype))
                scores = jnp.where(key_position <= position[:, :, None, None], scores, -jnp.inf)
                return best.at[..., number].set(scores.max(-1))

            none = jnp.zeros((*q.shape[:3], -(-batch.max_length // block)), jnp.float32)
            return lax.fori_loop(0, -(-blocks.end.max() // block), add_block, none)

        return _map_blocks(score_for, batch, q)


class OnlineSoftmax(NamedTuple):
    """For each query: its largest score so far, and the sums of weights and of values relative to that."""

    peak: Float[Array, "*queries"]
    total: Float[Array, "*queries"]
    values: Float[Array, "*queries dim"]

    @classmethod
    def start(cls, queries: tuple[int, ...], dim: int, sink: Float[Array, "..."] | None) -> "OnlineSoftmax":
        """A sink is a first key that has no value."""
        zeros = jnp.zeros(queries, jnp.float32)
        values = jnp.zeros((*queries, dim), jnp.float32)
        if sink is not None:
            return cls(zeros + sink.astype(jnp.float32), zeros + 1, values)
        return cls(zeros + NO_PEAK, zeros, values)

    def add(
        self, scores: Float[Array, "*queries keys"], visible: Bool[Array, "..."], mix: Callable[[Array], Array]
    ) -> "OnlineSoftmax":
        """Take in a block of keys. `mix(weights)` is the weighted sum of the block's values."""
        scores = jnp.where(visible, scores, -jnp.inf)
        peak = jnp.maximum(self.peak, scores.max(-1))
        weights, decay = jnp.exp(scores - peak[..., None]), jnp.exp(self.peak - peak)
        values = self.values * decay[..., None] + mix(weights)
        return OnlineSoftmax(peak, self.total * decay + weights.sum(-1), values)

    def lse(self) -> Float[Array, "*queries"]:
        """The scores' log-sum-exp."""
        return self.peak + jnp.log(self.total)

    def result(self) -> Float[Array, "*queries dim"]:
        return self.values / jnp.where(self.total == 0, 1.0, self.total)[..., None]


def _softmax(
    pages: Pages,
    batch: PagedBatch,
    variant: Variant,
    blocks: QueryBlocks,
    end: Int[Array, " blocks"],
    q: Float[Array, "blocks queries heads dim"],
    sinks: Array | None,
    chosen: Array | None,
) -> OnlineSoftmax:
    """Over each block's keys before its `end`. The queries' axes are `[blocks, kv_heads, queries, group]`."""
    count, size, heads, dim = q.shape
    kv_heads = pages.keys.shape[1]
    grouped = q.reshape(count, size, kv_heads, heads // kv_heads, dim)
    position = blocks.first_position[:, None] + jnp.arange(size)
    start = variant.first_key(blocks.first_position)

    def add_keys(step: Array, running: OnlineSoftmax) -> OnlineSoftmax:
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
    running = OnlineSoftmax.start((count, kv_heads, size, heads // kv_heads), variant.value_dim or dim, sink)
    return lax.fori_loop(0, -(-span // _KEY_BLOCK), add_keys, running)


def _by_head(x: Float[Array, "blocks kv_heads queries group dim"]) -> Float[Array, "blocks queries heads dim"]:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1, x.shape[4])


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
