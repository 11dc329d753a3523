"""The decoder's norms."""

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


class LayerNorm(nnx.Module):
    """Only its weights: the launch that writes the cache applies it."""

    def __init__(self, size: int, eps: float, maker: WeightMaker) -> None:
        self.eps = eps
        self.weight = maker.vector((size,), (None,), fill=1)
        self.bias = maker.vector((size,), (None,))
