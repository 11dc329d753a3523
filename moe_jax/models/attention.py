"""Grouped-query attention, with optional sliding window, sinks and QK norm."""

import functools

from flax import nnx
from jaxtyping import Array, Float

from moe_jax.kernels.cache_write import Heads
from moe_jax.kernels.paged_attention import Pages, Variant
from moe_jax.models.config import AttentionConfig
from moe_jax.models.context import Context, Projections, attend, cached_heads, mix_values, unfinished
from moe_jax.models.linear import Linear, apply_together
from moe_jax.models.norms import RMSNorm
from moe_jax.moe.weights import WeightMaker


class Attention(nnx.Module):
    """Where the ranks do not divide the KV heads, every rank holds all of `k` and `v`.

    Repeating their weights instead would let the copies drift apart in training.
    """

    def __init__(
        self, config: AttentionConfig, hidden: int, window: int | None, eps: float, maker: WeightMaker
    ) -> None:
        self.config, self.runtime, self.variant = config, maker.runtime, Variant(config.scale, window)
        width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        split_kv = cached_heads(config.num_kv_heads, maker.runtime) == config.num_kv_heads
        self.q = Linear(hidden, width, maker, split="out", bias=config.bias)
        self.k = Linear(hidden, kv_width, maker, split="out" if split_kv else None, bias=config.bias)
        self.v = Linear(hidden, kv_width, maker, split="out" if split_kv else None, bias=config.bias)
        self.out = Linear(width, hidden, maker, split="in", bias=config.bias)
        self.q_norm = RMSNorm(config.head_dim, eps, maker) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, eps, maker) if config.qk_norm else None
        self.sinks = maker.vector((config.num_heads,), ("dense",)) if config.sinks else None

    def __call__(
        self, x: Float[Array, "tokens hidden"], context: Context, pages: Pages | None
    ) -> tuple[Float[Array, "tokens hidden"], Pages | None]:
        dim = self.config.head_dim
        q, k, v = (y.reshape(len(x), -1, dim) for y in apply_together(x, [self.q, self.k, self.v]))
        rotation = self.config.rope.rotation(dim)
        projections = Projections(
            unfinished(q, self.q_norm, rotation), (unfinished(k, self.k_norm, rotation), Heads(v))
        )
        mix = functools.partial(mix_values, self.variant, self.runtime.kernels)
        sinks = None if self.sinks is None else self.sinks[...]
        mixed, pages = attend(context, self.runtime, projections, pages, mix, sinks)
        return self.out(mixed.reshape(len(x), -1)), pages
