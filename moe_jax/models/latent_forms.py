"""The two forms of latent attention on one rank, and which tokens take which.

Expanded, each head has keys and values of its own. Absorbed, `kv_up` goes into the queries and the results instead, so
all heads share the cached latent. That takes about three times the arithmetic for each query and key, but none for a
key alone, so it suits decoding and the cache.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.kernels import paged_attention
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.flash_attention import flash_attention
from moe_jax.kernels.linear import linear
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.kernels.paged_attention.batch import query_blocks
from moe_jax.kernels.paged_attention.interface import PagedAttention, Problem
from moe_jax.kernels.pairing import take
from moe_jax.models.context import Context, Paged, mix_values


def mix_latents(
    variant: Variant,
    nope_dim: int,
    kernels: Kernels,
    context: Context,
    queries: Queries,
    seen: Pages,
    kv_up: Float[Array, "heads nope_and_value rank"],
) -> Float[Array, "tokens heads value_dim"]:
    """`kv_up` has each head's key matrix, and then its value matrix."""
    if queries.chosen is None and not isinstance(context, Paged):
        expanded = _expand(seen.keys, kv_up, nope_dim, kernels)
        return mix_values(Variant(variant.scale), kernels, context, Queries(queries.heads), expanded)
    if queries.chosen is None and isinstance(context, Paged) and not context.batch.decode_only:
        kernel = paged_attention.choose(Problem.of(queries, seen, context.batch, variant, None), kernels)
        if kernel.expands_prompts:
            return _mixed_step(variant, nope_dim, kernels, kernel, context, queries.heads, seen, kv_up)
    mixed = mix_values(variant, kernels, context, queries._replace(heads=_absorb(queries.heads, kv_up, nope_dim)), seen)
    return _values_of(mixed, kv_up, nope_dim).astype(mixed.dtype)


def _absorb(q: Float[Array, "tokens heads nope_and_rope"], kv_up: Array, nope_dim: int) -> Array:
    """Queries that score latents as `q` scores expanded keys."""
    absorbed = einsum("thn,hnr->thr", q[..., :nope_dim], kv_up[:, :nope_dim].astype(q.dtype))
    return jnp.concatenate([absorbed.astype(q.dtype), q[..., nope_dim:]], -1)


def _values_of(mixed: Float[Array, "tokens heads rank"], kv_up: Array, nope_dim: int) -> Array:
    return einsum("thr,hvr->thv", mixed, kv_up[:, nope_dim:].astype(mixed.dtype))


def _mixed_step(
    variant: Variant,
    nope_dim: int,
    kernels: Kernels,
    kernel: PagedAttention,
    context: Paged,
    q: Array,
    pages: Pages,
    kv_up: Array,
) -> Array:
    """The step's tokens see each other expanded, and earlier steps' tokens absorbed. The two softmaxes are merged."""
    # They are read back from the cache, so that they are rounded as later steps will see them.
    keys, values, _ = _expand(take(pages.keys, context.rows).astype(q.dtype), kv_up, nope_dim, kernels)
    assert values is not None
    each = query_blocks(context.batch, len(q), 1)
    one_row = (x[None] for x in (q, keys, values, each.sequence, context.real))
    own, lse = flash_attention(*one_row, scale=variant.scale, kernels=kernels, contiguous=True, return_lse=True)

    has_past = context.real & (context.batch.kv_lens > context.batch.query_lens)[each.sequence]
    past, past_lse = kernel.attend_to_past(_absorb(q, kv_up, nope_dim), pages, context.batch, variant)
    share = jax.nn.sigmoid(past_lse - lse[0])[..., None]
    merged = share * _values_of(past, kv_up, nope_dim) + (1 - share) * own[0]
    return jnp.where(has_past[:, None, None], merged.astype(q.dtype), own[0])  # The others' `past` may hold anything.


def _expand(latents: Float[Array, "tokens 1 rank_and_rope"], kv_up: Array, nope_dim: int, kernels: Kernels) -> Pages:
    """Each head's keys and values. All heads share the keys' rotary lanes."""
    tokens, (heads, _, rank) = len(latents), kv_up.shape
    both = linear(latents[:, 0, :rank], kv_up.reshape(-1, rank), kernels, latents.dtype).reshape(tokens, heads, -1)
    rotary = jnp.broadcast_to(latents[..., rank:], (tokens, heads, latents.shape[2] - rank))
    return Pages(jnp.concatenate([both[..., :nope_dim], rotary], -1), both[..., nope_dim:])
