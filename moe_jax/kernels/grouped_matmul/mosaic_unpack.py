"""From 4-bit codes in shared memory to bfloat16 values in the registers that wgmma reads.

A thread's share of wgmma's left operand is pairs of neighbouring inputs, each pair in one register. A byte holds the
codes of just such a pair. So each thread reads its own bytes, and turns each into a pair with a few integer
instructions. Nothing passes between threads, or back through shared memory.
"""

from typing import Any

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


def unpack(format: str, codes_ref: Any) -> BFloat16[Array, "outputs 2*bytes"]:
    """The codes' values, before their scales."""
    return VALUES[format](plgpu.load(codes_ref, layout=PAIRS, optimized=False).astype(jnp.uint32))


def _int4_values(byte: UInt32[Array, "outputs bytes"]) -> Array:
    """A code in the lowest bits of the bfloat16 128 makes 128 + code. It stands for code - 8."""
    one_in_each_half = byte * np.uint32(1 + 2**12)
    return as_pairs(one_in_each_half, keep=0x000F_000F, put=0x4300_4300) - 136


def _mxfp4_values(byte: UInt32[Array, "outputs bytes"]) -> Array:
    """Its exponent and mantissa, put where a bfloat16 has them, keep their subnormals. Only the bias differs."""
    signs = byte * np.uint32(2**12 + 2**24) & np.uint32(0x8000_8000)
    magnitudes = byte * np.uint32(2**6 + 2**18) & np.uint32(0x01C0_01C0)
    return as_pairs(signs | magnitudes, factor=2.0**126)


VALUES = {"int4": _int4_values, "mxfp4": _mxfp4_values}


def as_pairs(
    bits: UInt32[Array, "outputs pairs"], *, keep: int | None = None, put: int = 0, factor: float | None = None
) -> BFloat16[Array, "outputs 2*pairs"]:
    """Each `bits & keep | put`, read as two bfloat16s with the low half first, and times any `factor`.

    Pallas has no bitcast between widths, so this is the one step that its interpreter cannot run.
    """
    result = plgpu.ShapeDtypeStruct((len(bits), 2 * bits.shape[1]), jnp.bfloat16, layout=plgpu.Layout.WGMMA)

    def as_pair(register: ir.Value) -> ir.Value:
        if keep is not None:  # 0xEA is the truth table of `a & b | c`. Left to itself, ptxas takes two instructions.
            word = mgpu.utils.bitcast(register, ir.IntegerType.get_signless(32))
            register = llvm.inline_asm(word.type, [word], f"lop3.b32 $0, $1, {keep}, {put}, 0xEA;", "=r,r")
        return mgpu.utils.bitcast(register, ir.VectorType.get((2,), ir.BF16Type.get()))

    @plgpu.inline_mgpu(arg_types=(PAIRS,), return_type=result)
    def in_the_same_registers(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = np.vectorize(as_pair, [object])(array.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    values = in_the_same_registers(bits)
    return values if factor is None else values * factor


def scale_values(scales: Array) -> Array:
    """As bfloat16. A byte is the biased exponent of a power of two."""
    if scales.dtype != jnp.uint8:
        return scales.astype(jnp.bfloat16)
    return lax.bitcast_convert_type(scales.astype(jnp.uint16) * np.uint16(2**7), jnp.bfloat16)
