"""The reference: a block of queries at a time against every key, so memory is linear in the length."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.flash_attention.interface import Attended, FlashAttention, Gradients, Inputs, Settings

_QUERY_BLOCK = 256


class Xla(FlashAttention):
    backend = "xla"
    differentiable = True

    def forward(self, inputs: Inputs, settings: Settings) -> Attended:
        def attend_row(q: Array, k: Array, v: Array, segments: Array, real: Array) -> Attended:
            sees = functools.partial(visible_keys, segments, real, settings.window)
            return attend_masked(q, k, v, inputs.sinks, settings.scale, sees, jnp.arange(len(q)))

        return jax.vmap(attend_row)(inputs.q, inputs.k, inputs.v, inputs.segments, inputs.real)

    def backward(self, inputs: Inputs, settings: Settings, attended: Attended, grad_out: Array) -> Gradients:
        def output(q: Array, k: Array, v: Array) -> Array:
            return self.forward(inputs._replace(q=q, k=k, v=v), settings).out

        return jax.vjp(output, inputs.q, inputs.k, inputs.v)[1](grad_out)


def visible_keys(
    segments: Shaped[Array, " length"], real: Bool[Array, " length"], window: int | None, query: Int[Array, ""]
) -> Bool[Array, " length"]:
    """The keys that the query at one index sees. Padding sees itself, so that no softmax is over nothing."""
    key = jnp.arange(len(segments))
    earlier = key < query if window is None else (key < query) & (key > query - window)
    return earlier & (segments == segments[query]) & real | (key == query)


def attend_masked(
    q: Float[Array, "length heads dim"],
    k: Float[Array, "length kv_heads dim"],
    v: Float[Array, "length kv_heads value_dim"],
    sinks: Float[Array, " heads"] | None,
    scale: float,
    sees: Callable[[Any], Bool[Array, " length"]],
    about_queries: Any,
) -> Attended:
    """One row of the batch, under any mask: `sees` makes a query's from that query's part of `about_queries`."""
    length, kv_heads, dim = k.shape

    @jax.checkpoint  # The backward pass computes a block's scores again.
    def one_query(args: tuple[Array, Any]) -> Attended:
        heads, about = args
        scores = einsum("hgd,khd->hgk", heads.reshape(kv_heads, -1, dim), k) * scale
        scores = jnp.where(sees(about), scores, -jnp.inf)
        if sinks is not None:
            scores = jnp.concatenate([scores, sinks.reshape(kv_heads, -1, 1).astype(jnp.float32)], -1)
        weights = jax.nn.softmax(scores)[..., :length].astype(v.dtype)
        out = einsum("hgk,khd->hgd", weights, v).astype(v.dtype)
        return Attended(out.reshape(len(heads), -1), jax.nn.logsumexp(scores, -1).ravel())

    return lax.map(one_query, (q, about_queries), batch_size=_QUERY_BLOCK)
