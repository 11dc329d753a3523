"""Multi-head latent attention (MLA) and its sparse-attention indexer. MLA has two forms, expanded and absorbed.

Expanded, each head has keys and values of its own. Absorbed, `kv_up` goes into the queries and the results instead, so
all heads share the cached latent. That takes about three times the arithmetic for each query and key, but none for a
key alone, so it suits decoding and the cache. An adapter of `kv_up` takes either form too, one factor after the other.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.kernels import latent_projection
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.cache_write import Heads, Rotation
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.grouped_matmul import LowRank
from moe_jax.kernels.latent_projection import Blend, LatentProjection, Xla
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.models.config import ModelConfig
from moe_jax.models.layers import LayerNorm, Linear, RMSNorm, apply_together
from moe_jax.models.mixers.config import IndexerConfig, LatentAttentionConfig
from moe_jax.models.mixers.context import Context, Mixed, Paged
from moe_jax.models.mixers.pooling import LAYER_NORM_EPS, PooledIndexer
from moe_jax.models.mixers.prompts import PromptStep
from moe_jax.models.mixers.softmax import Projections, SoftmaxAttention, unfinished
from moe_jax.models.mixers.state import State
from moe_jax.moe.adapted import Adapted, base_of, product
from moe_jax.moe.weights import WeightMaker, adapter_of


class Indexer(nnx.Module):
    """DSA's indexer of single tokens. It is never split by head, so tensor-parallel ranks choose the same keys."""

    def __init__(self, config: IndexerConfig, hidden: int, q_rank: int, rope_dim: int, maker: WeightMaker) -> None:
        self.config, self.rope_dim = config, rope_dim
        self.q = Linear(q_rank, config.num_heads * config.head_dim, maker)
        self.k = Linear(hidden, config.head_dim, maker)
        self.k_norm = LayerNorm(config.head_dim, LAYER_NORM_EPS, maker)
        self.head_weights = Linear(hidden, config.num_heads, maker, kind=None)

    def __call__(self, x: Array, q: Array, k: Array) -> tuple[Heads, Heads, Array]:
        """The indexer's queries, keys and head weights. `q` and `k` are the outputs of `self.q` and `self.k`.

        The published scale factors are left out, since they cannot change which keys rank highest.
        """
        rotation = self.config.rope.rotation(self.rope_dim) if self.config.rope else None
        queries = Heads(q.reshape(len(x), -1, self.config.head_dim), rotation=rotation)
        return queries, unfinished(k[:, None], self.k_norm, rotation), self.head_weights(x, jnp.float32)


class LatentAttention(SoftmaxAttention):
    """Multi-head latent attention (MLA). A token caches one RoPE key and one latent, which `kv_up` expands."""

    def __init__(self, config: LatentAttentionConfig, model: ModelConfig, maker: WeightMaker) -> None:
        super().__init__(Variant(config.scale, value_dim=config.kv_rank, top_k=config.most_seen), maker.runtime)
        hidden, heads, rank = model.hidden_size, config.num_heads, config.q_rank
        self.config = config
        self.q_down = Linear(hidden, rank, maker, bias=config.bias) if rank else None
        self.q_norm = RMSNorm(rank, config.norm_eps, maker) if rank else None
        self.q = Linear(rank or hidden, heads * (config.nope_dim + config.rope_dim), maker, split="out")
        self.kv_down = Linear(hidden, config.kv_rank + config.rope_dim, maker, bias=config.bias)
        self.kv_norm = RMSNorm(config.kv_rank, config.norm_eps, maker)
        self.kv_up = maker.matrix((heads * (config.nope_dim + config.value_dim), config.kv_rank), ("dense", "stored"))
        self.out = Linear(heads * config.value_dim, hidden, maker, split="in", bias=config.bias)
        self.gate = Linear(hidden, heads * config.value_dim, maker, split="out") if config.gated else None
        self.indexer = self._make_indexer(model, maker)

    @property
    def borrows_keys(self) -> bool:
        return self.config.shared_top_k is not None

    def _make_indexer(self, model: ModelConfig, maker: WeightMaker) -> Indexer | PooledIndexer | None:
        config = self.config
        if config.indexer is None or config.q_rank is None:
            return None
        if config.indexer.pooling:
            return PooledIndexer(config.indexer, config.q_rank, self._rotation(0), model, maker)
        return Indexer(config.indexer, model.hidden_size, config.q_rank, config.rope_dim, maker)

    def _rotation(self, start: int) -> Rotation | None:
        return self.config.rope.rotation(self.config.rope_dim, start) if self.config.rope else None

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, state: State) -> Mixed:
        config, indexer = self.config, self.indexer if isinstance(self.indexer, Indexer) else None
        index_k_map, index_q_map = ([indexer.k], [indexer.q]) if indexer else ([], [])
        q, latent, *index_k = apply_together(x, [self.q_down or self.q, self.kv_down, *index_k_map])
        index_q: list[Array] = []
        if self.q_norm:
            q_latent = self.q_norm(q)
            q, *index_q = apply_together(q_latent, [self.q, *index_q_map])
            if isinstance(self.indexer, PooledIndexer):
                context, state = self.indexer.tokens_seen(x, q_latent, context, state)
        index_heads, index_key, index_weights = indexer(x, *index_q, *index_k) if indexer else (None, None, None)

        heads = Heads(q.reshape(len(x), config.num_heads, -1), rotation=self._rotation(config.nope_dim))
        key = unfinished(latent[:, None], self.kv_norm, self._rotation(config.kv_rank))
        projections = Projections(heads, (key, None, index_key), index_heads, index_weights)
        values, state, chosen = self.attend(context, projections, state, self._kv_up_by_head())
        values = values.reshape(len(x), -1)
        if self.gate is not None:
            values = (values * jax.nn.sigmoid(self.gate(x, jnp.float32))).astype(values.dtype)
        hands_on = config.indexer is None or config.indexer.shared
        return Mixed(self.out(values), state, chosen if hands_on else None)

    def _kv_up_by_head(self) -> Array | Adapted:
        """`[heads, nope_dim + value_dim, rank]`. An adapter's `a` is repeated, to be split with the heads."""
        heads, adapter = self.config.num_heads, adapter_of(self, "kv_up")
        weight = self.kv_up[...].reshape(heads, -1, self.config.kv_rank)
        if adapter is None:
            return weight
        a, b = adapter.a[...], adapter.b[...]
        return Adapted(
            weight, LowRank(jnp.broadcast_to(a, (heads, *a.shape)), b.reshape(heads, -1, len(a)), adapter.scale)
        )

    def mix(self, context: Context, queries: Queries, seen: Pages, kv_up: Any) -> Array:
        """Attention on one rank, in the form that suits the step."""
        variant, nope_dim, kernels = self.variant, self.config.nope_dim, self.runtime.kernels
        if isinstance(context, Paged):
            projection = latent_projection.choose(queries.heads, base_of(kv_up), nope_dim, kernels)
            if step := PromptStep.of(context, queries, seen, None, variant, kernels):
                q = queries.heads  # Expanded among the step's own tokens, and absorbed over earlier ones.
                own = _expand(step.own_entries(q.dtype).keys, kv_up, nope_dim, kernels)
                past, blend = step.attend(q, own, None, _absorb(projection, q, kv_up, nope_dim, step.has_past))
                return _emit(projection, past, kv_up, nope_dim, blend)
        elif queries.chosen is not None:
            projection = Xla()  # Only the reference is differentiable.
        else:
            expanded = _expand(seen.keys, kv_up, nope_dim, kernels)
            return context.attend(Variant(variant.scale), kernels, Queries(queries.heads), expanded, None)
        absorbed = queries._replace(heads=_absorb(projection, queries.heads, kv_up, nope_dim))
        return _emit(projection, context.attend(variant, kernels, absorbed, seen, None), kv_up, nope_dim)


def _absorb(projection: LatentProjection, q: Array, kv_up: Any, nope_dim: int, needed: Array | None = None) -> Array:
    """`LatentProjection.absorb`, with the part of any adapter."""
    absorbed = projection.absorb(q, base_of(kv_up), nope_dim, needed)
    if not isinstance(kv_up, Adapted):
        return absorbed
    narrow = Xla().absorb(q[..., :nope_dim], kv_up.lora.b, nope_dim)
    change = kv_up.lora.scale * einsum("thr,rc->thc", narrow, kv_up.lora.a[0].astype(q.dtype))
    return (absorbed + jnp.pad(change, [(0, 0), (0, 0), (0, q.shape[2] - nope_dim)])).astype(absorbed.dtype)


def _emit(projection: LatentProjection, mixed: Array, kv_up: Any, nope_dim: int, blend: Blend | None = None) -> Array:
    """`LatentProjection.emit`, with the part of any adapter. The `blend`'s own values have that already."""
    values = projection.emit(mixed, base_of(kv_up), nope_dim, blend)
    if not isinstance(kv_up, Adapted):
        return values
    narrow = kv_up.lora.scale * einsum("thc,rc->thr", mixed, kv_up.lora.a[0].astype(mixed.dtype))
    past_only = blend and blend._replace(values=jnp.zeros_like(blend.values))
    return values + Xla().emit(narrow.astype(mixed.dtype), kv_up.lora.b, nope_dim, past_only)


def _expand(latents: Float[Array, "tokens 1 rank_and_rope"], kv_up: Any, nope_dim: int, kernels: Kernels) -> Pages:
    """Each head's keys and values, from the latents. All heads share the keys' RoPE part."""
    tokens, (heads, _, rank) = len(latents), base_of(kv_up).shape
    matrix = base_of(kv_up).reshape(-1, rank)
    if isinstance(kv_up, Adapted):
        matrix = Adapted(matrix, LowRank(kv_up.lora.a[0], kv_up.lora.b.reshape(len(matrix), -1), kv_up.lora.scale))
    both = product(latents[:, 0, :rank], matrix, kernels, latents.dtype).reshape(tokens, heads, -1)
    rotary = jnp.broadcast_to(latents[..., rank:], (tokens, heads, latents.shape[2] - rank))
    return Pages(jnp.concatenate([both[..., :nope_dim], rotary], -1), both[..., nope_dim:])
