"""Whole sequences with no cache, as a model's call and training see them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention import (
    Pages,
    Queries,
    Variant,
    index_scores,
)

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
