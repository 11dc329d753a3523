"""Quantising: a weight matrix in host memory, and activations on the device.

Activations are in FP8 as DeepSeek-V3 has them, with one scale for each token's block of 128.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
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
ROWS_AT_ONCE = 512  # A multiple of every block's height.


class Importance(NamedTuple):
    """What the errors in a matrix's weights cost, by their inputs.

    Attributes:
        weights: How much a squared error counts.
        feedback: For inputs that are correlated: row `i` has the share of input `i`'s error that each later input's
            weight makes up for, as in GPTQ. The whole of a row is then quantised in order.
    """

    weights: Float[np.ndarray, " in"]
    feedback: Float[ArrayLike, "in in"] | None = None


def block_for(format: str, kind: str | None, inputs: int) -> tuple[int, int]:
    """The weights that the quantiser gives one scale. A head is large, and in 8 bits loses nothing by longer groups."""
    usual = FORMATS[format].block
    return (1, max(usual[1], math.gcd(inputs, 128))) if (format, kind) == ("int8", "head") else usual


def quantize(
    matrix: np.ndarray, format: str, importance: Importance | None = None, block: tuple[int, int] | None = None
) -> Packed:
    """`matrix`, packed. It is done a few rows at a time, since fresh memory would cost more than the arithmetic.

    Args:
        block: For an integer format, another than its usual one.
    """
    block = block or FORMATS[format].block
    weights, feedback = importance or Importance(np.ones(matrix.shape[1], np.float32))

    def pack(rows: np.ndarray) -> Packed:
        if format == "fp8":
            return _round_to_fp8(rows)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            if feedback is None or format == "int8":  # In 8 bits, feedback would not repay its time.
                codes, scales = _each_group_alone(rows, weights, format, block[1])
            else:
                codes, scales = jax.device_get(_with_feedback(rows, weights, feedback, format, block[1]))
        return pack_codes(codes, scales, format, block)

    parts = [pack(matrix[start : start + ROWS_AT_ONCE]) for start in range(0, len(matrix), ROWS_AT_ONCE)]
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


def _each_group_alone(rows: np.ndarray, weights: np.ndarray, format: str, width: int) -> list[np.ndarray]:
    """The rows' codes and scales."""
    groups, weights, found = rows.reshape(-1, width), weights.reshape(-1, width), []
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        numbers = np.arange(start, start + _GROUPS_AT_ONCE)  # The last piece goes round to the first groups.
        found.append(_of_groups(groups.take(numbers % len(groups), 0), weights.take(numbers % len(weights), 0), format))
    return [np.concatenate(each)[: len(groups)].reshape(len(rows), -1) for each in zip(*found, strict=True)]


@functools.partial(jax.jit, static_argnums=2)
def _of_groups(
    groups: Float[Array, "groups width"], weights: Float[Array, "groups width"], format: str
) -> tuple[UInt8[Array, "groups width"], Float[Array, " groups"]]:
    groups = groups.astype(jnp.float32)
    scales = _best_scales(_transposed(groups), _transposed(weights), format)
    steps = _rounded(groups * lax.optimization_barrier(_inverses(scales))[:, None], format)
    return _as_codes(steps, format), scales.astype(jnp.bfloat16)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _with_feedback(
    rows: Float[Array, "rows in"],
    weights: Float[Array, " in"],
    feedback: Float[Array, "in in"],
    format: str,
    width: int,
) -> tuple[UInt8[Array, "rows in"], Float[Array, "rows groups"]]:
    """The rows' codes and scales. Each weight is rounded after it has made up for the errors of those before it."""
    inputs = rows.shape[1]

    def one_group(errors: Array, given: tuple[Array, Array, Array]) -> tuple[Array, Any]:
        start, values, own_weights = given
        incoming = lax.dynamic_slice_in_dim(feedback, start, width, 1)
        values -= jnp.einsum("iw,ir->wr", incoming, errors, precision="highest")
        within = lax.dynamic_slice_in_dim(incoming, start, width)
        scales = _best_scales(values, own_weights[:, None], format)
        inverses = _inverses(scales)

        def one_input(i: Array, values: Array) -> Array:
            error = values[i] - _rounded(values[i] * inverses, format) * scales
            return values - within[i, :, None] * lax.optimization_barrier(error)

        values = lax.fori_loop(0, width, one_input, values)
        steps = _rounded(values * inverses, format)
        return lax.dynamic_update_slice_in_dim(errors, values - steps * scales, start, 0), (steps, scales)

    columns = _transposed(rows.astype(jnp.float32))
    groups = jnp.arange(0, inputs, width), columns.reshape(-1, width, len(rows)), weights.reshape(-1, width)
    steps, scales = lax.scan(one_group, jnp.zeros_like(columns), groups)[1]
    return _as_codes(steps.reshape(inputs, -1).T, format), scales.T.astype(jnp.bfloat16)


def _best_scales(values: Float[Array, "width groups"], weights: Array, format: str) -> Float[Array, " groups"]:
    """Each group's scale, for the least weighted sum of squared errors. It is exact in bfloat16, and keeps any NaN.

    A scale may be negative. So the code that has no opposite, such as -8, goes to the side that needs it.
    """
    highest, lowest = functools.reduce(jnp.maximum, values), functools.reduce(jnp.minimum, values)
    # Without the barriers, XLA would repeat one stage's work in each turn of the next.
    peaks = lax.optimization_barrier(jnp.where(highest > -lowest, highest, lowest))
    steps = jnp.array(_STEPS_TO_THE_PEAK[format], jnp.float32)[:, None]
    tried = lax.reduce_precision(-peaks / steps, exponent_bits=8, mantissa_bits=7)
    inverses = lax.optimization_barrier(_inverses(tried))
    squares = sum(
        weight * jnp.square(value * inverses - _rounded(value * inverses, format))
        for value, weight in zip(values, weights, strict=True)
    )
    errors = lax.optimization_barrier(squares) * jnp.square(tried * _inverses(peaks))  # In peaks, so none underflows.
    return jnp.take_along_axis(tried, errors.argmin(0)[None], 0)[0]


def _transposed(x: Array) -> Array:
    """`x.T`, laid out so in memory. A CPU's vector then holds one weight of many groups."""
    return lax.optimization_barrier(x.T.ravel()).reshape(-1, len(x))


def _inverses(scales: Array) -> Array:
    return jnp.where(scales == 0, 0, 1 / scales)  # 0 is a group of zeros.


def _rounded(in_steps: Array, format: str) -> Array:
    middle = 2 ** (FORMATS[format].bits - 1)
    return jnp.clip(lax.round(in_steps, lax.RoundingMethod.TO_NEAREST_EVEN), -middle, middle - 1)


def _as_codes(steps: Array, format: str) -> Array:
    return (steps + 2 ** (FORMATS[format].bits - 1)).astype(jnp.uint8)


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
