"""Whole sequences with no cache, as a model's call and training see them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.flash_attention import attend_masked, flash_attention, visible_keys
from moe_jax.kernels.paged_attention import Pages, Queries, Variant, index_scores


class Sequences(NamedTuple):
    """Equally long sequences, end to end. Differentiable."""

    positions: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]
    segments: Int[Array, "batch length"]  # A token sees only its own segment.

    def attend(self, variant: Variant, kernels: Kernels, queries: Queries, new: Pages, sinks: Array | None) -> Array:
        if new.values is None:
            new = new._replace(values=new.keys[..., : variant.value_dim])
        batch, length = self.segments.shape
        queries, new, real = jax.tree.map(lambda x: x.reshape(batch, length, *x.shape[1:]), (queries, new, self.real))
        if variant.top_k is not None and variant.top_k < length:
            out = jax.vmap(functools.partial(_attend_sparsely, variant, sinks))(queries, new, self.segments, real)
        else:
            assert new.values is not None
            operands = queries.heads, new.keys, new.values, self.segments, real, sinks
            out = flash_attention(*operands, scale=variant.scale, window=variant.window, kernels=kernels)
        return out.reshape(-1, *out.shape[2:])


def _attend_sparsely(
    variant: Variant, sinks: Array | None, queries: Queries, past: Pages, segments: Array, real: Array
) -> Array:
    """One sequence, in which a query sees only the `top_k` keys that the indexer scores highest."""

    def sees(about: tuple[Queries, Array]) -> Array:
        assert past.index_keys is not None
        assert variant.top_k is not None
        query, place = about
        visible = visible_keys(segments, real, variant.window, place)
        worth = index_scores(jax.tree.map(lambda x: x[None], query), past.index_keys[:, 0])[0]
        chosen = lax.top_k(lax.stop_gradient(jnp.where(visible, worth, -jnp.inf)), variant.top_k)[1]
        return visible & jnp.zeros_like(visible).at[chosen].set(True)

    assert past.values is not None
    about_queries = queries, jnp.arange(len(segments))
    return attend_masked(queries.heads, past.keys, past.values, sinks, variant.scale, sees, about_queries).out
