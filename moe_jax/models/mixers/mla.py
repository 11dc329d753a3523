"""Multi-head latent attention (MLA) and its sparse-attention indexer. MLA has two forms, expanded and absorbed.

Expanded, each head has keys and values of its own. Absorbed, `kv_up` goes into the queries and the results instead, so
all heads share the cached latent. That takes about three times the arithmetic for each query and key, but none for a
key alone, so it suits decoding and the cache.
"""

import functools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.kernels import latent_projection
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.cache_write import Heads
from moe_jax.kernels.latent_projection import Xla
from moe_jax.kernels.linear import linear
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.models.config import IndexerConfig, LatentAttentionConfig
from moe_jax.models.layers import LayerNorm, Linear, RMSNorm, apply_together
from moe_jax.models.mixers.context import Context, Mixed, Paged, Projections, SoftmaxAttention, unfinished
from moe_jax.models.mixers.prompts import PromptStep
from moe_jax.moe.weights import WeightMaker

# transformers uses this for the norms in here, whatever the config's rms_norm_eps.
_EPS = 1e-6


class Indexer(nnx.Module):
    """The sparse-attention indexer. It is never split by head, so tensor-parallel ranks choose the same keys."""

    def __init__(self, config: IndexerConfig, hidden: int, q_rank: int, rope_dim: int, maker: WeightMaker) -> None:
        self.config, self.rope_dim = config, rope_dim
        self.q = Linear(q_rank, config.num_heads * config.head_dim, maker)
        self.k = Linear(hidden, config.head_dim, maker)
        self.k_norm = LayerNorm(config.head_dim, _EPS, maker)
        self.head_weights = Linear(hidden, config.num_heads, maker, kind=None)

    def __call__(self, x: Array, q: Array, k: Array) -> tuple[Heads, Heads, Array]:
        """The indexer's queries, keys and head weights. `q` and `k` are the outputs of `self.q` and `self.k`.

        The published scale factors are left out, since they cannot change which keys rank highest.
        """
        rotation = self.config.rope.rotation(self.rope_dim)
        queries = Heads(q.reshape(len(x), -1, self.config.head_dim), rotation=rotation)
        return queries, unfinished(k[:, None], self.k_norm, rotation), self.head_weights(x, jnp.float32)


class LatentAttention(SoftmaxAttention):
    """Multi-head latent attention (MLA). A token caches one RoPE key and one latent, which `kv_up` expands."""

    def __init__(self, config: LatentAttentionConfig, hidden: int, maker: WeightMaker) -> None:
        super().__init__(Variant(config.scale, value_dim=config.kv_rank, top_k=config.top_k), maker.runtime)
        heads, rank, indexer = config.num_heads, config.q_rank, config.indexer
        self.config = config
        self.q_down = Linear(hidden, rank, maker, bias=config.bias) if rank else None
        self.q_norm = RMSNorm(rank, _EPS, maker) if rank else None
        self.q = Linear(rank or hidden, heads * (config.nope_dim + config.rope_dim), maker, split="out")
        self.kv_down = Linear(hidden, config.kv_rank + config.rope_dim, maker, bias=config.bias)
        self.kv_norm = RMSNorm(config.kv_rank, _EPS, maker)
        self.kv_up = maker.matrix((heads * (config.nope_dim + config.value_dim), config.kv_rank), ("dense", "stored"))
        self.out = Linear(heads * config.value_dim, hidden, maker, split="in", bias=config.bias)
        self.indexer = Indexer(indexer, hidden, rank, config.rope_dim, maker) if indexer and rank else None

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, pages: Pages | None) -> Mixed:
        config, indexer = self.config, self.indexer
        index_k_map, index_q_map = ([indexer.k], [indexer.q]) if indexer else ([], [])
        q, latent, *index_k = apply_together(x, [self.q_down or self.q, self.kv_down, *index_k_map])
        index_q: list[Array] = []
        if self.q_norm:
            q, *index_q = apply_together(self.q_norm(q), [self.q, *index_q_map])
        index_heads, index_key, index_weights = indexer(x, *index_q, *index_k) if indexer else (None, None, None)

        rotation = functools.partial(config.rope.rotation, config.rope_dim)
        heads = Heads(q.reshape(len(x), config.num_heads, -1), rotation=rotation(start=config.nope_dim))
        key = unfinished(latent[:, None], self.kv_norm, rotation(start=config.kv_rank))
        projections = Projections(heads, (key, None, index_key), index_heads, index_weights)
        kv_up = self.kv_up[...].reshape(config.num_heads, -1, config.kv_rank)
        values, pages, chosen = self.attend(context, projections, pages, kv_up)
        hands_on = config.indexer is None or config.indexer.shared
        return Mixed(self.out(values.reshape(len(x), -1)), pages, chosen if hands_on else None)

    def mix(self, context: Context, queries: Queries, seen: Pages, kv_up: Array) -> Array:
        """Attention on one rank, in the form that suits the step. `kv_up` is `[heads, nope_dim + value_dim, rank]`."""
        variant, nope_dim, kernels = self.variant, self.config.nope_dim, self.runtime.kernels
        if isinstance(context, Paged):
            projection = latent_projection.choose(queries.heads, kv_up, nope_dim, kernels)
            if step := PromptStep.of(context, queries, seen, None, variant, kernels):
                q = queries.heads  # Expanded among the step's own tokens, and absorbed over earlier ones.
                own = _expand(step.own_entries(q.dtype).keys, kv_up, nope_dim, kernels)
                past, blend = step.attend(q, own, None, projection.absorb(q, kv_up, nope_dim, step.has_past))
                return projection.emit(past, kv_up, nope_dim, blend)
        elif queries.chosen is not None:
            projection = Xla()  # Only the reference is differentiable.
        else:
            expanded = _expand(seen.keys, kv_up, nope_dim, kernels)
            return context.attend(Variant(variant.scale), kernels, Queries(queries.heads), expanded, None)
        absorbed = queries._replace(heads=projection.absorb(queries.heads, kv_up, nope_dim))
        return projection.emit(context.attend(variant, kernels, absorbed, seen, None), kv_up, nope_dim)


def _expand(latents: Float[Array, "tokens 1 rank_and_rope"], kv_up: Array, nope_dim: int, kernels: Kernels) -> Pages:
    """Each head's keys and values, from the latents. All heads share the keys' RoPE part."""
    tokens, (heads, _, rank) = len(latents), kv_up.shape
    both = linear(latents[:, 0, :rank], kv_up.reshape(-1, rank), kernels, latents.dtype).reshape(tokens, heads, -1)
    rotary = jnp.broadcast_to(latents[..., rank:], (tokens, heads, latents.shape[2] - rank))
    return Pages(jnp.concatenate([both[..., :nope_dim], rotary], -1), both[..., nope_dim:])
