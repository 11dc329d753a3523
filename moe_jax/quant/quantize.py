"""Quantising one matrix on the host, by rounding to the nearest code."""

import jax.numpy as jnp
import numpy as np

from moe_jax.quant.packed import FORMATS, Packed

# For each value of `quantize`, the format of each kind of weight that it packs.
QUANTIZERS = {
    "fp8": {"experts": "fp8", "dense": "fp8"},
    "int4": {"experts": "int4"},
    "int4-all": {"experts": "int4", "dense": "int4", "head": "int4"},
}
_LARGEST_CODE = {"fp8": 448.0, "int4": 7.5}  # INT4 runs from -8 to 7.
_ROWS_AT_ONCE = 512  # A multiple of every block's height.


def quantize(matrix: np.ndarray, format: str) -> Packed:
    """`matrix`, packed. It is done a few rows at a time, since fresh memory would cost more than the arithmetic."""
    starts = range(0, len(matrix), _ROWS_AT_ONCE)
    codes, scales = zip(*(_quantize_rows(matrix[i : i + _ROWS_AT_ONCE], format) for i in starts), strict=True)
    return Packed(np.concatenate(codes).view(np.int32), np.concatenate(scales), format, FORMATS[format].block)


def _quantize_rows(rows: np.ndarray, format: str) -> tuple[np.ndarray, np.ndarray]:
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
