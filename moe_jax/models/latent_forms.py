"""The two forms of MLA on one rank, expanded and absorbed, and which tokens take which.

Expanded, each head has keys and values of its own. Absorbed, `kv_up` goes into the queries and the results instead, so
all heads share the cached latent. That takes about three times the arithmetic for each query and key, but none for a
key alone, so it suits decoding and the cache.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.kernels import latent_projection, paged_attention
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.flash_attention import flash_attention
from moe_jax.kernels.latent_projection import Blend, LatentProjection, Xla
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
    if isinstance(context, Paged):
        projection = latent_projection.choose(queries.heads, kv_up, nope_dim, kernels)
        if not context.batch.decode_only and queries.chosen is None:
            problem = Problem.of(queries, seen, context.batch, variant, None)
            kernel = paged_attention.choose(problem, kernels)
            if kernel.expands_prompts:
                return _mixed_step(variant, nope_dim, kernels, kernel, projection, context, queries.heads, seen, kv_up)
    elif queries.chosen is not None:
        projection = Xla()  # This backend is differentiable.
    else:
        expanded = _expand(seen.keys, kv_up, nope_dim, kernels)
        return mix_values(Variant(variant.scale), kernels, context, Queries(queries.heads), expanded)
    absorbed = queries._replace(heads=projection.absorb(queries.heads, kv_up, nope_dim))
    return projection.emit(mix_values(variant, kernels, context, absorbed, seen), kv_up, nope_dim)


def _mixed_step(
    variant: Variant,
    nope_dim: int,
    kernels: Kernels,
    kernel: PagedAttention,
    projection: LatentProjection,
    context: Paged,
    q: Array,
    pages: Pages,
    kv_up: Array,
) -> Array:
    """MLA for a step with prompts: expanded among its own tokens, absorbed over earlier ones, merged by log-sum-exp."""
    # The step's latents are read back from the cache, so that they are rounded as later steps will see them.
    keys, values, _ = _expand(take(pages.keys, context.rows).astype(q.dtype), kv_up, nope_dim, kernels)
    assert values is not None
    each = query_blocks(context.batch, len(q), 1)
    one_row = (x[None] for x in (q, keys, values, each.sequence, context.real))
    own, lse = flash_attention(*one_row, scale=variant.scale, kernels=kernels, contiguous=True, return_lse=True)

    has_past = context.real & (context.batch.kv_lens > context.batch.query_lens)[each.sequence]
    past, past_lse = kernel.attend_to_past(
        projection.absorb(q, kv_up, nope_dim, has_past), pages, context.batch, variant
    )
    share = jnp.where(has_past[:, None], jax.nn.sigmoid(past_lse - lse[0]), 0)
    return projection.emit(past, kv_up, nope_dim, Blend(own[0], share))


def _expand(latents: Float[Array, "tokens 1 rank_and_rope"], kv_up: Array, nope_dim: int, kernels: Kernels) -> Pages:
    """Each head's keys and values, from the latents. All heads share the keys' RoPE part."""
    tokens, (heads, _, rank) = len(latents), kv_up.shape
    both = linear(latents[:, 0, :rank], kv_up.reshape(-1, rank), kernels, latents.dtype).reshape(tokens, heads, -1)
    rotary = jnp.broadcast_to(latents[..., rank:], (tokens, heads, latents.shape[2] - rank))
    return Pages(jnp.concatenate([both[..., :nope_dim], rotary], -1), both[..., nope_dim:])
