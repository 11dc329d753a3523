"""`Packed`: a matrix, or a stack of them, as codes in int32 words and a scale for each block of codes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int


def _through_float16(bits: Array, factor: float) -> Array:
    """Decode a small float from its bits placed in a float16. Subnormals survive; `factor` fixes the exponent's bias.

    GPUs before Ada have no FP8 cast, and none before Blackwell has one for FP4.
    """
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32) * factor


def _fp8(codes: Array) -> Array:
    return _through_float16((codes & 128) << 8 | (codes & 127) << 7, 2.0**8)


def _fp4(codes: Array) -> Array:
    return _through_float16((codes & 8) << 12 | (codes & 7) << 9, 2.0**14)


def _power_of_two(exponents: Array) -> Array:
    return lax.bitcast_convert_type(exponents << 23, jnp.float32)


class Format(NamedTuple):
    """A quantisation format: the width of its codes, their blocks, and how codes and scales are decoded."""

    bits: int
    block: tuple[int, int]  # The outputs and inputs that share a scale, as published.
    scale_dtype: DTypeLike
    decode: Callable[[Array], Array]
    spread: float  # The root mean square of its codes' values.
    decode_scale: Callable[[Array], Array] | None = None  # For scales that are kept as bytes.
    has_overall_scale: bool = False

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def group(self) -> int:
        """How many consecutive inputs must stay in one shard. FP8's large blocks may be cut anywhere between words."""
        return self.block[1] if self.block[0] == 1 else self.per_word


FORMATS = {
    "fp8": Format(8, (128, 128), jnp.float32, _fp8, 100),
    "mxfp4": Format(4, (1, 32), jnp.uint8, _fp4, 2.9, _power_of_two),
    "nvfp4": Format(4, (1, 16), jnp.uint8, _fp4, 2.9, _fp8, has_overall_scale=True),
    "int4": Format(4, (1, 32), jnp.bfloat16, lambda c: (c - 8).astype(jnp.float32), 4.6),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A quantised matrix or stack. Codes run along the inputs, lowest bits first, and edge blocks may be partial.

    NVFP4 also has one `overall_scale` for each matrix. It is repeated for each shard of the matrix, so that all three
    arrays take the same sharding.
    """

    words: Any  # int32 [..., out, in / per_word]
    scales: Any  # [..., out / block[0], in / block[1]]; as uint8, MXFP4's exponents or NVFP4's FP8 codes.
    format: str = dataclasses.field(metadata={"static": True})
    block: tuple[int, int] = dataclasses.field(metadata={"static": True})
    overall_scale: Any = None  # float32 [..., shards of out, shards of in]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.words.shape[-1] * FORMATS[self.format].per_word)

    def __len__(self) -> int:
        return self.words.shape[0]

    def __getitem__(self, index: Any) -> "Packed":
        """Index the leading axis of a stack."""
        return jax.tree.map(lambda array: array[index], self)

    def sharded_like(self, other: "Packed") -> "Packed":
        """The same values, with any `overall_scale` repeated for as many shards as `other` has."""
        if self.overall_scale is None:
            return self
        one = self.overall_scale[..., :1, :1]
        rows, columns = other.overall_scale.shape[-2:]
        return dataclasses.replace(self, overall_scale=one.repeat(rows, -2).repeat(columns, -1))


type Matrix = Array | Packed


class Storage(NamedTuple):
    """How a matrix is stored: a float type, or a packed format and the block that shares a scale."""

    format: str
    block: tuple[int, int] | None = None

    @classmethod
    def of(cls, weight: Matrix) -> "Storage":
        return cls(weight.format, weight.block) if isinstance(weight, Packed) else cls(weight.dtype.name)

    def __str__(self) -> str:
        return self.format if self.block is None else f"{self.format}-in-{self.block[0]}x{self.block[1]}"


def unpack(
    format: str, words: Int[Array, "out words"], scales: Array, overall_scale: Float[Array, ""] | None
) -> Float[Array, "out in"]:
    """The values of a tile whose `scales` are `[out, groups]`, for groups of one width."""
    bits, count = FORMATS[format].bits, FORMATS[format].per_word
    codes = (words[:, :, None] >> (bits * jnp.arange(count, dtype=jnp.int32))[None, None, :]) & (2**bits - 1)
    if decode_scale := FORMATS[format].decode_scale:
        scales = decode_scale(scales.astype(jnp.int32))
    if overall_scale is not None:
        scales *= overall_scale
    values = FORMATS[format].decode(codes.reshape(*scales.shape, -1))
    return (values * scales.astype(jnp.float32)[:, :, None]).reshape(len(words), -1)


def expand(weight: Matrix, dtype: DTypeLike) -> Float[Array, "out in"]:
    """One matrix's values in `dtype`, dequantised if it is packed."""
    if not isinstance(weight, Packed):
        return weight.astype(dtype)
    outputs, inputs = weight.shape
    scales = jnp.repeat(weight.scales, weight.block[0], axis=0)[:outputs]
    missing = (scales.shape[1] * weight.block[1] - inputs) // FORMATS[weight.format].per_word
    words = jnp.pad(weight.words, [(0, 0), (0, missing)])
    overall_scale = None if weight.overall_scale is None else weight.overall_scale[0, 0]
    return unpack(weight.format, words, scales, overall_scale)[:, :inputs].astype(dtype)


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


def random_packed(key: Array, shape: tuple[int, ...], format: str, block: tuple[int, int] | None = None) -> Packed:
    """Random codes and scales, for values with a variance of about one over the number of inputs."""
    (*stack, outputs, inputs), details = shape, FORMATS[format]
    height, width = block or details.block
    words_key, scales_key = jax.random.split(key)
    words = jax.random.bits(words_key, (*stack, outputs, inputs // details.per_word), jnp.uint32)
    if format == "fp8":
        words &= jnp.uint32(0xFEFEFEFE)  # All ones would be NaN.
    scales = jax.random.uniform(scales_key, (*stack, -(-outputs // height), -(-inputs // width)), jnp.float32, 0.5, 1.5)
    overall_scale = None
    if format == "nvfp4":  # Each matrix divides its scales between the two levels in its own way.
        gain = jax.random.uniform(jax.random.fold_in(scales_key, 1), (*stack, 1, 1), jnp.float32, 32, 256)
        scales = lax.bitcast_convert_type((scales * gain).astype(jnp.float8_e4m3fn), jnp.uint8)
        overall_scale = 1 / (gain * details.spread * inputs**0.5)
    else:
        scales /= details.spread * inputs**0.5
    if format == "mxfp4":
        scales = jnp.round(jnp.log2(scales)) + 127
    words = lax.bitcast_convert_type(words, jnp.int32)
    return Packed(words, scales.astype(details.scale_dtype), format, (height, width), overall_scale)
