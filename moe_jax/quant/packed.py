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
    """A smaller float's bits, placed in a float16, keep their subnormals. Only the exponent's bias differs.

    GPUs before Ada have no FP8 cast, and none before Blackwell has one for FP4.
    """
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32) * factor


class Format(NamedTuple):
    bits: int
    block: tuple[int, int]  # The outputs and inputs that share a scale, as published.
    scale_dtype: DTypeLike
    decode: Callable[[Array], Array]
    spread: float  # The root mean square of its codes' values.

    @property
    def per_word(self) -> int:
        return 32 // self.bits


FORMATS = {
    "fp8": Format(8, (128, 128), jnp.float32, lambda c: _through_float16((c & 128) << 8 | (c & 127) << 7, 2.0**8), 100),
    "mxfp4": Format(4, (1, 32), jnp.uint8, lambda c: _through_float16((c & 8) << 12 | (c & 7) << 9, 2.0**14), 2.9),
    "int4": Format(4, (1, 32), jnp.bfloat16, lambda c: (c - 8).astype(jnp.float32), 4.6),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Codes run along the inputs, lowest bits first. Blocks at the far edges may be partial.

    Even FP8 is held in words: Pallas gives a one-byte array of 2 to 4 GiB offsets that wrap around.
    """

    words: Any  # int32 [..., out, in / per_word]
    scales: Any  # [..., out / block[0], in / block[1]]; as uint8, a power of two's biased exponent.
    format: str = dataclasses.field(metadata={"static": True})
    block: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.words.shape[-1] * FORMATS[self.format].per_word)

    def __len__(self) -> int:
        return self.words.shape[0]

    def __getitem__(self, index: Any) -> "Packed":
        """Index the leading axis of a stack."""
        return dataclasses.replace(self, words=self.words[index], scales=self.scales[index])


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


def unpack(format: str, words: Int[Array, "out words"], scales: Array) -> Float[Array, "out in"]:
    """The values of a tile whose `scales` are `[out, groups]`, for groups of one width. Pallas can lower this."""
    bits, count = FORMATS[format].bits, FORMATS[format].per_word
    codes = (words[:, :, None] >> (bits * jnp.arange(count, dtype=jnp.int32))[None, None, :]) & (2**bits - 1)
    if scales.dtype == jnp.uint8:
        scales = lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)
    values = FORMATS[format].decode(codes.reshape(*scales.shape, -1))
    return (values * scales.astype(jnp.float32)[:, :, None]).reshape(len(words), -1)


def expand(weight: Matrix, dtype: DTypeLike) -> Float[Array, "out in"]:
    """One matrix's values."""
    if not isinstance(weight, Packed):
        return weight.astype(dtype)
    outputs, inputs = weight.shape
    scales = jnp.repeat(weight.scales, weight.block[0], axis=0)[:outputs]
    missing = (scales.shape[1] * weight.block[1] - inputs) // FORMATS[weight.format].per_word
    return unpack(weight.format, jnp.pad(weight.words, [(0, 0), (0, missing)]), scales)[:, :inputs].astype(dtype)


def has_nan_code(weight: Packed) -> bool:
    """Whether NumPy arrays hold one that `unpack` would misread: FP8's as 480, or an MXFP4 scale's as infinity."""
    if weight.format == "fp8":  # 0x7F is the largest signed byte, and 0xFF the largest unsigned.
        return weight.words.view(np.int8).max(initial=0) == 0x7F or weight.words.view(np.uint8).max(initial=0) == 0xFF
    return weight.scales.dtype == np.uint8 and weight.scales.max(initial=0) == 0xFF


def random_packed(key: Array, shape: tuple[int, ...], format: str, block: tuple[int, int] | None = None) -> Packed:
    """Random codes and scales, for values with a variance of about one over the number of inputs."""
    (*stack, outputs, inputs), details = shape, FORMATS[format]
    height, width = block or details.block
    words_key, scales_key = jax.random.split(key)
    words = jax.random.bits(words_key, (*stack, outputs, inputs // details.per_word), jnp.uint32)
    if format == "fp8":
        words &= jnp.uint32(0xFEFEFEFE)  # All ones would be NaN.
    scales = jax.random.uniform(scales_key, (*stack, -(-outputs // height), -(-inputs // width)), jnp.float32, 0.5, 1.5)
    scales /= details.spread * inputs**0.5
    if details.scale_dtype == jnp.uint8:
        scales = jnp.round(jnp.log2(scales)) + 127
    return Packed(
        lax.bitcast_convert_type(words, jnp.int32), scales.astype(details.scale_dtype), format, (height, width)
    )
