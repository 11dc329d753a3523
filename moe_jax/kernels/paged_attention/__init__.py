"""Causal attention of a packed batch over cached pages, for decode and for prefill, in memory linear in length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.paged_attention import xla
from moe_jax.kernels.paged_attention.batch import PagedBatch, locate_tokens
from moe_jax.kernels.paged_attention.interface import PagedAttention
from moe_jax.kernels.paged_attention.storage import narrow
from moe_jax.kernels.paged_attention.variant import Pages, Queries, Variant, index_scores
from moe_jax.kernels.trust import Trial

__all__ = [
    "PagedBatch",
    "Pages",
    "Queries",
    "Variant",
    "index_scores",
    "locate_tokens",
    "paged_attention",
    "write_rows",
]


def write_rows(pages: Pages, rows: Int[Array, " tokens"], new: Pages) -> Pages:
    """`pages` with each token's entries in its row. A row of -1 is not written."""
    return jax.tree.map(
        lambda old, x: old.at[rows].set(narrow(x, old.dtype), mode="drop", wrap_negative_indices=False), pages, new
    )


def paged_attention(
    queries: Queries,
    pages: Pages,
    batch: PagedBatch,
    sinks: Float[Array, " heads"] | None = None,
    *,
    variant: Variant,
    kernels: Kernels,
) -> Float[Array, "tokens heads value_dim"]:
    """Attend to each sequence's pages, which already hold its new tokens. Padding tokens get zeros.

    A head's sink joins its softmax as one more score, with no value.
    """
    trial = TRIALS["latent" if pages.values is None else "grouped"]
    return attend_with(kernels.pick(trial, queries.heads.dtype), variant, queries, pages, batch, sinks)


def attend_with(
    kernel: PagedAttention,
    variant: Variant,
    queries: Queries,
    pages: Pages,
    batch: PagedBatch,
    sinks: Array | None = None,
) -> Array:
    chosen = None
    if variant.top_k is not None and variant.top_k < batch.page_table.shape[1] * batch.page_size:
        assert pages.index_keys is not None
        assert variant.window is None
        chosen = xla.choose_keys(queries, pages.index_keys, batch, variant.top_k)
    out = kernel.attend(queries.heads, pages, batch, variant, sinks, chosen)
    return jnp.where((jnp.arange(len(out)) < batch.query_lens.sum())[:, None, None], out, 0)


def _trial(latent: bool, kernel: type[PagedAttention], dtype: np.dtype, device: jax.Device) -> list[Array]:
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> Array:
        return jnp.asarray(rng.normal(size=shape), dtype)

    table, kv_lens = jnp.int32(rng.permutation(40).reshape(4, 10)), jnp.int32([150, 70, 1, 0])
    decode = PagedBatch(table, jnp.int32([1, 1, 1, 0]), kv_lens, 16, decode_only=True)
    mixed = PagedBatch(table, jnp.int32([20, 70, 1, 0]), kv_lens, 16, decode_only=False)
    if latent:
        pages, sinks = Pages(draw(640, 1, 576), None, draw(640, 1, 16)), None
        plain, special = Variant(0.05, value_dim=512), Variant(0.05, value_dim=512, top_k=80)
    else:
        pages, sinks = Pages(draw(640, 2, 64), draw(640, 2, 64)), draw(6)
        plain, special = Variant(0.125), Variant(0.125, window=80)
    run = jax.jit(functools.partial(attend_with, kernel.default(None, device)), static_argnums=0)
    return [
        run(variant, Queries(draw(n, 6, pages.keys.shape[2]), draw(n, 2, 16), draw(n, 2)), pages, batch, sinks)
        for n, batch, variant in [(4, decode, plain), (96, mixed, plain), (96, mixed, special)]
    ]


TRIALS = {
    kind: Trial("paged_attention", kind, functools.partial(_trial, kind == "latent")) for kind in ("grouped", "latent")
}
