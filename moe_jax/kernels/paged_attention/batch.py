"""A packed batch of sequences over cache pages, and its division into blocks of queries."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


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


def locate_tokens(batch: PagedBatch, tokens: int) -> tuple[Int[Array, " tokens"], Int[Array, " tokens"]]:
    """Each packed token's position in its sequence, and its row of the cache. Padding gets 0 and -1."""
    each = query_blocks(batch, tokens, 1)
    position = jnp.where(each.length > 0, each.first_position, 0)
    return position, jnp.where(each.length > 0, cache_rows(batch, each.sequence, position), -1)
