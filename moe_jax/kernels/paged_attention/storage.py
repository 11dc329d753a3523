"""The types in which pages are stored: the compute type, or FP8 with no scales.

An A100 has no FP8 cast, so the Pallas kernels convert with the integer operations of the `_bits` functions.
"""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.quant.packed import FORMATS

FP8 = jnp.dtype(jnp.float8_e4m3fn)
_LARGEST, _SMALLEST_NORMAL = 448.0, 2.0**-6


def narrow(x: Array, stored: DTypeLike) -> Array:
    """Round to a page's type. FP8 has no infinity, so what is too large is clipped and does not become NaN."""
    return (jnp.clip(x, -_LARGEST, _LARGEST) if stored == FP8 else x).astype(stored)


def narrow_bits(x: Array, stored: DTypeLike) -> Array:
    """`narrow`, for any value but NaN."""
    if stored != FP8:
        return x.astype(stored)

    def bits(value: Array) -> Array:
        return lax.bitcast_convert_type(value, jnp.int32)

    wide = x.astype(jnp.float32)
    size = jnp.minimum(jnp.abs(wide), _LARGEST)
    # Drop 20 of the fraction's 23 bits, with ties going to even, and move the exponent's bias from 127 to 7.
    normal = ((bits(size) + (2**19 - 1) + ((bits(size) >> 20) & 1)) >> 20) - (120 << 3)
    # Float32s near 2^14 are 2^-9 apart, as FP8's subnormals are, so adding that much does the rounding.
    subnormal = bits(size + 2.0**14) & 15
    code = jnp.where(size < _SMALLEST_NORMAL, subnormal, normal) | ((bits(wide) >> 24) & 128)
    return lax.bitcast_convert_type(code.astype(jnp.uint8), FP8)


def widen_bits(x: Array, dtype: DTypeLike) -> Array:
    """A page's values as `dtype`."""
    if x.dtype == FP8:
        x = FORMATS["fp8"].decode(lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int32))
    return x.astype(dtype)


def offsets_obstacle(rows: int, fields: Iterable[tuple[int, str]]) -> str | None:
    """Why the Triton lowering cannot address a cache, given the values in a row of each field and their type.

    Up to 4 GiB it counts an array's elements in signed 32 bits, which one-byte elements can outnumber.
    """
    for width, stored in fields:
        if stored == FP8.name and 2**31 < rows * width <= 2**32:
            return (
                f"one layer's FP8 cache has an array of {rows * width / 2**30:.1f} GiB, and offsets overflow between "
                "2 and 4 GiB, so give kv_cache a smaller or a larger size"
            )
    return None
