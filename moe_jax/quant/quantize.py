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


def quantize(matrix: np.ndarray, format: str) -> Packed:
    (height, width), (outputs, inputs) = FORMATS[format].block, matrix.shape
    padded = np.pad(matrix.astype(np.float32), [(0, -outputs % height), (0, -inputs % width)])
    blocks = padded.reshape(len(padded) // height, height, -1, width)
    largest = _LARGEST_CODE[format]
    scales = (np.abs(blocks).max((1, 3)) / largest).astype(FORMATS[format].scale_dtype)
    divisors = np.where(scales == 0, 1, scales.astype(np.float32))  # A block of zeros.
    scaled = (blocks / divisors[:, None, :, None]).reshape(padded.shape)[:outputs, :inputs]
    if format == "fp8":
        codes = np.clip(scaled, -largest, largest).astype(jnp.float8_e4m3fn)  # The cast would overflow to NaN.
    else:
        nibbles = (np.clip(np.rint(np.nan_to_num(scaled)), -8, 7) + 8).astype(np.uint8)  # The scale keeps any NaN.
        codes = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return Packed(np.ascontiguousarray(codes).view(np.int32), scales, format, (height, width))
