"""What a packed batch of tokens attends to: whole sequences with no cache, or cached pages."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention import PagedBatch, locate_tokens, paged_attention
from moe_jax.moe.runtime import Runtime

_QUERY_BLOCK = 256


class Pages(NamedTuple):
    """One layer's cache. A page is a run of rows, and each token-holding rank has its own."""

    keys: Float[Array, "rows kv_heads dim"]
    values: Float[Array, "rows kv_heads dim"]


class Sequences(NamedTuple):
    """Equally long sequences, end to end. Differentiable."""

    positions: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]
    segments: Int[Array, "batch length"]  # A token sees only its own segment.

    def attend(self, q: Array, k: Array, v: Array, pages: None, scale: float, runtime: Runtime) -> tuple[Array, None]:
        def local(q: Array, k: Array, v: Array, real: Array, segments: Array) -> Array:
            by_sequence = [*(x.reshape(*segments.shape, *x.shape[1:]) for x in (q, k, v, real)), segments]
            return jax.vmap(functools.partial(_attend_sequence, scale))(*by_sequence).reshape(q.shape)

        partition = runtime.partition
        tokens, heads = partition.spec("tokens"), partition.spec("tokens", "dense")
        attend = partition.per_rank(local, (heads, heads, heads, tokens, tokens), heads)
        return attend(q, k, v, self.real, self.segments), None


def _attend_sequence(scale: float, q: Array, k: Array, v: Array, real: Array, segments: Array) -> Array:
    """A block of queries at a time, recomputed in the backward pass, so memory is linear in the length."""
    length, heads, dim = q.shape
    index = jnp.arange(length)

    @jax.checkpoint
    def one_query(args: tuple[Array, Array, Array]) -> Array:
        query, place, segment = args
        # Padding sees itself, so that no softmax is over nothing.
        visible = (index <= place) & (segments == segment) & real | (index == place)
        scores = einsum("hgd,khd->hgk", query.reshape(k.shape[1], -1, dim), k) * scale
        weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        return einsum("hgk,khd->hgd", weights.astype(v.dtype), v).reshape(heads, dim).astype(q.dtype)

    return lax.map(one_query, (q, index, segments), batch_size=_QUERY_BLOCK)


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

    def attend(self, q: Array, k: Array, v: Array, pages: Pages, scale: float, runtime: Runtime) -> tuple[Array, Pages]:
        def local(q: Array, new: Pages, pages: Pages, rows: Array, batch: PagedBatch) -> tuple[Array, Pages]:
            pages = jax.tree.map(
                lambda old, x: old.at[rows].set(x, mode="drop", wrap_negative_indices=False), pages, new
            )
            return paged_attention(q, pages.keys, pages.values, batch, runtime.kernels, scale=scale), pages

        partition = runtime.partition
        tokens, heads = partition.spec("tokens"), partition.spec("tokens", "dense")
        attend = partition.per_rank(local, (heads, heads, heads, tokens, tokens), heads)
        return attend(q, Pages(k, v), pages, self.rows, self.batch)


type Context = Sequences | Paged
