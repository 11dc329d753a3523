"""The types in which pages are stored: the compute type, or FP8 with no scales."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.quant.packed import FORMATS

FP8 = jnp.dtype(jnp.float8_e4m3fn)
FP8_LARGEST = 448.0


def narrow(x: Array, stored: DTypeLike) -> Array:
    """Round to a page's type. FP8 has no infinity, so what is too large is clipped and does not become NaN."""
    return (jnp.clip(x, -FP8_LARGEST, FP8_LARGEST) if stored == FP8 else x).astype(stored)


def widen_bits(x: Array, dtype: DTypeLike) -> Array:
    """A page's values as `dtype`, with integer operations in place of the FP8 cast that an A100 lacks."""
    if x.dtype == FP8:
        x = FORMATS["fp8"].decode(lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int32))
    return x.astype(dtype)


def wraps_in_triton(buffer: Any) -> bool:
    """Up to 4 GiB the Triton lowering counts elements in signed 32 bits, which one-byte elements can outnumber."""
    return buffer.dtype.itemsize == 1 and 2**31 < math.prod(buffer.shape) <= 2**32
