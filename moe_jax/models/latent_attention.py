"""Multi-head latent attention (MLA), and the indexer that makes it sparse (DSA) in DeepSeek-V3.2 and GLM-5."""

import functools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.kernels.cache_write import Heads
from moe_jax.kernels.paged_attention import Pages, Variant
from moe_jax.models.config import IndexerConfig, LatentAttentionConfig
from moe_jax.models.context import CacheScales, Context, Mixed, Projections, attend, unfinished
from moe_jax.models.latent_forms import mix_latents
from moe_jax.models.linear import Linear, apply_together
from moe_jax.models.norms import LayerNorm, RMSNorm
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


class LatentAttention(nnx.Module):
    """Multi-head latent attention (MLA). A token caches one RoPE key and one latent, which `kv_up` expands."""

    def __init__(self, config: LatentAttentionConfig, hidden: int, maker: WeightMaker) -> None:
        heads, rank, indexer = config.num_heads, config.q_rank, config.indexer
        self.config, self.runtime = config, maker.runtime
        self.variant = Variant(config.scale, value_dim=config.kv_rank, top_k=config.top_k)
        self.q_down = Linear(hidden, rank, maker, bias=config.bias) if rank else None
        self.q_norm = RMSNorm(rank, _EPS, maker) if rank else None
        self.q = Linear(rank or hidden, heads * (config.nope_dim + config.rope_dim), maker, split="out")
        self.kv_down = Linear(hidden, config.kv_rank + config.rope_dim, maker, bias=config.bias)
        self.kv_norm = RMSNorm(config.kv_rank, _EPS, maker)
        self.kv_up = maker.matrix((heads * (config.nope_dim + config.value_dim), config.kv_rank), ("dense", "stored"))
        self.out = Linear(heads * config.value_dim, hidden, maker, split="in", bias=config.bias)
        self.indexer = Indexer(indexer, hidden, rank, config.rope_dim, maker) if indexer and rank else None
        self.cache_scales: CacheScales | None = None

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
        mix = functools.partial(mix_latents, self.variant, config.nope_dim, self.runtime.kernels)
        kv_up = self.kv_up[...].reshape(config.num_heads, -1, config.kv_rank)
        values, pages, chosen = attend(
            context, self.runtime, self.variant, projections, pages, mix, kv_up, self.cache_scales
        )
        hands_on = config.indexer is None or config.indexer.shared
        return Mixed(self.out(values.reshape(len(x), -1)), pages, chosen if hands_on else None)
