"""The decoder's norms."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.kernels.add_norm import rms_norm
from moe_jax.models.config import ModelConfig
from moe_jax.moe.weights import WeightMaker


class RMSNorm(nnx.Module):
    """RMS normalisation. If `zero_centred`, it multiplies by `1 + weight`, so weight decay pulls the gain to 1."""

    def __init__(self, size: int, eps: float, maker: WeightMaker, *, zero_centred: bool = False) -> None:
        self.eps, self.zero_centred = eps, zero_centred
        self.weight = maker.vector((size,), (None,), fill=0 if zero_centred else 1)

    @property
    def scale(self) -> Float[Array, " size"]:
        return 1 + self.weight[...].astype(jnp.float32) if self.zero_centred else self.weight[...]

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return rms_norm(x, self.scale, self.eps)


def decoder_norm(size: int, config: ModelConfig, maker: WeightMaker) -> RMSNorm:
    return RMSNorm(size, config.norm_eps, maker, zero_centred=config.zero_centred_norms)


class LayerNorm(nnx.Module):
    """The weights of a layer norm. It has no call: the kernel that writes the cache applies it."""

    def __init__(self, size: int, eps: float, maker: WeightMaker) -> None:
        self.eps = eps
        self.weight = maker.vector((size,), (None,), fill=1)
        self.bias = maker.vector((size,), (None,))
