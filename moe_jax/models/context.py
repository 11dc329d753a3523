"""What a packed batch of tokens attends to: whole sequences with no cache, or cached pages."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention import (
    PagedBatch,
    Pages,
    Queries,
    Variant,
    index_scores,
    locate_tokens,
    paged_attention,
)
from moe_jax.moe.runtime import Runtime

_QUERY_BLOCK = 256


class Sequences(NamedTuple):
    """Equally long sequences, end to end. Differentiable."""

    positions: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]
    segments: Int[Array, "batch length"]  # A token sees only its own segment.

    def attend(
        self, variant: Variant, kernels: Kernels, queries: Queries, new: Pages, sinks: Array | None, pages: Any
    ) -> tuple[Array, None]:
        rows = jax.tree.map(lambda x: x.reshape(*self.segments.shape, *x.shape[1:]), (queries, new, self.real))
        out = jax.vmap(functools.partial(_attend_sequence, variant, sinks))(self.segments, *rows)
        return out.reshape(-1, *out.shape[2:]), None


def _attend_sequence(
    variant: Variant, sinks: Array | None, segments: Array, queries: Queries, past: Pages, real: Array
) -> Array:
    """A block of queries at a time, recomputed in the backward pass, so memory is linear in the length."""
    length, kv_heads, dim = past.keys.shape
    values = past.keys[..., : variant.value_dim] if past.values is None else past.values
    index = jnp.arange(length)

    @jax.checkpoint
    def one_query(args: tuple[Queries, Array, Array]) -> Array:
        query, place, segment = args
        # Padding sees itself, so that no softmax is over nothing.
        visible = variant.sees(place, index) & (segments == segment) & real | (index == place)
        if variant.top_k is not None and variant.top_k < length:
            assert past.index_keys is not None
            worth = index_scores(jax.tree.map(lambda x: x[None], query), past.index_keys[:, 0])[0]
            chosen = lax.top_k(lax.stop_gradient(jnp.where(visible, worth, -jnp.inf)), variant.top_k)[1]
            visible &= jnp.zeros(length, bool).at[chosen].set(True)
        scores = einsum("hgd,khd->hgk", query.heads.reshape(kv_heads, -1, dim), past.keys) * variant.scale
        scores = jnp.where(visible, scores, -jnp.inf)
        if sinks is not None:
            scores = jnp.concatenate([scores, sinks.reshape(kv_heads, -1, 1).astype(jnp.float32)], -1)
        weights = jax.nn.softmax(scores)[..., :length].astype(values.dtype)
        return einsum("hgk,khd->hgd", weights, values).reshape(len(query.heads), -1).astype(values.dtype)

    return lax.map(one_query, (queries, index, segments), batch_size=_QUERY_BLOCK)


class Paged(NamedTuple):
    """The engine's batch: each rank's new tokens, over the pages of their sequences."""

    positions: Int[Array, " tokens"]
    rows: Int[Array, " tokens"]  # Where each token is cached on its rank; -1 for padding.
    batch: PagedBatch

    @classmethod
    def locate(cls, batch: PagedBatch, tokens: int, runtime: Runtime) -> "Paged":
        partition = runtime.partition
        local = functools.partial(locate_tokens, tokens=tokens // partition.size("tokens"))
        positions, rows = partition.per_rank(local, (partition.spec("tokens"),), partition.spec("tokens"))(batch)
        return cls(positions, rows, batch)

    @property
    def real(self) -> Bool[Array, " tokens"]:
        return self.rows >= 0

    def attend(
        self, variant: Variant, kernels: Kernels, queries: Queries, new: Pages, sinks: Array | None, pages: Any
    ) -> tuple[Array, Pages]:
        pages = jax.tree.map(
            lambda old, x: old.at[self.rows].set(x, mode="drop", wrap_negative_indices=False), pages, new
        )
        return paged_attention(queries, pages, self.batch, sinks, variant=variant, kernels=kernels), pages


type Context = Sequences | Paged


def attend(
    context: Context,
    variant: Variant,
    runtime: Runtime,
    queries: Queries,
    new: Pages,
    pages: Pages | None,
    sinks: Float[Array, " heads"] | None = None,
) -> tuple[Float[Array, "tokens heads value_dim"], Pages | None]:
    """Each rank attends with its own tokens and heads. Returns the mixed values, and `pages` with `new` written in."""
    partition = runtime.partition
    new = jax.tree.map(lambda x: jnp.repeat(x, cached_heads(x.shape[1], runtime) // x.shape[1], axis=1), new)
    tokens, heads = partition.spec("tokens"), partition.spec("tokens", "dense")
    specs = (tokens, Queries._make([heads, tokens, tokens]), heads, partition.spec("dense"), heads)
    run = partition.per_rank(lambda own, *args: own.attend(variant, runtime.kernels, *args), specs, heads)
    return run(context, queries, new, sinks, pages)


def cached_heads(kv_heads: int, runtime: Runtime) -> int:
    """KV heads are repeated until the ranks divide them, so that each rank caches the ones that it needs."""
    return math.lcm(kv_heads, runtime.partition.size("dense"))
