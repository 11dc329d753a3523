"""Rotary position embeddings."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def rotate(
    x: Float[Array, "tokens heads dim"], positions: Int[Array, " tokens"], theta: float
) -> Float[Array, "tokens heads dim"]:
    """Turn each pair (i, i + dim / 2) by an angle proportional to the position."""
    dim = x.shape[-1]
    frequencies = (theta ** -(np.arange(0, dim, 2) / dim)).astype(np.float32)
    angles = positions.astype(jnp.float32)[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
