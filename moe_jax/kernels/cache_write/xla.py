"""The reference: each norm, rotation and write is an operation of its own."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.cache_write.interface import CacheWrite, Heads
from moe_jax.kernels.paged_attention.storage import narrow


class Xla(CacheWrite):
    backend = "xla"

    def write(self, projections: Sequence[Heads], positions: Array, rows: Array) -> list[Array]:
        def one(heads: Heads) -> Array:
            x, cache = finish(heads, positions), heads.cache
            if cache is None:
                return x
            return cache.at[rows].set(narrow(x, cache.dtype), mode="drop", wrap_negative_indices=False)

        return [one(heads) for heads in projections]


def finish(heads: Heads, positions: Int[Array, " tokens"]) -> Float[Array, "tokens heads dim"]:
    """The heads, normed and rotated. Differentiable."""
    x = heads.x
    if norm := heads.norm:
        wide = x[..., : norm.lanes].astype(jnp.float32)
        if norm.centred:
            wide -= wide.mean(-1, keepdims=True)
        wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + norm.eps)
        wide *= heads.weight.astype(jnp.float32)
        if norm.centred:
            wide += heads.bias.astype(jnp.float32)
        x = jnp.concatenate([wide.astype(x.dtype), x[..., norm.lanes :]], -1)
    if rotation := heads.rotation:
        angles = positions.astype(jnp.float32)[:, None, None] * np.array(rotation.frequencies, np.float32)
        cos, sin = jnp.cos(angles) * rotation.amplitude, jnp.sin(angles) * rotation.amplitude
        wide = x[..., rotation.start : rotation.stop].astype(jnp.float32)
        first, second = (wide[..., 0::2], wide[..., 1::2]) if rotation.interleaved else jnp.split(wide, 2, axis=-1)
        turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
        x = jnp.concatenate([x[..., : rotation.start], turned, x[..., rotation.stop :]], -1)
    return x
