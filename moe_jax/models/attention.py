"""Grouped-query attention."""

import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.models.config import AttentionConfig
from moe_jax.models.context import Context, Pages
from moe_jax.models.parts import Linear
from moe_jax.models.rope import rotate
from moe_jax.moe.weights import WeightMaker


class Attention(nnx.Module):
    """Where the ranks do not divide the KV heads, every rank holds all of `k` and `v`, and caches the heads it needs.

    Copying the weights instead would let the copies drift apart in training.
    """

    def __init__(self, config: AttentionConfig, hidden: int, maker: WeightMaker) -> None:
        self.config, self.runtime = config, maker.runtime
        self.cached_heads = math.lcm(config.num_kv_heads, maker.runtime.partition.size("dense"))
        width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        split_kv = self.cached_heads == config.num_kv_heads
        self.q = Linear(hidden, width, maker, split_out=True, bias=config.bias)
        self.k = Linear(hidden, kv_width, maker, split_out=split_kv, bias=config.bias)
        self.v = Linear(hidden, kv_width, maker, split_out=split_kv, bias=config.bias)
        self.out = Linear(width, hidden, maker, split_in=True, bias=config.bias)

    def cache_row(self) -> Any:
        """The shape of what one token leaves in each array of the cache."""
        return Pages._make([(self.cached_heads, self.config.head_dim)] * 2)

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, pages: Any) -> tuple[Array, Any]:
        config = self.config
        q, k, v = (linear(x).reshape(len(x), -1, config.head_dim) for linear in (self.q, self.k, self.v))
        q, k = (rotate(heads, context.positions, config.rope_theta) for heads in (q, k))
        k, v = (jnp.repeat(heads, self.cached_heads // config.num_kv_heads, axis=1) for heads in (k, v))
        mixed, pages = context.attend(q, k, v, pages, config.scale, self.runtime)
        return self.out(mixed.reshape(len(x), -1)), pages
