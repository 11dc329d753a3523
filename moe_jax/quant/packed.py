"""`Packed`: a matrix, or a stack of them, as codes in int32 words and a scale for each block of codes.

The formats are small floats (FP8, MXFP4 and NVFP4), a table of 16 levels (`iq4`), and one family of integers of 4, 5, 6
or 8 bits. GGUF's, GPTQ's, AWQ's and compressed-tensors' integers are all members of that family.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

# The values of `iq4`'s codes: those of GGUF's IQ4_NL and IQ4_XS.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _through_float16(bits: Array, factor: float) -> Array:
    """Decode a small float from its bits placed in a float16. Subnormals survive; `factor` fixes the exponent's bias.

    GPUs before Ada have no FP8 cast, and none before Blackwell has one for FP4.
    """
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32) * factor


def _fp8(codes: Array) -> Array:
    return _through_float16((codes & 128) << 8 | (codes & 127) << 7, 2.0**8)


def _fp4(codes: Array) -> Array:
    return _through_float16((codes & 8) << 12 | (codes & 7) << 9, 2.0**14)


def _iq4(codes: Array) -> Array:
    return jnp.array(IQ4_LEVELS, jnp.float32).at[codes].get(mode="promise_in_bounds")


def _power_of_two(exponents: Array) -> Array:
    return lax.bitcast_convert_type(exponents << 23, jnp.float32)


class Format(NamedTuple):
    """A quantisation format: the width of its codes, their usual blocks and scales, and how both are decoded."""

    bits: int
    block: tuple[int, int]  # The outputs and inputs that share a scale.
    scale_dtype: DTypeLike
    spread: float  # The root mean square of its codes' values.
    decode: Callable[[Array], Array] | None = None  # None for integers.
    decode_scale: Callable[[Array], Array] | None = None  # For scales that are kept as bytes.
    has_overall_scale: bool = False

    @property
    def is_integer(self) -> bool:
        return self.decode is None

    @property
    def high_bits(self) -> int:
        """The bits of a code that are kept apart from its low four, so that no code straddles two words."""
        return self.bits % 4

    @property
    def per_word(self) -> int:
        return 32 // (self.bits - self.high_bits)

    @property
    def whole_words(self) -> int:
        """The fewest inputs that fill whole words, of the high bits too."""
        return 32 // self.high_bits if self.high_bits else self.per_word


FORMATS = {
    "fp8": Format(8, (128, 128), jnp.float32, 100, _fp8),
    "mxfp4": Format(4, (1, 32), jnp.uint8, 2.9, _fp4, _power_of_two),
    "nvfp4": Format(4, (1, 16), jnp.uint8, 2.9, _fp4, _fp8, has_overall_scale=True),
    "iq4": Format(4, (1, 32), jnp.float16, 68, _iq4),
    **{f"int{bits}": Format(bits, (1, 32), jnp.bfloat16, 2**bits / 12**0.5) for bits in (4, 5, 6, 8)},
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A quantised matrix or stack. Codes run along the inputs, lowest bits first, and edge blocks may be partial.

    An integer code is unsigned. Its value depends on the type of `offsets`:

        none        scale * (code - 2^(bits - 1))
        uint8       scale * (code - offset), for a zero point
        a float     scale * code + offset

    All the arrays take the same sharding. So what a whole matrix shares is repeated for each of its shards.

    Attributes:
        words: int32 `[..., out, in / per_word]`. Of 5- and 6-bit codes, only the low four bits.
        scales: `[..., out / block[0], in / block[1]]`, as floats; or as uint8, MXFP4's exponents or NVFP4's FP8 codes.
        overall_scale: NVFP4's scale of the matrix: float32 `[..., shards of out, shards of in]`.
        high_words: int32 `[..., out, in * high_bits / 32]`: the other bits of 5- and 6-bit codes.
        offsets: In the shape of `scales`.
        order: For GPTQ's reordered groups, int32 `[..., shards of out, in]`: the input that each column is for.
            No kernel reads it. Its caller puts the activations in this order.
    """

    words: Any
    scales: Any
    format: str = dataclasses.field(metadata={"static": True})
    block: tuple[int, int] = dataclasses.field(metadata={"static": True})
    overall_scale: Any = None
    high_words: Any = None
    offsets: Any = None
    order: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.words.shape[-1] * FORMATS[self.format].per_word)

    def __len__(self) -> int:
        return self.words.shape[0]

    def __getitem__(self, index: Any) -> "Packed":
        """Index the leading axis of a stack."""
        return jax.tree.map(lambda array: array[index], self)

    def changed(
        self, codes: Callable[[Any], Any], scales: Callable[[Any], Any], block: tuple[int, int] | None = None
    ) -> "Packed":
        """With `codes` applied to the words of both kinds, and `scales` to the scales and offsets."""
        arrays = {"words": codes, "high_words": codes, "scales": scales, "offsets": scales}
        changes = {name: jax.tree.map(change, getattr(self, name)) for name, change in arrays.items()}
        return dataclasses.replace(self, block=block or self.block, **changes)

    def sharded_like(self, other: "Packed") -> "Packed":
        """The same values, with what a whole matrix shares repeated for as many shards as `other` has."""
        overall_scale, order = self.overall_scale, self.order
        if overall_scale is not None:
            rows, columns = other.overall_scale.shape[-2:]
            overall_scale = overall_scale[..., :1, :1].repeat(rows, -2).repeat(columns, -1)
        if order is not None:
            order = order[..., :1, :].repeat(other.order.shape[-2], -2)
        return dataclasses.replace(self, overall_scale=overall_scale, order=order)


type Matrix = Array | Packed


class Storage(NamedTuple):
    """How a matrix is stored: as a float type, or in a packed format.

    Attributes:
        block: The outputs and inputs that share a scale. None for a float type.
        scales: The name of the scales' type, if it is not the format's usual one.
        offsets: The name of the offsets' type, if there are any.
        reordered: Whether it has an `order`.
    """

    format: str
    block: tuple[int, int] | None = None
    scales: str | None = None
    offsets: str | None = None
    reordered: bool = False

    @classmethod
    def usual(cls, format: str) -> "Storage":
        """A float type, or a packed format with its usual blocks and scales."""
        return cls(format, FORMATS[format].block if format in FORMATS else None)

    @classmethod
    def of(cls, weight: Matrix | np.ndarray) -> "Storage":
        if not isinstance(weight, Packed):
            return cls(weight.dtype.name)
        is_usual = weight.scales.dtype == FORMATS[weight.format].scale_dtype
        scales = None if is_usual else weight.scales.dtype.name
        offsets = None if weight.offsets is None else weight.offsets.dtype.name
        return cls(weight.format, weight.block, scales, offsets, weight.order is not None)

    @property
    def scale_dtype(self) -> np.dtype:
        return jnp.dtype(self.scales or FORMATS[self.format].scale_dtype)

    @property
    def bits(self) -> float:
        """The bits that a weight takes, with its share of the scales and offsets."""
        if self.block is None:
            return 8 * jnp.dtype(self.format).itemsize
        of_a_block = self.scale_dtype.itemsize + (jnp.dtype(self.offsets).itemsize if self.offsets else 0)
        return FORMATS[self.format].bits + 8 * of_a_block / math.prod(self.block)

    def shapes(self, shape: tuple[int, ...], shards: tuple[int, int] = (1, 1)) -> Packed:
        """The shapes of the arrays of a packed matrix or stack, which is cut into so many `shards`."""
        assert self.block is not None
        (*stack, outputs, inputs), format, (height, width) = shape, FORMATS[self.format], self.block
        blocks = -(-outputs // height), -(-inputs // width)

        def array(rows: int, columns: int, dtype: Any, is_there: object = True) -> jax.ShapeDtypeStruct | None:
            return jax.ShapeDtypeStruct((*stack, rows, columns), dtype) if is_there else None

        return Packed(
            words=array(outputs, inputs // format.per_word, jnp.int32),
            scales=array(*blocks, self.scale_dtype),
            format=self.format,
            block=self.block,
            overall_scale=array(*shards, jnp.float32, format.has_overall_scale),
            high_words=array(outputs, inputs * format.high_bits // 32, jnp.int32, format.high_bits),
            offsets=array(*blocks, self.offsets, self.offsets),
            order=array(shards[0], inputs, jnp.int32, self.reordered),
        )

    def __str__(self) -> str:
        if self.block is None:
            return self.format
        scales, offsets = self.scales and f"{self.scales}-scales", self.offsets and f"{self.offsets}-offsets"
        details = scales, offsets, self.reordered and "reordered"
        return "-".join([self.format, "in", f"{self.block[0]}x{self.block[1]}", *(part for part in details if part)])


def pack_codes(codes: np.ndarray, scales: np.ndarray, format: str, block: tuple[int, int], **others: Any) -> Packed:
    """A `Packed` on the host, from one uint8 for each code. `others` are its other arrays, such as `offsets`."""
    details = FORMATS[format]
    high_words = _joined(codes >> 4, details.high_bits) if details.high_bits else None
    words = _joined(codes & 15 if details.high_bits else codes, details.bits - details.high_bits)
    return Packed(words, scales, format, block, high_words=high_words, **others)


def _joined(codes: np.ndarray, bits: int) -> np.ndarray:
    """Codes of 1, 2, 4 or 8 bits, from a byte each to int32 words. Each round joins neighbouring bytes."""
    codes = np.ascontiguousarray(codes)
    while bits < 8:
        pairs = codes.view(np.uint16)
        codes, bits = (pairs | pairs >> 8 - bits).astype(np.uint8), 2 * bits
    return codes.view(np.int32)


def codes_of(weight: Packed) -> Any:
    """One int32 for each code, in the order in which they are stored. It takes NumPy's arrays or JAX's."""

    def split(words: Any, bits: int) -> Any:
        fields = words[..., None] >> np.arange(0, 32, bits, dtype=np.int32) & 2**bits - 1
        return fields.reshape(*words.shape[:-1], -1)

    format = FORMATS[weight.format]
    codes = split(weight.words, format.bits - format.high_bits)
    return codes | split(weight.high_words, format.high_bits) << 4 if format.high_bits else codes


def expand(weight: Matrix, dtype: DTypeLike) -> Float[Array, "out in"]:
    """One matrix's values in `dtype`, dequantised if it is packed."""
    if not isinstance(weight, Packed):
        return weight.astype(dtype)
    format, (outputs, inputs), (height, width) = FORMATS[weight.format], weight.shape, weight.block
    width = min(width, inputs)
    padding = -inputs % math.lcm(width, format.whole_words)
    whole = weight.changed(
        lambda words: jnp.pad(words, [(0, 0), (0, padding * words.shape[1] // inputs)]),
        lambda scales: jnp.repeat(scales, height, axis=0)[:outputs, :, None],
    )
    codes = codes_of(whole)[:, : whole.scales.shape[1] * width].reshape(outputs, -1, width)
    scales = format.decode_scale(whole.scales.astype(jnp.int32)) if format.decode_scale else whole.scales
    scales = scales.astype(jnp.float32)
    if weight.overall_scale is not None:
        scales *= weight.overall_scale[0, 0]
    if format.decode:
        values = format.decode(codes) * scales
    elif weight.offsets is None or weight.offsets.dtype == jnp.uint8:
        zeros = 2 ** (format.bits - 1) if weight.offsets is None else whole.offsets.astype(jnp.int32)
        values = (codes - zeros).astype(jnp.float32) * scales
    else:
        values = codes.astype(jnp.float32) * scales + whole.offsets.astype(jnp.float32)
    values = values.reshape(outputs, -1)[:, :inputs].astype(dtype)
    return values if weight.order is None else values[:, jnp.argsort(weight.order[0])]


def reblocked(weight: Packed, block: tuple[int, int]) -> Packed | None:
    """The same values with scales for other blocks, or None if one of those would need two scales."""
    if block == weight.block:
        return weight

    def regridded(values: np.ndarray, old: tuple[int, int], new: tuple[int, int]) -> np.ndarray:
        rows, columns = (np.arange(0, size, to) // of for size, of, to in zip(weight.shape[-2:], old, new, strict=True))
        return values[..., rows, :][..., columns]

    old_sides, new_sides = (np.minimum(sides, weight.shape[-2:]) for sides in (weight.block, block))
    old, new, fine = (tuple(sides.tolist()) for sides in (old_sides, new_sides, np.gcd(old_sides, new_sides)))
    result = weight.changed(lambda words: words, lambda values: regridded(values, old, new), block)
    pairs = [(weight.scales, result.scales), *([] if weight.offsets is None else [(weight.offsets, result.offsets)])]
    is_same = all(np.array_equal(regridded(was, old, fine), regridded(now, new, fine)) for was, now in pairs)
    return result if is_same else None


def without_order(weight: Matrix) -> tuple[Matrix, Int[Array, "... in"] | None]:
    """The matrix or stack as a kernel takes it, and the order in which it then wants its inputs, or None."""
    if not isinstance(weight, Packed) or weight.order is None:
        return weight, None
    return dataclasses.replace(weight, order=None), weight.order[..., 0, :]


def forbidden_code(weight: Packed) -> str | None:
    """A description of any code on the host that the kernels would misread, such as FP8's NaN as 480. Else None."""
    if weight.format == "nvfp4" and weight.scales.max(initial=0) >= 0x7F:
        return "nvfp4's code for NaN" if _has_fp8_nan(weight.scales) else "a negative nvfp4 scale"
    if weight.format == "fp8" and _has_fp8_nan(weight.words):
        return "fp8's code for NaN"
    if weight.format == "mxfp4" and weight.scales.max(initial=0) == 0xFF:
        return "mxfp4's code for NaN"
    return None


def _has_fp8_nan(codes: np.ndarray) -> bool:
    """Whether any byte is FP8's NaN: 0x7F, the largest signed byte, or 0xFF, the largest unsigned."""
    return codes.view(np.int8).max(initial=0) == 0x7F or codes.view(np.uint8).max(initial=0) == 0xFF


def random_packed(key: Array, shape: tuple[int, ...], storage: Storage | str) -> Packed:
    """Random codes and scales, for values with a variance of about one over the number of inputs."""
    storage = Storage.usual(storage) if isinstance(storage, str) else storage
    like, format, inputs = storage.shapes(shape), FORMATS[storage.format], shape[-1]
    words_key, scales_key = jax.random.split(key)
    other_key = jax.random.fold_in(scales_key, 1)

    def random_words(key: Array, shape: tuple[int, ...]) -> Array:
        mask = jnp.uint32(0xFEFEFEFE if storage.format == "fp8" else 0xFFFFFFFF)  # In FP8, all ones would be NaN.
        return lax.bitcast_convert_type(jax.random.bits(key, shape, jnp.uint32) & mask, jnp.int32)

    scales = jax.random.uniform(scales_key, like.scales.shape, jnp.float32, 0.5, 1.5)
    arrays: dict[str, Any] = {"words": random_words(words_key, like.words.shape)}
    if format.has_overall_scale:  # Each matrix divides its scales between the two levels in its own way.
        gain = jax.random.uniform(other_key, like.overall_scale.shape, jnp.float32, 32, 256)
        scales = lax.bitcast_convert_type((scales * gain).astype(jnp.float8_e4m3fn), jnp.uint8)
        arrays["overall_scale"] = 1 / (gain * format.spread * inputs**0.5)
    else:
        scales /= format.spread * inputs**0.5
    if storage.format == "mxfp4":
        scales = jnp.round(jnp.log2(scales)) + 127
    if format.high_bits:
        arrays["high_words"] = random_words(jax.random.fold_in(words_key, 1), like.high_words.shape)
    if storage.offsets:
        zeros = jax.random.uniform(other_key, scales.shape, jnp.float32, 0.375, 0.625) * 2**format.bits
        arrays["offsets"] = (zeros if storage.offsets == "uint8" else -zeros * scales).astype(storage.offsets)
    if storage.reordered:
        arrays["order"] = jnp.argsort(jax.random.bits(jax.random.fold_in(words_key, 2), like.order.shape))
    return dataclasses.replace(like, scales=scales.astype(storage.scale_dtype), **arrays)
