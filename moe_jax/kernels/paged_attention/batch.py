"""What paged attention is given: a packed batch of sequences, their cache pages, and the kind of attention."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.dense import einsum

FP8 = jnp.dtype(jnp.float8_e4m3fn)  # Pages are stored in the compute type, or in this.
_LARGEST = 448.0


class Variant(NamedTuple):
    """How one layer's attention differs from another's.

    Attributes:
        scale: Multiplies the scores.
        window: A query sees only this many positions, its own included.
        value_dim: For latent attention, which has no values of its own: they are this many of a key's first lanes.
        top_k: A query sees only this many keys, which an indexer chooses.
        pool: An indexer's key stands for this many tokens, and is seen from the last of them on.
        block: In place of `top_k`: each head of an indexer gives a score to each block of this many keys.
    """

    scale: float
    window: int | None = None
    value_dim: int | None = None
    top_k: int | None = None
    pool: int = 1
    block: int | None = None

    def sees(self, query: Int[Array, "..."], key: Int[Array, "..."]) -> Bool[Array, "..."]:
        return (key <= query) if self.window is None else (key <= query) & (key > query - self.window)

    def selects(self, length: int) -> bool:
        """Whether a sequence of this length has more keys than a query may see."""
        return self.top_k is not None and self.top_k < length // self.pool

    def first_key(self, query: Int[Array, "..."]) -> Int[Array, "..."]:
        return jnp.zeros_like(query) if self.window is None else jnp.maximum(query - (self.window - 1), 0)


class Pages(NamedTuple):
    """What tokens leave for later ones: a row each, whether in a layer's cache or fresh from a batch."""

    keys: Float[Array, "rows kv_heads dim"]
    values: Float[Array, "rows kv_heads dim"] | None = None
    index_keys: Float[Array, "rows 1 index_dim"] | None = None


class Queries(NamedTuple):
    """The new tokens' queries and, in sparse attention, their indexer's."""

    heads: Float[Array, "tokens heads dim"]
    index_heads: Float[Array, "tokens index_heads index_dim"] | None = None
    index_weights: Float[Array, "tokens index_heads"] | None = None
    chosen: Int[Array, "tokens top_k"] | None = None  # The only keys that each sees, once an indexer has chosen them.


class Blend(NamedTuple):
    """Attention to a step's own tokens, and the share of each softmax that belongs to those of earlier steps."""

    values: Float[Array, "tokens heads value_dim"]
    past_share: Float[Array, "tokens heads"]

    def with_past(self, past: Float[Array, "tokens heads value_dim"]) -> Array:
        """Attention to both. Where its share is zero, `past` may hold anything."""
        share = self.past_share[..., None]
        return (jnp.where(share == 0, 0, share * past) + (1 - share) * self.values).astype(self.values.dtype)


def index_scores(queries: Queries, keys: Float[Array, "keys index_dim"]) -> Float[Array, "tokens keys"]:
    """The indexer's measure of how much each key matters to each query."""
    assert queries.index_heads is not None
    assert queries.index_weights is not None
    by_head = jnp.maximum(einsum("qhd,kd->qhk", queries.index_heads, keys), 0)
    return (by_head * queries.index_weights[:, :, None]).sum(1)


def narrow(x: Array, stored: DTypeLike) -> Array:
    """Round to a page's type. FP8 has no infinity, so what is too large is clipped and does not become NaN."""
    return (jnp.clip(x, -_LARGEST, _LARGEST) if stored == FP8 else x).astype(stored)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedBatch:
    """One rank's sequences. Their new tokens are packed end to end, and the padding comes last.

    Position `p` of sequence `s` is cached in row `page_table[s, p // page_size] * page_size + p % page_size`.
    """

    page_table: Int[Array, "sequences pages"]
    query_lens: Int[Array, " sequences"]  # New tokens; 0 for padding.
    kv_lens: Int[Array, " sequences"]  # Cached and new tokens together.
    page_size: int = dataclasses.field(metadata={"static": True})
    decode_only: bool = dataclasses.field(metadata={"static": True})  # Token i belongs to sequence i.

    @property
    def max_length(self) -> int:
        """The most tokens that a sequence can have."""
        return self.page_table.shape[1] * self.page_size


def slice_tokens(batch: PagedBatch, start: int, stop: int) -> PagedBatch:
    """The batch of only a range of the packed tokens, with those before them counted as cached."""
    ends = jnp.cumsum(batch.query_lens)
    kept = jnp.clip(ends, start, stop) - jnp.clip(ends - batch.query_lens, start, stop)
    dropped_after = jnp.clip(ends - stop, 0, batch.query_lens)
    return dataclasses.replace(batch, query_lens=kept, kv_lens=batch.kv_lens - dropped_after, decode_only=False)


def zero_padding(x: Float[Array, "tokens heads dim"], batch: PagedBatch) -> Array:
    return jnp.where((jnp.arange(len(x)) < batch.query_lens.sum())[:, None, None], x, 0)


class QueryBlocks(NamedTuple):
    """Runs of consecutive queries, each within one sequence. Blocks of length 0 come last."""

    sequence: Int[Array, " blocks"]
    first_token: Int[Array, " blocks"]
    first_position: Int[Array, " blocks"]
    length: Int[Array, " blocks"]

    @property
    def end(self) -> Int[Array, " blocks"]:
        """One past the last position that the block can see."""
        return jnp.where(self.length > 0, self.first_position + self.length, 0)


def query_blocks(batch: PagedBatch, tokens: int, size: int) -> QueryBlocks:
    """Cut each sequence's queries into blocks of at most `size`, with room for the worst batch of `tokens`."""
    lens = batch.query_lens
    if batch.decode_only:
        index = jnp.arange(tokens, dtype=jnp.int32)
        return QueryBlocks(index, index, batch.kv_lens - lens, lens)
    index = jnp.arange(min(tokens, (tokens + len(lens) * (size - 1)) // size), dtype=jnp.int32)
    spans = -(-lens // size)
    ends = jnp.cumsum(spans)
    sequence = (ends[:-1] <= index[:, None]).sum(1, dtype=jnp.int32)
    offset = (index - (ends - spans)[sequence]) * size
    return QueryBlocks(
        sequence,
        (jnp.cumsum(lens) - lens)[sequence] + offset,
        (batch.kv_lens - lens)[sequence] + offset,
        jnp.clip(lens[sequence] - offset, 0, size),
    )


def cache_rows(batch: PagedBatch, sequence: Int[Array, "..."], position: Int[Array, "..."]) -> Int[Array, "..."]:
    page = batch.page_table.at[sequence, position // batch.page_size].get(mode="clip")
    return page * batch.page_size + position % batch.page_size


def pooled_rows(batch: PagedBatch, sequence: Int[Array, "..."], number: Int[Array, "..."], pool: int) -> Array:
    """Where a field that has one row for each `pool` tokens keeps a sequence's rows of these numbers."""
    return cache_rows(batch, sequence, number * pool) // pool


def locate_tokens(batch: PagedBatch, tokens: int) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Each packed token's position in its sequence, and its row of the cache. Padding gets 0 and -1."""
    each = query_blocks(batch, tokens, 1)
    position = jnp.where(each.length > 0, each.first_position, 0)
    return position, jnp.where(each.length > 0, cache_rows(batch, each.sequence, position), -1)
