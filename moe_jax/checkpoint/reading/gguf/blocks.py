"""ggml's tensor types as the device's storages. Codes are moved and never changed in value.

Where a type has two levels of scale, their product is rounded once to float16.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import jax.numpy as jnp
import numpy as np

from moe_jax.errors import MoEJaxError
from moe_jax.quant.packed import FORMATS, Packed, Storage, pack_codes

# From `[blocks, bytes]`: a byte for each code, the scales, and any offsets. Each is in the order of the inputs.
type Unpacked = tuple[np.ndarray, np.ndarray, np.ndarray | None]

_PLAIN: dict[str, Any] = {"F32": "float32", "F16": "float16", "BF16": jnp.bfloat16, "F64": "float64", "I32": "int32"}


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """ggml's layout of small numbers: a `run` of bytes holds that many in its lowest bits, as many above, and so on."""
    runs = np.ascontiguousarray(data).view(f"u{min(run, 8)}").reshape(len(data), -1, max(run // 8, 1))
    mask = int.from_bytes(bytes([2**bits - 1]) * runs.itemsize)
    fields = np.stack([runs >> shift & mask for shift in range(0, 8, bits)], axis=2)
    return fields.reshape(len(data), -1).view(np.uint8)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _simple(blocks: np.ndarray, *, offset: bool = False, fifth_bit: bool = False) -> Unpacked:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: a scale, any offset, any fifth bits, and the low bits of 32 codes."""
    codes = _fields(blocks[:, -16:], 4, 16)
    if fifth_bit:
        codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
    return codes, _half(blocks, 0), _half(blocks, 2) if offset else None


def _q8_0(blocks: np.ndarray) -> Unpacked:
    return blocks[:, 2:] ^ 128, _half(blocks, 0), None


def _q2_k(blocks: np.ndarray) -> Unpacked:
    both = blocks[:, :16]
    return _fields(blocks[:, 16:80], 2, 32), _half(blocks, 80) * (both & 15), -_half(blocks, 82) * (both >> 4)


def _q4_k(blocks: np.ndarray, *, fifth_bit: bool = False) -> Unpacked:
    codes = _fields(blocks[:, -128:], 4, 32)
    if fifth_bit:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    scales, minimums = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return codes, _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


def _q6_k(blocks: np.ndarray) -> Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), None


def _iq4_xs(blocks: np.ndarray) -> Unpacked:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _fields(blocks[:, 8:], 4, 16), _half(blocks, 0) * (scales.view(np.int8) - 32), None


def _mxfp4(blocks: np.ndarray) -> Unpacked:
    """ggml doubles the values of the codes and halves the scales, so the bits mean what they do in MXFP4 itself."""
    return _fields(blocks[:, 1:], 4, 16), blocks[:, :1], None


def _nvfp4(blocks: np.ndarray) -> Unpacked:
    scales = blocks[:, :4]
    return _fields(blocks[:, 4:], 4, 8), np.where(scales == 0x7F, 0, scales & 0x7F), None


def _swap_scale(blocks: np.ndarray, start: int | None) -> tuple[np.ndarray, np.ndarray]:
    """A copy of the blocks with 8 for their float16 scales, and those scales. `start` is None for IQ1_M."""
    blocks, eight = blocks.copy(), np.array([8], np.float16)
    if start is not None:
        scales = _half(blocks, start)
        blocks[:, start : start + 2] = eight.view(np.uint8)
        return blocks, scales
    words, shifts = blocks[:, -8:].view(np.uint16), np.arange(0, 16, 4, dtype=np.uint16)  # A quarter atop each.
    scales = np.bitwise_or.reduce(words >> 12 << shifts, axis=1, keepdims=True).view(np.float16)
    words[:] = words & 0xFFF | eight.view(np.uint16) >> shifts << 12
    return blocks, scales.astype(np.float32)


def _multiples(kind: str, scale_start: int | None, bits: int, width: int, blocks: np.ndarray) -> Unpacked:
    """Any type whose weights are whole eighths of their block's scale, by way of the package's decoder.

    With a scale of 8 the decoder gives integers. What a group of them has in common joins the scale.
    """
    blocks, scales = _swap_scale(blocks, scale_start)
    integers = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[kind]).reshape(-1, width)
    common = np.gcd.reduce(integers.astype(np.int16), axis=1, keepdims=True)
    codes = integers / np.maximum(common, 1) + 2 ** (bits - 1)
    return codes.astype(np.uint8), scales / 8 * common.reshape(len(blocks), -1), None


class Type(NamedTuple):
    storage: Storage
    unpack: Callable[[np.ndarray], Unpacked] | None = None  # None for plain numbers.


def _integers(bits: int, width: int = 32, *, offsets: bool = False) -> Storage:
    return Storage(f"int{bits}", (1, width), "float16", "float16" if offsets else None)


# The types that have no storage of their own size. For each: where a block's scale is, and its bits and group here.
_NARROW = {
    "Q3_K": (108, 4, 16),
    "IQ3_S": (0, 5, 32),
    "IQ3_XXS": (0, 6, 32),
    "IQ2_S": (0, 8, 16),
    "IQ2_XS": (0, 8, 16),
    "IQ2_XXS": (0, 8, 32),
    "IQ1_M": (None, 5, 16),
    "IQ1_S": (0, 5, 32),
    "TQ2_0": (64, 4, 32),
    "TQ1_0": (52, 4, 32),
}
WIDENED = {"Q2_K", *_NARROW}
TYPES = {
    **{kind: Type(Storage(np.dtype(dtype).name)) for kind, dtype in _PLAIN.items()},
    "Q8_0": Type(_integers(8), _q8_0),
    "Q6_K": Type(_integers(6, 16), _q6_k),
    "Q5_K": Type(_integers(5, offsets=True), functools.partial(_q4_k, fifth_bit=True)),
    "Q5_1": Type(_integers(5, offsets=True), functools.partial(_simple, offset=True, fifth_bit=True)),
    "Q5_0": Type(_integers(5), functools.partial(_simple, fifth_bit=True)),
    "Q4_K": Type(_integers(4, offsets=True), _q4_k),
    "Q4_1": Type(_integers(4, offsets=True), functools.partial(_simple, offset=True)),
    "Q4_0": Type(_integers(4), _simple),
    "IQ4_NL": Type(Storage.usual("iq4"), _simple),
    "IQ4_XS": Type(Storage.usual("iq4"), _iq4_xs),
    "MXFP4": Type(Storage.usual("mxfp4"), _mxfp4),
    "NVFP4": Type(Storage.usual("nvfp4"), _nvfp4),
    "Q2_K": Type(_integers(4, 16, offsets=True), _q2_k),
    **{kind: Type(_integers(*how[1:]), functools.partial(_multiples, kind, *how)) for kind, how in _NARROW.items()},
}


def decode(kind: str, rows: np.ndarray) -> np.ndarray:
    """The values that some bytes of a tensor hold, as one vector of float32. It uses only NumPy."""
    if kind in _PLAIN:
        return rows.ravel().view(_PLAIN[kind]).astype(np.float32)
    return gguf.dequantize(rows.reshape(1, -1), gguf.GGMLQuantizationType[kind])[0]  # It loops over rows in Python.


def convert(kind: str, rows: np.ndarray, overall_scale: float = 1) -> np.ndarray | Packed:
    """Rows of a tensor in their storage, from their bytes."""
    storage, unpack = TYPES[kind]
    if unpack is None or storage.block is None:
        return rows.view(_PLAIN[kind])

    def by_row(numbers: np.ndarray) -> np.ndarray:
        rounded = numbers.astype(storage.scale_dtype).reshape(len(rows), -1)
        if rounded.dtype == np.float16 and (rounded.view(np.uint16) & 0x7FFF).max() >= 0x7C00:
            raise MoEJaxError("It has a scale that is NaN or beyond float16, so it is damaged. Download it again.")
        return rounded

    with np.errstate(over="ignore", invalid="ignore"):
        codes, scales, offsets = unpack(rows.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]))
        scales, others = by_row(scales), {} if offsets is None else {"offsets": by_row(offsets)}
    if FORMATS[storage.format].has_overall_scale:
        if not 0 <= overall_scale <= 1e30:
            raise MoEJaxError(f"Its overall scale is {overall_scale:g}, so it is damaged. Download it again.")
        others["overall_scale"] = np.full((1, 1), overall_scale, np.float32)
    return pack_codes(codes.reshape(len(rows), -1), scales, storage.format, storage.block, **others)
