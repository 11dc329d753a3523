"""The decoder's norms."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.kernels.add_norm import rms_norm
from moe_jax.moe.weights import WeightMaker


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, maker: WeightMaker) -> None:
        self.eps = eps
        self.weight = maker.vector((size,), (None,), fill=1)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return rms_norm(x, self.weight[...], self.eps)


class LayerNorm(RMSNorm):
    def __init__(self, size: int, eps: float, maker: WeightMaker) -> None:
        super().__init__(size, eps, maker)
        self.bias = maker.vector((size,), (None,))

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        return (super().__call__(wide - wide.mean(-1, keepdims=True)) + self.bias[...]).astype(x.dtype)
