"""Where a packed batch's earlier tokens are: in whole sequences, or in the cache of an engine step.

A mixer is written once for both contexts. Their methods are for one rank's tokens.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from moe_jax.kernels import paged_attention
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.cache_write import Heads, finish, write_cache
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.flash_attention import attend_masked, flash_attention, visible_keys
from moe_jax.kernels.paged_attention import Pages, Queries, Variant, index_scores
from moe_jax.kernels.paged_attention.batch import PagedBatch, locate_tokens, query_blocks
from moe_jax.kernels.pairing import take
from moe_jax.models.mixers.state import State
from moe_jax.moe.runtime import Runtime

_SCORED_AT_ONCE = 128  # Queries.

# Each sequence's last few values. That of the token at position `p` is in place `p % size`.
type Ring = Float[Array, "slots heads size lanes"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """One layer's router jitter and attention dropout. Seeds are per token, so no layout changes the noise."""

    jitter_seeds: UInt32[Array, " tokens"]
    dropout_seeds: UInt32[Array, " tokens"]
    jitter: float = dataclasses.field(metadata={"static": True})
    dropout: float = dataclasses.field(metadata={"static": True})

    def jittered(self, x: Float[Array, "tokens hidden"]) -> Array:
        """`x` with multiplicative jitter. As in transformers, the experts get the same input as the router."""

        def factors(seed: Array) -> Array:
            return jax.random.uniform(jax.random.key(seed), x.shape[1:], jnp.float32, 1 - self.jitter, 1 + self.jitter)

        return (x * jax.vmap(factors)(self.jitter_seeds)).astype(x.dtype) if self.jitter else x

    def for_heads(self, share: Array) -> "Noise":
        """The noise for one rank's `share` of the heads, so that tensor-parallel ranks drop different weights."""
        return dataclasses.replace(self, dropout_seeds=self.dropout_seeds + share.astype(jnp.uint32))


class Row(NamedTuple):
    """One row of a batch that has no cache. Its segments may interleave, and padding may lie inside them."""

    segments: Int[Array, " length"]
    real: Bool[Array, " length"]
    offsets: Int[Array, " length"]

    def sees(self, window: int | None, query: Int[Array, ""], chosen: Array | None = None) -> Bool[Array, "... length"]:
        """The mask of the tokens that one query sees. If each KV head has its own `chosen`, each has its own mask."""
        visible = visible_keys(self.segments, self.real, window, query)
        if chosen is None:
            return visible
        is_chosen = jnp.vectorize(lambda own: _among(self.offsets, own), signature="(k)->(n)")(chosen)
        # Padding sees itself, so that no softmax is over nothing.
        return (visible & (is_chosen | ~self.real))[..., None, :]

    def pool_ends(self, pool: int) -> Int[Array, " pools"]:
        """The last token of each whole pool of a segment's consecutive tokens, then -1s."""
        is_last = self.real & ((self.offsets + 1) % pool == 0)
        return jnp.nonzero(is_last, size=max(1, len(is_last) // pool), fill_value=-1)[0]

    def sees_pools(self, pool: int, query: Int[Array, ""], chosen: Array | None = None) -> Bool[Array, " pools"]:
        """Which of `pool_ends` one query sees. `chosen` has the numbers of some pools in its own segment."""
        ends = self.pool_ends(pool)
        visible = (ends >= 0) & visible_keys(self.segments, self.real, None, query)[ends]
        return visible if chosen is None else visible & _among(self.offsets[ends] // pool, chosen)


def _among(numbers: Int[Array, " n"], chosen: Int[Array, " k"]) -> Bool[Array, " n"]:
    """The numbers must be below `n`, or else not be chosen."""
    flags = jnp.zeros(len(numbers), bool).at[chosen].set(True, mode="drop", wrap_negative_indices=False)
    return take(flags, numbers, False)


class Sequences(NamedTuple):
    """The context with no cache: equally long sequences, end to end. Its attention is differentiable."""

    positions: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]
    segments: Int[Array, "batch length"]  # A token sees only its own segment.
    chosen: Int[Array, "tokens ... top_k"] | None = None  # The `offsets` of the keys that an indexer chose.
    noise: Noise | None = None
    token_ids: Int[Array, " tokens"] | None = None  # Only if a block reads them.

    @property
    def max_length(self) -> int:
        return self.segments.shape[1]

    @property
    def order(self) -> Int[Array, " tokens"]:
        """The tokens, sorted in each row so that each segment is one run, and the padding is last."""
        in_rows = jnp.lexsort((self.segments, ~self.by_sequence(self.real)))
        return (in_rows + self.max_length * jnp.arange(len(in_rows))[:, None]).ravel()

    @property
    def offsets(self) -> Int[Array, " tokens"]:
        """How many tokens of its own sequence come before each."""
        order, place = self.order, jnp.arange(len(self.real))
        segments, real = self.segments.ravel()[order], self.real[order]
        starts = (place % self.max_length == 0) | (segments != jnp.roll(segments, 1)) | ~real
        return (place - lax.cummax(jnp.where(starts, place, 0)))[jnp.argsort(order)]

    @property
    def rows_of_batch(self) -> Row:
        return Row(self.segments, *self.by_sequence((self.real, self.offsets)))

    def by_sequence(self, arrays: PyTree) -> PyTree:
        """From `[tokens, ...]` to `[batch, length, ...]`."""
        return jax.tree.map(lambda x: x.reshape(len(self.segments), -1, *x.shape[1:]), arrays)

    def pool_ends(self, pool: int) -> Int[Array, " pools"]:
        """The tokens that finish a pool of their sequence's consecutive tokens, and -1s."""
        ends = jax.vmap(lambda row: row.pool_ends(pool))(self.rows_of_batch)
        return jnp.where(ends >= 0, ends + self.max_length * jnp.arange(len(ends))[:, None], -1).ravel()

    def look_back(self, x: Array, ring: Ring | None, tokens: Int[Array, "..."], lags: Any) -> Array:
        """`x` at `lags` places before `tokens` in their own sequences, with zeros before the start, and for -1.

        Unless a call reads each place at most once, a GPU adds up its gradient in no fixed order.
        """
        order = self.order
        earlier = take(order, take(jnp.argsort(order), tokens) - lags)
        return take(x, jnp.where(lags <= take(self.offsets, tokens, -1), earlier, -1))

    def remember[T](self, x: Array, ring: Ring | None, after: T) -> tuple[T, Ring | None]:
        return after, None

    def finish(self, projections: list[Heads], positions: Array, rows: Array | None, kernels: Kernels) -> list[Array]:
        """The heads, normed and rotated."""
        return [finish(heads, positions) for heads in projections]

    def attend(self, variant: Variant, kernels: Kernels, queries: Queries, new: Pages, sinks: Array | None) -> Array:
        if new.values is None:
            new = new._replace(values=new.keys[..., : variant.value_dim])
        if (self.noise and self.noise.dropout) or queries.chosen is not None:  # No flash kernel has either.
            return self.attend_where(lambda row, *query: row.sees(variant.window, *query), variant, queries, new, sinks)
        q, new, real = self.by_sequence((queries.heads, new, self.real))
        assert new.values is not None
        operands = q, new.keys, new.values, self.segments, real, sinks
        out = flash_attention(*operands, scale=variant.scale, window=variant.window, kernels=kernels)
        return out.reshape(-1, *out.shape[2:])

    def attend_where(
        self, sees: Callable[..., Array], variant: Variant, queries: Queries, seen: Pages, sinks: Array | None
    ) -> Array:
        """Attention under any mask: `sees(row, query, chosen)` has a flag for each of that row's part of `seen`."""
        rate = self.noise.dropout if self.noise else 0

        def of_row(row: Row, queries: Queries, seen: Any, seeds: Array) -> Array:
            about = jnp.arange(len(row.real)), queries.chosen

            def mask(about: tuple) -> Array:
                return sees(row, *about)

            if rate:
                return _attend_with_dropout(seen, sinks, variant.scale, rate, mask, (queries.heads, seeds, about))
            return attend_masked(queries.heads, seen.keys, seen.values, sinks, variant.scale, mask, about).out

        seeds = self.noise and self.noise.dropout_seeds
        out = jax.vmap(of_row)(self.rows_of_batch, *self.by_sequence((queries, seen, seeds)))
        return out.reshape(-1, *out.shape[2:])

    def choose_keys(
        self, variant: Variant, kernels: Kernels, queries: Queries, new: Pages
    ) -> Int[Array, "tokens top_k"]:
        """The numbers of the keys that the indexer scores highest, then -1s. There is a key for each of `pool_ends`."""

        def of_query(row: Row, keys: Array, query: Queries, place: Array) -> Array:
            assert variant.top_k is not None
            worth = index_scores(jax.tree.map(lambda x: x[None], query), keys[:, 0])[0]
            if variant.pool == 1:
                numbers, visible = row.offsets, row.sees(variant.window, place)
            else:
                numbers = row.offsets[row.pool_ends(variant.pool)] // variant.pool
                visible = row.sees_pools(variant.pool, place)
            best = lax.top_k(jnp.where(visible, worth, -jnp.inf), variant.top_k)[1]
            return jnp.where(visible[best], numbers[best], -1)

        return self._for_each_query(of_query, queries, new.index_keys)

    def score_blocks(self, q: Array, index_keys: Array, block: int, kernels: Kernels) -> Array:
        """As `PagedAttention.score_blocks`."""

        def of_query(row: Row, keys: Array, heads: Array, place: Array) -> Array:
            scores = jnp.where(row.sees(None, place)[:, None], einsum("kd,hd->kh", keys[:, 0], heads), -jnp.inf)
            return jax.ops.segment_max(scores, row.offsets // block, -(-len(keys) // block)).T

        return self._for_each_query(of_query, q, index_keys)

    def _for_each_query(self, fn: Callable[..., Array], queries: Any, keys: Any) -> Array:
        """`fn(row, its keys, one of its queries, that one's place)`, a few queries at a time, with no gradient."""
        at_once, places = min(_SCORED_AT_ONCE, self.max_length), jnp.arange(self.max_length)

        def of_row(row: Row, queries: Any, keys: Array) -> Array:
            return lax.map(lambda query: fn(row, keys, *query), (queries, places), batch_size=at_once)

        out = jax.vmap(of_row)(self.rows_of_batch, *lax.stop_gradient(self.by_sequence((queries, keys))))
        return out.reshape(-1, *out.shape[2:])


def _attend_with_dropout(
    past: Pages, sinks: Array | None, scale: float, rate: float, sees: Callable[..., Array], by_query: tuple
) -> Array:
    """Attention with dropout on one sequence. `by_query` has each query's heads, its seed, and what `sees` takes."""
    keys, values = past.keys, past.values
    assert values is not None
    length, kv_heads, dim = keys.shape

    @jax.checkpoint
    def of_one(args: tuple[Array, Array, Any]) -> Array:
        heads, seed, about = args
        scores = einsum("hgd,khd->hgk", heads.reshape(kv_heads, -1, dim), keys) * scale
        scores = jnp.where(sees(about), scores, -jnp.inf)
        total = jax.nn.logsumexp(scores, -1, keepdims=True)
        total = total if sinks is None else jnp.logaddexp(total, sinks.reshape(total.shape))
        kept = jax.random.bernoulli(jax.random.key(seed), 1 - rate, scores.shape)
        weights = (jnp.exp(scores - total) * kept / (1 - rate)).astype(values.dtype)
        return einsum("hgk,khd->hgd", weights, values).astype(values.dtype).reshape(len(heads), -1)

    return lax.map(of_one, by_query, batch_size=min(_SCORED_AT_ONCE, length))


class Paged(NamedTuple):
    """The context of an engine step: each rank's new tokens, and the cache of their sequences.

    Its methods mean what those of `Sequences` do.
    """

    positions: Int[Array, " tokens"]
    rows: Int[Array, " tokens"]  # Where each token is cached on its rank; -1 for padding.
    batch: PagedBatch
    slots: Int[Array, " sequences"] | None = None  # Each sequence's row of a `SequenceState`; -1 for padding.
    chosen: Int[Array, "tokens ... top_k"] | None = None
    token_ids: Int[Array, " tokens"] | None = None

    @classmethod
    def locate(cls, batch: PagedBatch, tokens: int, runtime: Runtime) -> "Paged":
        partition = runtime.partition
        local = functools.partial(locate_tokens, tokens=tokens // partition.size("tokens"))
        positions, rows = partition.per_rank(local, (partition.spec("tokens"),), partition.spec("tokens"))(batch)
        return cls(positions, rows, batch)

    @property
    def real(self) -> Bool[Array, " tokens"]:
        return self.rows >= 0

    @property
    def max_length(self) -> int:
        return self.batch.max_length

    @property
    def offsets(self) -> Int[Array, " tokens"]:
        return self.positions

    @property
    def owners(self) -> Int[Array, " tokens"]:
        """Each token's sequence."""
        return query_blocks(self.batch, len(self.rows), 1).sequence

    @property
    def new_before(self) -> Int[Array, " tokens"]:
        """How many of the step's tokens come before each in its sequence."""
        if self.batch.decode_only:
            return jnp.zeros_like(self.positions)
        return self.positions - (self.batch.kv_lens - self.batch.query_lens)[self.owners]

    def pool_ends(self, pool: int) -> Int[Array, " pools"]:
        tokens, is_last = len(self.rows), self.real & ((self.positions + 1) % pool == 0)
        if (most := tokens // pool + len(self.batch.query_lens)) >= tokens:
            return jnp.where(is_last, jnp.arange(tokens), -1)
        return jnp.nonzero(is_last, size=most, fill_value=-1)[0]

    def look_back(self, x: Array, ring: Ring | None, tokens: Int[Array, "..."], lags: Any) -> Array:
        """`ring` has the values of earlier steps, as far back as any lag reaches."""
        assert ring is not None
        assert self.slots is not None
        position = take(jnp.where(self.real, self.positions, -1), tokens, -1) - lags
        is_new = lags <= take(self.new_before, tokens)
        slot = jnp.where((position >= 0) & ~is_new, take(self.slots[self.owners], tokens), -1)
        place = ring.at[slot, :, position % ring.shape[2]]
        earlier = place.get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(x.dtype)
        return jnp.where(((position >= 0) & is_new)[..., None, None], take(x, tokens - lags), earlier)

    def remember[T](self, x: Array, ring: Ring | None, after: T) -> tuple[T, Ring | None]:
        """`after`, and the ring with the step's last values of `x`.

        `after` must be made of all that was read from the ring. Without that order, XLA would copy the whole of it.
        """
        assert self.slots is not None
        after, ring = lax.optimization_barrier((after, ring))
        assert ring is not None
        size, owners = ring.shape[2], self.owners
        slot = jnp.where(self.real & (self.positions >= self.batch.kv_lens[owners] - size), self.slots[owners], -1)
        place = ring.at[slot, :, self.positions % size]
        written = place.set(x.astype(ring.dtype), mode="drop", wrap_negative_indices=False)
        return lax.optimization_barrier((after, written))  # Or XLA writes last, and holds every layer's `x` till then.

    def finish(self, projections: list[Heads], positions: Array, rows: Array | None, kernels: Kernels) -> list[Array]:
        """In place of heads that have a cache, that cache with them in their `rows`."""
        return write_cache(projections, positions, self.rows if rows is None else rows, kernels)

    def attend(self, variant: Variant, kernels: Kernels, queries: Queries, pages: Pages, sinks: Array | None) -> Array:
        if queries.chosen is None or queries.chosen.ndim == 2:
            return paged_attention.paged_attention(queries, pages, self.batch, sinks, variant=variant, kernels=kernels)
        # Each KV head has keys of its own. So each is made a token of its own, in a cache with as many times the rows.
        (tokens, heads, dim), count, batch = queries.heads.shape, queries.chosen.shape[1], self.batch
        chosen = jnp.where(queries.chosen >= 0, queries.chosen * count + jnp.arange(count)[:, None], -1)
        apart = Queries(queries.heads.reshape(tokens * count, -1, dim), chosen=chosen.reshape(tokens * count, -1))
        lens, decode_only = (batch.query_lens * count, batch.kv_lens * count), batch.decode_only and count == 1
        batch = PagedBatch(batch.page_table, *lens, batch.page_size * count, decode_only)
        pages = jax.tree.map(lambda field: field.reshape(-1, 1, dim), Pages(pages.keys, pages.values))
        out = paged_attention.paged_attention(apart, pages, batch, None, variant=variant, kernels=kernels)
        return out.reshape(tokens, heads, -1)

    def choose_keys(self, variant: Variant, kernels: Kernels, queries: Queries, pages: Pages) -> Array:
        return paged_attention.choose_keys(queries, pages, self.batch, variant=variant, kernels=kernels)

    def score_blocks(self, q: Array, index_keys: Array, block: int, kernels: Kernels) -> Array:
        return paged_attention.score_blocks(q, index_keys, self.batch, block, kernels)


type Context = Sequences | Paged


class Mixed(NamedTuple):
    """What a layer's attention (its mixer) returns.

    Attributes:
        state: The layer's part of the cache, updated with these tokens.
        chosen: The positions that an indexer let each token see, if later layers are to see the same.
    """

    values: Array
    state: State
    chosen: Int[Array, "tokens top_k"] | None = None
