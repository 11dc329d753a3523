"""Activations in FP8, as DeepSeek-V3 has them: one scale for each token's block of 128."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.errors import MoEJaxError
from moe_jax.quant.packed import Packed

BLOCK = 128
LARGEST_CODE = 448.0
SMALLEST_PEAK = 1e-10  # A block of zeros still needs a scale to divide by.


def quantize_rows(x: Float[Array, "rows width"]) -> Packed:
    """`x` in FP8, with a scale for each block of a row. A row's last block may be partial."""
    rows, width = x.shape
    if width % 4:
        raise MoEJaxError(f"activations='fp8' packs values in fours, so it cannot take a width of {width}.")
    count = -(-width // BLOCK)
    blocks = jnp.pad(x, [(0, 0), (0, -width % BLOCK)]).reshape(rows, count, BLOCK).astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(blocks).max(-1), SMALLEST_PEAK) * (1 / LARGEST_CODE)
    # The cast alone would overflow to NaN.
    codes = jnp.clip(blocks / scales[..., None], -LARGEST_CODE, LARGEST_CODE).astype(jnp.float8_e4m3fn)
    fours = codes.reshape(rows, count * BLOCK)[:, :width].reshape(rows, width // 4, 4)
    return as_packed(lax.bitcast_convert_type(fours, jnp.int32), scales)


def as_packed(words: Array, scales: Array) -> Packed:
    return Packed(words, scales, "fp8", (1, BLOCK))


def fp8_bytes(width: int) -> int:
    """The bytes of one row in FP8, with its scales."""
    return width + 4 * -(-width // BLOCK)
