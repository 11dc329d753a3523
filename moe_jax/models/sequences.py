"""Whole sequences with no cache, as a model's call and training see them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.flash_attention import attend_masked, flash_attention, visible_keys
from moe_jax.kernels.paged_attention import Pages, Queries, Variant, index_scores

_SCORED_AT_ONCE = 128  # Queries.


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


class Sequences(NamedTuple):
    """The attention context with no cache: equally long sequences, end to end. Its attention is differentiable."""

    positions: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]
    segments: Int[Array, "batch length"]  # A token sees only its own segment.
    chosen: Int[Array, "tokens top_k"] | None = None  # The keys that an earlier layer's indexer chose.
    noise: Noise | None = None

    def attend(self, variant: Variant, kernels: Kernels, queries: Queries, new: Pages, sinks: Array | None) -> Array:
        if new.values is None:
            new = new._replace(values=new.keys[..., : variant.value_dim])
        queries, new, real = self.by_sequence((queries, new, self.real))
        if self.noise and self.noise.dropout:
            one = functools.partial(_attend_with_dropout, variant, sinks, self.noise.dropout)
            out = jax.vmap(one)(queries, new, self.segments, real, self.by_sequence(self.noise.dropout_seeds))
        elif queries.chosen is not None:
            out = jax.vmap(functools.partial(_attend_sparsely, variant, sinks))(queries, new, self.segments, real)
        else:
            assert new.values is not None
            operands = queries.heads, new.keys, new.values, self.segments, real, sinks
            out = flash_attention(*operands, scale=variant.scale, window=variant.window, kernels=kernels)
        return out.reshape(-1, *out.shape[2:])

    def choose_keys(self, variant: Variant, queries: Queries, new: Pages) -> Int[Array, "tokens top_k"]:
        """The `top_k` positions that the indexer scores highest. An early token's include some that it cannot see."""
        queries, index_keys, real = lax.stop_gradient(self.by_sequence((queries, new.index_keys, self.real)))
        choose = jax.vmap(functools.partial(_choose_keys, variant))
        return choose(queries, index_keys, real, self.segments).reshape(len(self.real), -1)

    def by_sequence(self, arrays: Any) -> Any:
        """From `[tokens, ...]` to `[batch, length, ...]`."""
        return jax.tree.map(lambda x: x.reshape(*self.segments.shape, *x.shape[1:]), arrays)


def _choose_keys(variant: Variant, queries: Queries, index_keys: Array, real: Array, segments: Array) -> Array:
    def of_one(about: tuple[Queries, Array]) -> Array:
        assert variant.top_k is not None
        query, place = about
        worth = index_scores(jax.tree.map(lambda x: x[None], query), index_keys[:, 0])[0]
        visible = visible_keys(segments, real, variant.window, place)
        return lax.top_k(jnp.where(visible, worth, -jnp.inf), variant.top_k)[1]

    return lax.map(of_one, (queries, jnp.arange(len(segments))), batch_size=min(_SCORED_AT_ONCE, len(segments)))


def _sees(variant: Variant, segments: Array, real: Array, about: tuple[Array | None, Array]) -> Array:
    """The mask of keys that one query sees. `about` is the keys chosen for it, if any, and its position."""
    chosen, place = about
    visible = visible_keys(segments, real, variant.window, place)
    return visible if chosen is None else visible & jnp.zeros_like(visible).at[chosen].set(True)


def _attend_with_dropout(
    variant: Variant,
    sinks: Array | None,
    rate: float,
    queries: Queries,
    past: Pages,
    segments: Array,
    real: Array,
    seeds: Array,
) -> Array:
    """Attention with dropout on one sequence. The flash kernels have none, so this takes some queries at a time."""
    keys, values = past.keys, past.values
    assert values is not None
    length, kv_heads, dim = keys.shape

    @jax.checkpoint
    def of_one(args: tuple[Array, Array, Any]) -> Array:
        heads, seed, about = args
        scores = einsum("hgd,khd->hgk", heads.reshape(kv_heads, -1, dim), keys) * variant.scale
        scores = jnp.where(_sees(variant, segments, real, about), scores, -jnp.inf)
        total = jax.nn.logsumexp(scores, -1, keepdims=True)
        total = total if sinks is None else jnp.logaddexp(total, sinks.reshape(total.shape))
        kept = jax.random.bernoulli(jax.random.key(seed), 1 - rate, scores.shape)
        weights = (jnp.exp(scores - total) * kept / (1 - rate)).astype(values.dtype)
        return einsum("hgk,khd->hgd", weights, values).astype(values.dtype).reshape(len(heads), -1)

    each = queries.heads, seeds, (queries.chosen, jnp.arange(length))
    return lax.map(of_one, each, batch_size=min(_SCORED_AT_ONCE, length))


def _attend_sparsely(
    variant: Variant, sinks: Array | None, queries: Queries, past: Pages, segments: Array, real: Array
) -> Array:
    """Sparse attention on one sequence: a query sees only its chosen keys."""
    sees = functools.partial(_sees, variant, segments, real)
    assert past.values is not None
    about_queries = queries.chosen, jnp.arange(len(segments))
    return attend_masked(queries.heads, past.keys, past.values, sinks, variant.scale, sees, about_queries).out
