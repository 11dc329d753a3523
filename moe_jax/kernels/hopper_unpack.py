"""From packed weights in shared memory to bfloat16 values in the registers that wgmma reads.

A thread's share of wgmma's left operand is pairs of neighbouring inputs, each pair in one register. The codes of such a
pair lie side by side. So each thread reads its own, and turns them into a pair with a few integer instructions. Nothing
passes between threads, or back through shared memory.

Pallas has no bitcast between widths, so its interpreter cannot run `as_pairs`, nor the PTX that goes with it. There,
`as_pairs_on_the_host` does the same arithmetic. `as_pairs` is our only use of MLIR and of Mosaic's private registers.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, BFloat16, UInt32

# wgmma's layout, with one element for each of its pairs: four threads to a row, eight rows to a warp, and then again.
PAIRS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,))), warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1
)

# `x & 0x000F000F | 0x43004300`, by the truth table of `a & b | c`. Left to itself, ptxas takes two instructions.
INT4_PTX = "lop3.b32 $0, $1, 0x000F000F, 0x43004300, 0xEA;"
# Each of two bytes is widened to 16 bits by its sign. A shift and a mask then leave a bfloat16's fields.
FP8_PTX = "{ .reg .b32 t; prmt.b32 t, $1, 0, 0x9180; shl.b32 t, t, 4; and.b32 $0, t, 0x87F087F0; }"

# A code's bits, put in a bfloat16, make a number that is too small by a power of two. In these formats, the factor that
# scales it corrects most of that too. With all of it, a large scale's factor would overflow, so the sums take the rest.
LEFT_FOR_THE_SUMS = {"fp8": 2.0**56, "nvfp4": 2.0**8}


type AsPairs = Callable[..., Array]


def unpack(format: str, codes_ref: Any, scales: Array, interpret: bool) -> BFloat16[Array, "outputs 2*pairs"]:
    """The values of one group, over any `LEFT_FOR_THE_SUMS`.

    `codes_ref` has an element for each pair, and `scales` one for each row, or just one.
    """
    codes = plgpu.load(codes_ref, layout=PAIRS, optimized=False).astype(jnp.uint32)
    return VALUES[format](codes, scales, as_pairs_on_the_host if interpret else as_pairs)


def _int4_values(byte: UInt32[Array, "outputs pairs"], scales: Array, as_pairs: AsPairs) -> Array:
    """A code in the lowest bits of the bfloat16 128 makes 128 + code. It stands for code - 8."""
    one_in_each_half = byte * np.uint32(1 + 2**12)
    return _by_row(as_pairs(one_in_each_half, INT4_PTX) - 136, scales.astype(jnp.bfloat16))


def _fp4_bits(byte: UInt32[Array, "outputs pairs"]) -> Array:
    """An exponent and a mantissa, put where a bfloat16 has them, keep their subnormals. They are 2^126 too small."""
    signs = byte * np.uint32(2**12 + 2**24) & np.uint32(0x8000_8000)
    magnitudes = byte * np.uint32(2**6 + 2**18) & np.uint32(0x01C0_01C0)
    return signs | magnitudes


def _mxfp4_values(byte: UInt32[Array, "outputs pairs"], exponents: Array, as_pairs: AsPairs) -> Array:
    scales = lax.bitcast_convert_type(exponents.astype(jnp.uint16) * np.uint16(2**7), jnp.bfloat16)
    return _by_row(as_pairs(_fp4_bits(byte), factor=2.0**126), scales)


def _nvfp4_values(byte: UInt32[Array, "outputs pairs"], scales: UInt32[Array, " outputs"], as_pairs: AsPairs) -> Array:
    """The group's scale is the lowest byte of `scales`. A code times a scale has 6 bits, so nothing is rounded."""
    as_float16 = lax.bitcast_convert_type((scales << 7 & 0x3F80).astype(jnp.uint16), jnp.float16)  # 2^8 too small.
    factors = (as_float16.astype(jnp.float32) * (2.0 ** (126 + 8) / LEFT_FOR_THE_SUMS["nvfp4"])).astype(jnp.bfloat16)
    return as_pairs(_fp4_bits(byte), factor=lax.broadcast_in_dim(factors, (len(byte), 2 * byte.shape[1]), [0]))


def _fp8_values(two_bytes: UInt32[Array, "outputs pairs"], scale: Array, as_pairs: AsPairs) -> Array:
    """As in `_fp4_bits`, but the codes come out 2^120 too small."""
    factor = scale.astype(jnp.float32) * (2.0**120 / LEFT_FOR_THE_SUMS["fp8"])
    return as_pairs(two_bytes, FP8_PTX, factor=factor.astype(jnp.bfloat16))


VALUES = {"int4": _int4_values, "mxfp4": _mxfp4_values, "nvfp4": _nvfp4_values, "fp8": _fp8_values}


def _by_row(values: Array, scales: Array) -> Array:
    return values * lax.broadcast_in_dim(scales, values.shape, [0])


def as_pairs(
    bits: UInt32[Array, "outputs pairs"], ptx: str | None = None, *, factor: Array | float | None = None
) -> BFloat16[Array, "outputs 2*pairs"]:
    """Each register, after any `ptx`, read as two bfloat16s with the low half first, and times any `factor`."""
    result = plgpu.ShapeDtypeStruct((len(bits), 2 * bits.shape[1]), jnp.dtype(jnp.bfloat16), layout=plgpu.Layout.WGMMA)

    def as_pair(register: ir.Value) -> ir.Value:
        word = mgpu.utils.bitcast(register, ir.IntegerType.get_signless(32))
        if ptx is not None:
            word = llvm.inline_asm(word.type, [word], ptx, "=r,r")
        return mgpu.utils.bitcast(word, ir.VectorType.get((2,), ir.BF16Type.get()))

    @plgpu.inline_mgpu(arg_types=(PAIRS,), return_type=result)
    def in_the_same_registers(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.vectorize(as_pair, [object])(array.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    values = in_the_same_registers(bits)
    return values if factor is None else values * factor


def as_pairs_on_the_host(bits: Array, ptx: str | None = None, *, factor: Array | float = 1.0) -> Array:
    """In NumPy, which keeps the subnormals that XLA's CPU code takes for zero."""

    def compute(bits: Any, factor: Any) -> np.ndarray:
        words = np.asarray(_run_ptx(ptx, np.asarray(bits)) if ptx else bits, np.uint32)
        return (words.view(jnp.bfloat16).astype(np.float64) * np.asarray(factor, np.float64)).astype(jnp.bfloat16)

    return jax.pure_callback(compute, jax.ShapeDtypeStruct((len(bits), 2 * bits.shape[1]), jnp.bfloat16), bits, factor)


def _run_ptx(ptx: str, words: np.ndarray) -> np.ndarray:
    """The instructions above, as the PTX manual defines them."""

    def lop3(a: Any, b: Any, c: Any, table: Any) -> Any:
        rows = (row for row in range(8) if table >> row & 1)
        return np.bitwise_or.reduce([(a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows])

    def prmt(a: Any, b: Any, selectors: Any) -> Any:
        def picked(selector: Any) -> Any:
            byte = (b if selector & 4 else a) >> 8 * (selector & 3) & 255
            return (byte >> 7) * 255 if selector & 8 else byte

        return sum(picked(selectors >> 4 * i & 15) << 8 * i for i in range(4))

    meanings: dict[str, Callable[..., Any]] = {"lop3": lop3, "prmt": prmt, "shl": np.left_shift, "and": np.bitwise_and}
    registers = {"$1": words}
    for name, operands in re.findall(r"(\w+)\.b32 (.*?);", ptx):
        target, *sources = operands.split(", ")
        registers[target] = meanings[name](*(registers[x] if x in registers else np.uint32(int(x, 0)) for x in sources))
    return registers["$0"]
