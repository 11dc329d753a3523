"""Grouped-query attention (GQA), with optional sliding window, sinks, QK norm, output gate and indexer."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.kernels.cache_write import Heads, Rotation
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.models.config import ModelConfig
from moe_jax.models.layers import Linear, apply_together, decoder_norm
from moe_jax.models.mixers.config import AttentionConfig
from moe_jax.models.mixers.context import Context, Mixed
from moe_jax.models.mixers.pooling import PooledIndexer
from moe_jax.models.mixers.prompts import PromptStep
from moe_jax.models.mixers.softmax import Projections, SoftmaxAttention, unfinished, unweighted
from moe_jax.models.mixers.state import State, cached_heads
from moe_jax.moe.weights import WeightMaker

# A query must be able to see this many of its step's tokens for flash attention to be used. With fewer, its faster
# arithmetic is unlikely to make up for reading the keys back, and for writing and blending two results.
LEAST_FOR_FLASH = 1024


class Attention(SoftmaxAttention):
    """Grouped-query attention (GQA), with its heads split over the ranks under tensor parallelism.

    If the ranks do not divide the KV heads, `k` and `v` stay whole: repeated heads would drift apart in training.
    """

    def __init__(self, config: AttentionConfig, model: ModelConfig, window: int | None, maker: WeightMaker) -> None:
        super().__init__(Variant(config.scale, window, top_k=config.most_seen), maker.runtime)
        self.config, self.eps = config, model.norm_eps
        hidden, bias = model.hidden_size, config.bias
        width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        split_kv = cached_heads(config.num_kv_heads, maker.runtime) == config.num_kv_heads
        self.q = Linear(hidden, 2 * width if config.gated else width, maker, split="out", bias=bias)
        key_map = functools.partial(Linear, hidden, kv_width, maker, split="out" if split_kv else None, bias=bias)
        self.k, self.v = key_map(), None if config.values_are_keys else key_map()
        self.out = Linear(width, hidden, maker, split="in", bias=bias and config.out_bias)
        q_size, k_size = (width, kv_width) if config.wide_qk_norm else (config.head_dim, config.head_dim)
        normed = config.qk_norm or config.wide_qk_norm
        self.q_norm = decoder_norm(q_size, model, maker) if normed else None
        self.k_norm = decoder_norm(k_size, model, maker) if normed else None
        self.sinks = maker.vector((config.num_heads,), ("dense",), draw="normal") if config.sinks else None
        self.indexer = PooledIndexer(config.indexer, hidden, self._rotation(), model, maker) if config.indexer else None

    def _rotation(self) -> Rotation | None:
        config = self.config
        return config.rope.rotation(config.rotary_dim or config.head_dim) if config.rope else None

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, state: State) -> Mixed:
        config, q_norm, k_norm = self.config, self.q_norm, self.k_norm
        q, k, *own_values = apply_together(x, [self.q, self.k, *filter(None, [self.v])])
        v = own_values[0] if own_values else k
        if config.gated:
            q, gate = (y.reshape(len(x), -1) for y in jnp.split(q.reshape(len(x), config.num_heads, -1), 2, axis=-1))
        if config.wide_qk_norm and q_norm and k_norm:  # Per-head norms are fused into the cache write.
            q, k, q_norm, k_norm = q_norm(q), k_norm(k), None, None
        if config.clip is not None:
            q, k, v = (jnp.clip(y, -config.clip, config.clip) for y in (q, k, v))

        q, k, v = (y.reshape(len(x), -1, config.head_dim) for y in (q, k, v))
        entries = unfinished(k, k_norm, self._rotation()), unweighted(v, self.eps) if config.value_norm else Heads(v)
        projections = Projections(unfinished(q, q_norm, self._rotation()), entries)
        if self.indexer is not None:
            context, state = self.indexer.tokens_seen(x, x, context, state)
        sinks = None if self.sinks is None else self.sinks[...]
        values, state, _ = self.attend(context, projections, state, sinks)
        values = values.reshape(len(x), -1)
        if config.gated:
            values = (values * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(values.dtype)
        return Mixed(self.out(values), state)

    def mix(self, context: Context, queries: Queries, seen: Pages, sinks: Array | None) -> Array:
        q, variant = queries.heads, self.variant
        step = PromptStep.of(context, queries, seen, sinks, variant, self.runtime.kernels)
        if step is None or min(len(q), variant.window or len(q), step.context.batch.max_length) < LEAST_FOR_FLASH:
            return super().mix(context, queries, seen, sinks)
        past, blend = step.attend(q, step.own_entries(q.dtype), sinks, q)
        return blend.with_past(past)
