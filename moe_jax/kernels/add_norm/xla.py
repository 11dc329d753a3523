"""The reference. On a GPU XLA makes two launches of it, since a fusion with a reduction has only one result."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.add_norm.interface import AddNorm


def add(stream: Array, update: Array, scale: float) -> Array:
    # A bfloat16 product would round the scale.
    return (stream + update.astype(jnp.float32) * scale).astype(stream.dtype)


def rms_norm(x: Float[Array, "... size"], weight: Float[Array, " size"], eps: float) -> Float[Array, "... size"]:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)
    return (wide * weight.astype(jnp.float32)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Xla(AddNorm):
    backend = "xla"

    def apply(self, stream: Array, update: Array, weight: Array, *, scale: float, eps: float) -> tuple[Array, Array]:
        total = add(stream, update, scale)
        return total, rms_norm(total, weight, eps)
