"""Rearranging a packed weight's codes and scales for a file, with no change to its values."""

import dataclasses

import jax
import numpy as np

from moe_jax.checkpoint.reading.codes import fields_of
from moe_jax.checkpoint.reading.views import rows_of_part
from moe_jax.quant.packed import FORMATS, Packed, reblocked

type Tensors = dict[str, np.ndarray]


def without_padding(table: Packed, size: int) -> Packed:
    return table.changed(lambda words: words[:size], lambda scales: scales[: -(-size // table.block[0])])


def fused(halves: dict[str, Packed]) -> Packed:
    """One stack from its two parts, with a scale for each row, since a block would hold rows of both."""

    def joined(*arrays: np.ndarray) -> np.ndarray:
        experts, half, columns = arrays[0].shape
        whole = np.empty((experts, 2 * half, columns), arrays[0].dtype)
        for part, values in zip(halves, arrays, strict=True):
            whole[:, rows_of_part(part, half)] = values
        return whole

    return jax.tree.map(joined, *(reblocked(half, (1, half.block[1])) for half in halves.values()))


def with_exact_products(expert: Packed, is_first: bool) -> Packed:
    """With scales of a type that holds each one times any code, since transformers multiplies them in that type.

    It then keeps and runs all the experts in the type of the first, so that one's is always float32.
    """
    format = FORMATS[expert.format]
    if not format.is_integer:
        return expert
    scales, largest = expert.scales.astype(np.float32), 2 ** (format.bits - (expert.offsets is None))
    with np.errstate(over="ignore"):  # The largest odd code needs the most digits, and the next the most range.
        products = (scales * code for code in (1, largest - 1, largest))
        fits = not is_first and all(np.array_equal(values.astype(np.float16), values) for values in products)
    return dataclasses.replace(expert, scales=scales.astype(np.float16) if fits else scales)


def integer_parts(weight: Packed, in_bytes: bool) -> Tensors:
    """A matrix's tensors, by the endings of their names. Codes are signed in bytes, and unsigned in words."""
    format, inputs, parts = FORMATS[weight.format], np.arange(weight.shape[1]), {"_scale": weight.scales}
    middle = np.uint8(2 ** (format.bits - 1))
    if weight.order is not None:
        inputs = np.argsort(weight.order[0])  # The column of each.
        parts["_g_idx"] = (inputs // weight.block[1]).astype(np.int32)
    if weight.offsets is not None:
        zeros = weight.offsets
        parts["_zero_point"] = (zeros - middle).view(np.int8) if in_bytes else _stream(zeros.T, format.bits).T
    if not in_bytes:
        parts["_shape"] = np.array(weight.shape, np.int64)
        if weight.order is None and not format.high_bits:
            return parts | {"_packed": weight.words}
    codes = fields_of(weight.words, format.bits - format.high_bits, inputs)
    if format.high_bits:
        codes |= fields_of(weight.high_words, format.high_bits, inputs) << 4
    return parts | ({"": (codes - middle).view(np.int8)} if in_bytes else {"_packed": _stream(codes, format.bits)})


def _stream(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each row's codes end to end in int32 words, with the lowest bits first."""
    each_bit = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(len(codes), -1)
    stream = np.packbits(each_bit, axis=-1, bitorder="little")
    return np.ascontiguousarray(np.pad(stream, [(0, 0), (0, -stream.shape[1] % 4)])).view(np.int32)
