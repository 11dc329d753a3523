"""Quantising: a weight matrix in host memory, and activations on the device.

Activations are in FP8 as DeepSeek-V3 has them, with one scale for each token's block of 128.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt8

from moe_jax.errors import MoEJaxError
from moe_jax.quant.packed import FORMATS, Packed, pack_codes

BLOCK = 128
LARGEST_CODE = 448.0
SMALLEST_PEAK = 1e-10  # A block of zeros still needs a scale to divide by.
# For each value of `quantize`, the format of each kind of weight that it packs. Every token passes through the weights
# that are not routed experts. They are few, and in 4 bits they would cause four fifths of the error.
QUANTIZERS = {
    "fp8": {"experts": "fp8", "dense": "fp8"},
    "int4": {"experts": "int4"},
    "int4-all": {"experts": "int4", "dense": "int8", "head": "int8"},
    "int8": {"experts": "int8", "dense": "int8", "head": "int8"},
}
# The scales that are tried for a group: each gives its weight of largest magnitude minus this many steps. More steps
# than the format has clip that weight, and round the others more finely. The whole numbers find the scale of a group
# that was packed before, and the neighbours of 7 do so even if its values were then rounded to bfloat16.
_STEPS_TO_THE_PEAK = {
    "int4": (8, 7, 6.986, 7.014, 6.7, 6.85, 7.15, 7.3, 7.45, 7.6, 7.73, 7.86, 8.15, 8.3, 8.45, 8.6, 8.8, 9, 9.3, 9.7),
    "int8": (128, 127, 126, 125, 124),
}
# The search has one shape, so it is compiled once, and no layout changes its results. With a power of two, the rows
# that it reads side by side would share a set of the CPU's cache, and it would take twice as long.
_GROUPS_AT_ONCE = 4112
_ROWS_AT_ONCE = 512  # A multiple of every block's height.


def quantize(matrix: np.ndarray, format: str, importance: np.ndarray | None = None) -> Packed:
    """`matrix`, packed. It is done a few rows at a time, since fresh memory would cost more than the arithmetic.

    Args:
        importance: For an integer format, how much a squared error counts in each input's weights. By default, equally.
    """
    if format == "fp8":
        pack = _round_to_fp8
    else:
        weights = np.ones(matrix.shape[1], np.float32) if importance is None else importance
        pack = functools.partial(_search_integers, format=format, importance=weights)
    parts = [pack(matrix[start : start + _ROWS_AT_ONCE]) for start in range(0, len(matrix), _ROWS_AT_ONCE)]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def _round_to_fp8(rows: np.ndarray) -> Packed:
    (height, width), (outputs, inputs) = FORMATS["fp8"].block, rows.shape
    padded = np.zeros((outputs + -outputs % height, inputs + -inputs % width), np.float32)
    blocks, values = padded.reshape(len(padded) // height, height, -1, width), padded[:outputs, :inputs]
    values[...] = rows
    # Magnitudes order like their bits, with NaN at the top, and NumPy compares integers faster.
    scales = np.abs(blocks, out=blocks).view(np.int32).max((1, 3)).view(np.float32) / LARGEST_CODE
    values[...] = rows
    blocks /= np.where(scales == 0, 1, scales)[:, None, :, None]  # 0 is a block of zeros.
    # The cast alone would overflow to NaN.
    codes = values.clip(-LARGEST_CODE, LARGEST_CODE, out=values).astype(jnp.float8_e4m3fn)
    return pack_codes(codes.view(np.uint8), scales, "fp8", (height, width))


def _search_integers(rows: np.ndarray, format: str, importance: np.ndarray) -> Packed:
    block = FORMATS[format].block
    groups, importance = rows.reshape(-1, block[1]), importance.reshape(-1, block[1])
    count, found = len(groups), []
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        for start in range(0, count, _GROUPS_AT_ONCE):
            numbers = np.arange(start, start + _GROUPS_AT_ONCE)  # The last piece goes round to the first groups.
            values, weights = groups.take(numbers % count, 0), importance.take(numbers % len(importance), 0)
            found.append(_best_scales(values, weights, format))
    codes, scales = (np.concatenate(each)[:count].reshape(len(rows), -1) for each in zip(*found, strict=True))
    return pack_codes(codes, scales, format, block)


@functools.partial(jax.jit, static_argnums=2)
def _best_scales(
    groups: Float[Array, "groups width"], importance: Float[Array, "groups width"], format: str
) -> tuple[UInt8[Array, "groups width"], Float[Array, " groups"]]:
    """Each group's codes and scale, for the least weighted sum of squared errors. A scale keeps any NaN.

    A scale may be negative. So the code that has no opposite, such as -8, goes to the side that needs it.
    """
    # Transposed, a vector holds one weight of many groups. Without the barriers XLA would undo that, or repeat work.
    groups = groups.astype(jnp.float32)
    values, importance = (lax.optimization_barrier(x.T.ravel()).reshape(-1, len(x)) for x in (groups, importance))
    middle = 2 ** (FORMATS[format].bits - 1)
    highest, lowest = functools.reduce(jnp.maximum, values), functools.reduce(jnp.minimum, values)
    peaks = lax.optimization_barrier(jnp.where(highest > -lowest, highest, lowest))
    peaks_or_one = jnp.where(peaks == 0, 1, peaks)

    def rounded(in_steps: Array) -> Array:
        return jnp.clip(lax.round(in_steps, lax.RoundingMethod.TO_NEAREST_EVEN), -middle, middle - 1)

    steps = jnp.array(_STEPS_TO_THE_PEAK[format], jnp.float32)[:, None]
    tried = lax.reduce_precision(-peaks_or_one / steps, exponent_bits=8, mantissa_bits=7)  # As bfloat16 holds them.
    inverses = lax.optimization_barrier(1 / tried)
    squares = sum(
        weight * jnp.square(value * inverses - rounded(value * inverses))
        for value, weight in zip(values, importance, strict=True)
    )
    errors = lax.optimization_barrier(squares) * jnp.square(tried / peaks_or_one)  # In peaks, so none underflows.
    scales = jnp.take_along_axis(tried, errors.argmin(0)[None], 0)[0]
    codes = rounded(groups * lax.optimization_barrier(1 / scales)[:, None]) + middle
    return codes.astype(jnp.uint8), jnp.where(peaks == 0, 0, scales).astype(jnp.bfloat16)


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
