"""Quantising by rounding to the nearest code: a weight matrix on the host, and activations on the device.

Activations are in FP8 as DeepSeek-V3 has them, with one scale for each token's block of 128.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from moe_jax.errors import MoEJaxError
from moe_jax.quant.packed import FORMATS, Packed

BLOCK = 128
LARGEST_CODE = 448.0
SMALLEST_PEAK = 1e-10  # A block of zeros still needs a scale to divide by.
# For each value of `quantize`, the format of each kind of weight that it packs.
QUANTIZERS = {
    "fp8": {"experts": "fp8", "dense": "fp8"},
    "int4": {"experts": "int4"},
    "int4-all": {"experts": "int4", "dense": "int4", "head": "int4"},
}
_LARGEST_CODE = {"fp8": LARGEST_CODE, "int4": 7.5}  # INT4 runs from -8 to 7.
_ROWS_AT_ONCE = 512  # A multiple of every block's height.


def quantize(matrix: np.ndarray, format: str) -> Packed:
    """`matrix`, packed. It is done a few rows at a time, since fresh memory would cost more than the arithmetic."""
    starts = range(0, len(matrix), _ROWS_AT_ONCE)
    codes, scales = zip(*(_codes_and_scales(matrix[i : i + _ROWS_AT_ONCE], format) for i in starts), strict=True)
    return Packed(np.concatenate(codes).view(np.int32), np.concatenate(scales), format, FORMATS[format].block)


def _codes_and_scales(rows: np.ndarray, format: str) -> tuple[np.ndarray, np.ndarray]:
    (height, width), (outputs, inputs) = FORMATS[format].block, rows.shape
    padded = np.zeros((outputs + -outputs % height, inputs + -inputs % width), np.float32)
    blocks, values = padded.reshape(len(padded) // height, height, -1, width), padded[:outputs, :inputs]
    values[...] = rows
    # Magnitudes order like their bits, with NaN at the top, and NumPy compares integers faster.
    peaks = np.abs(blocks, out=blocks).view(np.int32).max((1, 3)).view(np.float32)
    largest = _LARGEST_CODE[format]
    scales = (peaks / largest).astype(FORMATS[format].scale_dtype)
    values[...] = rows
    blocks /= np.where(scales == 0, 1, scales.astype(np.float32))[:, None, :, None]  # 0 is a block of zeros.
    if format == "fp8":  # The cast alone would overflow to NaN.
        return values.clip(-largest, largest, out=values).astype(jnp.float8_e4m3fn), scales
    values[np.isnan(values)] = 0  # The scale keeps any NaN.
    nibbles = (np.rint(values, out=values).clip(-8, 7, out=values).astype(np.int8) + 8).view(np.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales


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
