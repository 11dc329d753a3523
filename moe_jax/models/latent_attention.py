"""Multi-head latent attention, and the indexer that makes it sparse in DeepSeek-V3.2 and GLM-5."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.models.config import IndexerConfig, LatentAttentionConfig
from moe_jax.models.context import Context, attend
from moe_jax.models.linear import Linear
from moe_jax.models.norms import LayerNorm, RMSNorm
from moe_jax.moe.weights import WeightMaker

# transformers uses this for the norms in here, whatever the config's rms_norm_eps.
_EPS = 1e-6


class Indexer(nnx.Module):
    """Every rank of a replica runs all of it, so they choose the same keys without talking."""

    def __init__(self, config: IndexerConfig, hidden: int, q_rank: int, rope_dim: int, maker: WeightMaker) -> None:
        self.config, self.rope_dim = config, rope_dim
        self.q = Linear(q_rank, config.num_heads * config.head_dim, maker)
        self.k = Linear(hidden, config.head_dim, maker)
        self.k_norm = LayerNorm(config.head_dim, _EPS, maker)
        self.head_weights = Linear(hidden, config.num_heads, maker, kind=None)

    def __call__(self, x: Array, q_latent: Array, positions: Int[Array, " tokens"]) -> tuple[Array, Array, Array]:
        """Its queries, their heads' weights, and its keys. The published scale factors cannot change a ranking."""

        def rotate(heads: Array) -> Array:
            turned = self.config.rope.rotate(heads[..., : self.rope_dim], positions)
            return jnp.concatenate([turned, heads[..., self.rope_dim :]], -1)

        q = self.q(q_latent).reshape(len(x), -1, self.config.head_dim)
        return rotate(q), self.head_weights(x, jnp.float32), rotate(self.k_norm(self.k(x))[:, None])


class LatentAttention(nnx.Module):
    """Keys and values are never expanded: `kv_up` is absorbed into the queries and the output instead.

    All heads then share one key, the latent and its rotary lanes, and that is all that the cache holds.
    """

    def __init__(self, config: LatentAttentionConfig, hidden: int, maker: WeightMaker) -> None:
        heads, rank, indexer = config.num_heads, config.q_rank, config.indexer
        self.config, self.runtime = config, maker.runtime
        self.variant = Variant(config.scale, value_dim=config.kv_rank, top_k=indexer.top_k if indexer else None)
        self.q_down = Linear(hidden, rank, maker, bias=config.bias) if rank else None
        self.q_norm = RMSNorm(rank, _EPS, maker) if rank else None
        self.q = Linear(rank or hidden, heads * (config.nope_dim + config.rope_dim), maker, split="out")
        self.kv_down = Linear(hidden, config.kv_rank + config.rope_dim, maker, bias=config.bias)
        self.kv_norm = RMSNorm(config.kv_rank, _EPS, maker)
        self.kv_up = maker.matrix((heads * (config.nope_dim + config.value_dim), config.kv_rank), ("dense", "stored"))
        self.out = Linear(heads * config.value_dim, hidden, maker, split="in", bias=config.bias)
        self.indexer = Indexer(indexer, hidden, rank, config.rope_dim, maker) if indexer and rank else None

    def __call__(
        self, x: Float[Array, "tokens hidden"], context: Context, pages: Pages | None
    ) -> tuple[Float[Array, "tokens hidden"], Pages | None]:
        config, positions = self.config, context.positions
        kv_up = self.kv_up[...].astype(x.dtype).reshape(config.num_heads, -1, config.kv_rank)
        key_up, value_up = jnp.split(kv_up, [config.nope_dim], axis=1)

        q_latent = self.q_norm(self.q_down(x)) if self.q_down and self.q_norm else x
        q_nope, q_rope = jnp.split(self.q(q_latent).reshape(len(x), config.num_heads, -1), [config.nope_dim], axis=-1)
        absorbed = einsum("thn,hnr->thr", q_nope, key_up).astype(x.dtype)
        q = jnp.concatenate([absorbed, config.rope.rotate(q_rope, positions)], -1)
        latent, k_rope = jnp.split(self.kv_down(x)[:, None], [config.kv_rank], axis=-1)
        key = jnp.concatenate([self.kv_norm(latent), config.rope.rotate(k_rope, positions)], -1)

        *index_query, index_key = self.indexer(x, q_latent, positions) if self.indexer else (None, None, None)
        mixed, pages = attend(
            context, self.variant, self.runtime, Queries(q, *index_query), Pages(key, None, index_key), pages
        )
        values = einsum("thr,hvr->thv", mixed, value_up).astype(x.dtype)
        return self.out(values.reshape(len(x), -1)), pages
