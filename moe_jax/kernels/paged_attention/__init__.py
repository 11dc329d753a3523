"""Causal attention of a packed batch over cached pages, for decode and for prefill, in memory linear in length."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from moe_jax.kernels.backend import Backend, Kernels
from moe_jax.kernels.paged_attention import xla
from moe_jax.kernels.paged_attention.batch import PagedBatch, locate_tokens
from moe_jax.kernels.trust import Trial

__all__ = ["TRIAL", "PagedBatch", "locate_tokens", "paged_attention"]


def paged_attention(
    q: Float[Array, "tokens heads dim"],
    keys: Float[Array, "rows kv_heads dim"],
    values: Float[Array, "rows kv_heads dim"],
    batch: PagedBatch,
    kernels: Kernels,
    *,
    scale: float,
) -> Float[Array, "tokens heads dim"]:
    """Attend to each sequence's pages, which already hold its new tokens. Padding tokens get zeros."""
    return _attend(q, keys, values, batch, scale, kernels.backend(TRIAL, q.dtype))


def _attend(q: Array, keys: Array, values: Array, batch: PagedBatch, scale: float, backend: Backend) -> Array:
    if backend == "xla":
        out = xla.attend(q, keys, values, batch, scale)
    else:
        from moe_jax.kernels.paged_attention import pallas

        out = pallas.attend(q, keys, values, batch, scale, interpret=backend == "interpret")
    return jnp.where((jnp.arange(len(q)) < batch.query_lens.sum())[:, None, None], out, 0)


def _trial(backend: Backend, dtype: np.dtype) -> list[Array]:
    rng = np.random.default_rng(0)
    keys, values = rng.normal(size=(2, 40 * 16, 2, 64)).astype(dtype)
    table, kv_lens = jnp.int32(rng.permutation(40).reshape(4, 10)), jnp.int32([150, 70, 1, 0])
    run = jax.jit(_attend, static_argnums=(4, 5))
    return [
        run(rng.normal(size=(tokens, 6, 64)).astype(dtype), keys, values, batch, 0.125, backend)
        for tokens, batch in [
            (4, PagedBatch(table, jnp.int32([1, 1, 1, 0]), kv_lens, 16, decode_only=True)),
            (96, PagedBatch(table, jnp.int32([20, 70, 1, 0]), kv_lens, 16, decode_only=False)),
        ]
    ]


TRIAL = Trial("paged_attention", _trial)
