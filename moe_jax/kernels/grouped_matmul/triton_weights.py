"""How Triton's matmuls read a block of weights in any storage. Packed ones are expanded in registers."""

import dataclasses
import math
from typing import Self

import jax
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels.triton_calls import Pointer, decode_fp8, from_float16_bits, load_rows
from moe_jax.quant.packed import FORMATS, IQ4_LEVELS, Matrix, Packed, Storage

_LONGEST_SPAN = 32  # With one scale in a row of a step, Triton gives each thread a whole row, and spills.
_IQ4_WORDS = tl.constexpr(tuple(np.array(IQ4_LEVELS, np.int8).view(np.int32).tolist()))


@dataclasses.dataclass(frozen=True)
class StackLayout:
    """How a stack of matrices lies in memory, and how many of its inputs a kernel loads at once.

    Attributes:
        bits: Of a packed code, and 0 for plain weights.
        offsets: The name of their type, if there are any.
        span: The most of those inputs that always share a scale.
        overall_scales: How many times each matrix's overall scale is repeated.
    """

    outputs: int
    inputs: int
    at_once: int
    format: str = ""
    bits: int = 0
    high_bits: int = 0
    offsets: str = ""
    block_height: int = 1
    block_width: int = 1
    span: int = 1
    overall_scales: int = 0

    @classmethod
    def of(cls, weight: Matrix, at_once: int) -> Self:
        _, outputs, inputs = weight.shape
        if not isinstance(weight, Packed):
            return cls(outputs, inputs, at_once)
        format, (height, width) = FORMATS[weight.format], weight.block
        codes = weight.format, format.bits, format.high_bits, Storage.of(weight).offsets or ""
        span = math.gcd(at_once, _LONGEST_SPAN, width if width < inputs else 0)
        repeats = 0 if weight.overall_scale is None else math.prod(weight.overall_scale.shape[1:])
        return cls(outputs, inputs, at_once, *codes, height, width, span, repeats)


def arrays_of(weight: Matrix) -> tuple[Array, ...]:
    """Plain weights alone. Or words and scales, then any overall scale or high words, and last any offsets."""
    return tuple(jax.tree.leaves(weight))


@triton.jit
def _load_fields(
    array: Pointer, bits: tl.constexpr, stored: tl.constexpr, rows: tl.tensor, valid: tl.tensor, start: tl.tensor
) -> tl.tensor:
    """Each input's `bits` from an array of words, as `[rows, spans, inputs in a span]`."""
    per_word: tl.constexpr = 32 // bits
    used: tl.constexpr = per_word if per_word <= stored.at_once else stored.at_once
    word = start // per_word + tl.arange(0, stored.at_once // used)
    words = load_rows(array, rows, valid, word, stored.inputs // per_word)
    if used < per_word:
        words >>= start % per_word * bits
    fields = words[:, :, None] >> (bits * tl.arange(0, used))[None, None, :] & 2**bits - 1
    return tl.reshape(fields, [rows.shape[0], stored.at_once // stored.span, stored.span])


@triton.jit
def _decode_iq4(codes: tl.tensor) -> tl.tensor:
    """A code picks one of four words, and then one of that word's signed bytes."""
    is_odd = codes & 4 != 0
    lower, upper = tl.where(is_odd, _IQ4_WORDS[1], _IQ4_WORDS[0]), tl.where(is_odd, _IQ4_WORDS[3], _IQ4_WORDS[2])
    return (tl.where(codes < 8, lower, upper) << 24 - 8 * (codes & 3)) >> 24


@triton.jit
def load_weights(
    arrays: tl.tuple, stored: tl.constexpr, expert: tl.tensor, output: tl.tensor, start: tl.tensor
) -> tl.tensor:
    """Some outputs' weights for the inputs from `start` on, as `quant.packed.expand` gives them."""
    valid, rows = output < stored.outputs, expert * stored.outputs + output
    if stored.bits == 0:
        values = load_rows(arrays[0], rows, valid, start + tl.arange(0, stored.at_once), stored.inputs)
    else:
        codes = _load_fields(arrays[0], stored.bits - stored.high_bits, stored, rows, valid, start)
        if stored.high_bits:
            codes |= _load_fields(arrays[2], stored.high_bits, stored, rows, valid, start) << 4
        blocks_in_a_row: tl.constexpr = triton.cdiv(stored.inputs, stored.block_width)
        block_rows = expert * triton.cdiv(stored.outputs, stored.block_height) + output // stored.block_height
        spans = start // stored.span + tl.arange(0, stored.at_once // stored.span)
        block = spans // triton.cdiv(stored.block_width, stored.span)
        scales = load_rows(arrays[1], block_rows, valid, block, blocks_in_a_row)
        if stored.format == "mxfp4":
            scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        elif stored.format == "nvfp4":
            scales = decode_fp8(scales) * tl.load(arrays[2] + expert * stored.overall_scales)
        scales = scales.to(tl.float32)[:, :, None]
        if stored.offsets != "":
            offsets = load_rows(arrays[len(arrays) - 1], block_rows, valid, block, blocks_in_a_row)[:, :, None]
            if stored.offsets == "uint8":
                values = (codes - offsets.to(tl.int32)).to(tl.float32) * scales
            else:
                values = codes.to(tl.float32) * scales + offsets.to(tl.float32)
        elif stored.format == "fp8":
            values = decode_fp8(codes) * scales
        elif stored.format == "mxfp4" or stored.format == "nvfp4":
            values = from_float16_bits((codes & 8) << 12 | (codes & 7) << 9) * 16384.0 * scales
        elif stored.format == "iq4":
            values = _decode_iq4(codes).to(tl.float32) * scales
        else:
            values = (codes - 2 ** (stored.bits - 1)).to(tl.float32) * scales
        values = tl.reshape(values, [output.shape[0], stored.at_once])
    return values
