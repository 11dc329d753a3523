"""Grouped-query attention (GQA), with optional sliding window, sinks, QK norm and output gate."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moe_jax.kernels.cache_write import Heads
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.models.config import AttentionConfig, ModelConfig
from moe_jax.models.layers import Linear, apply_together, decoder_norm
from moe_jax.models.mixers.context import Context, Mixed, Projections, SoftmaxAttention, cached_heads, unfinished
from moe_jax.models.mixers.prompts import PromptStep
from moe_jax.moe.weights import WeightMaker

# A query must be able to see this many of its step's tokens for flash attention to be used. With fewer, its faster
# arithmetic is unlikely to make up for reading the keys back, and for writing and blending two results.
LEAST_FOR_FLASH = 1024


class Attention(SoftmaxAttention):
    """Grouped-query attention (GQA), with its heads split over the ranks under tensor parallelism.

    If the ranks do not divide the KV heads, `k` and `v` stay whole: repeated heads would drift apart in training.
    """

    def __init__(self, config: AttentionConfig, model: ModelConfig, window: int | None, maker: WeightMaker) -> None:
        super().__init__(Variant(config.scale, window), maker.runtime)
        self.config = config
        hidden, bias = model.hidden_size, config.bias
        width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        split_kv = cached_heads(config.num_kv_heads, maker.runtime) == config.num_kv_heads
        self.q = Linear(hidden, 2 * width if config.gated else width, maker, split="out", bias=bias)
        self.k = Linear(hidden, kv_width, maker, split="out" if split_kv else None, bias=bias)
        self.v = Linear(hidden, kv_width, maker, split="out" if split_kv else None, bias=bias)
        self.out = Linear(width, hidden, maker, split="in", bias=bias and config.out_bias)
        q_size, k_size = (width, kv_width) if config.wide_qk_norm else (config.head_dim, config.head_dim)
        normed = config.qk_norm or config.wide_qk_norm
        self.q_norm = decoder_norm(q_size, model, maker) if normed else None
        self.k_norm = decoder_norm(k_size, model, maker) if normed else None
        self.sinks = maker.vector((config.num_heads,), ("dense",)) if config.sinks else None

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, pages: Pages | None) -> Mixed:
        config, q_norm, k_norm = self.config, self.q_norm, self.k_norm
        q, k, v = apply_together(x, [self.q, self.k, self.v])
        if config.gated:
            q, gate = (y.reshape(len(x), -1) for y in jnp.split(q.reshape(len(x), config.num_heads, -1), 2, axis=-1))
        if config.wide_qk_norm and q_norm and k_norm:  # Per-head norms are fused into the cache write.
            q, k, q_norm, k_norm = q_norm(q), k_norm(k), None, None
        if config.clip is not None:
            q, k, v = (jnp.clip(y, -config.clip, config.clip) for y in (q, k, v))

        q, k, v = (y.reshape(len(x), -1, config.head_dim) for y in (q, k, v))
        rotation = config.rope.rotation(config.rotary_dim or config.head_dim)
        projections = Projections(unfinished(q, q_norm, rotation), (unfinished(k, k_norm, rotation), Heads(v)))
        sinks = None if self.sinks is None else self.sinks[...]
        values, pages, _ = self.attend(context, projections, pages, sinks)
        values = values.reshape(len(x), -1)
        if config.gated:
            values = (values * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(values.dtype)
        return Mixed(self.out(values), pages)

    def mix(self, context: Context, queries: Queries, seen: Pages, sinks: Array | None) -> Array:
        q, variant = queries.heads, self.variant
        step = PromptStep.of(context, queries, seen, sinks, variant, self.runtime.kernels)
        if step is None or min(len(q), variant.window or len(q), step.context.batch.max_length) < LEAST_FOR_FLASH:
            return super().mix(context, queries, seen, sinks)
        past, blend = step.attend(q, step.own_entries(q.dtype), sinks, q)
        return blend.with_past(past)
