"""Keeping padding, which may hold NaN, out of the weights' gradients."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


@jax.custom_jvp
def zero_padding_for_gradients(x: Float[Array, "tokens d"], real: Bool[Array, " tokens"]) -> Float[Array, "tokens d"]:
    """`x`, with its padding rows zeroed only when differentiated.

    In the forward pass rows are independent and the caller masks its results. A weight's gradient sums over rows.
    """
    return x


@zero_padding_for_gradients.defjvp
def _zero_padding(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, real), (change, _) = primals, tangents
    return jnp.where(real[:, None], x, 0), jnp.where(real[:, None], change, 0)
