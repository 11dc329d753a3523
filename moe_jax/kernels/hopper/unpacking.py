"""From packed weights in shared memory to bfloat16 values in the registers that wgmma reads.

The four threads that share a row of wgmma's left operand all load the same 16 bytes of codes at once, which shared
memory serves as a broadcast. Each then picks out its own codes, and turns them into values with a few instructions. So
the codes keep the order that they have in `Packed`, and nothing passes between threads or back through shared memory.

Those instructions are in `programs`, as PTX. Pallas's interpreter cannot run PTX, so there NumPy runs the same text.
This file is our only use of MLIR and of Mosaic's private registers.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array, BFloat16, UInt32

from moe_jax.kernels.hopper import programs
from moe_jax.kernels.hopper.programs import INPUTS, PAIRS
from moe_jax.quant.packed import Storage

BY_OUTPUT = plgpu.Layout.WGMMA.reduce(1)
_SAME_IN_ALL_FOUR = mgpu.WGMMA_ROW_LAYOUT.lane_dims[-1]
# The rows are shared out as in wgmma's layout, and a thread has all the words of its rows, in vectors of 16 bytes.
WORDS_AT_ONCE = 4
WORDS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 4), (16, 4), (8, 4))), warp_dims=(-6,), lane_dims=(-2, _SAME_IN_ALL_FOUR), vector_dim=-1
)


class Column(NamedTuple):
    """A word for each output: a column of an array in `WORDS`, or with no `place`, an array in `BY_OUTPUT`."""

    array: UInt32[Array, "outputs *words"]
    place: int | None = None


def unpack(storage: Storage, columns: dict[str, list[Column]], interpret: bool) -> BFloat16[Array, "outputs INPUTS"]:
    """The values of `INPUTS` inputs, over `left_for_the_sums`, from their share of each of `Packed`'s arrays."""
    arguments = {f"{name}{i}": column for name, each in columns.items() for i, column in enumerate(each)}
    program, shape = programs.program(storage), (len(arguments["words0"].array), INPUTS)
    if not interpret:
        return _in_registers(program, arguments, shape)
    picked = {name: array if place is None else array[:, place] for name, (array, place) in arguments.items()}
    run = functools.partial(programs.run_on_the_host, program)
    return jax.pure_callback(run, jax.ShapeDtypeStruct(shape, jnp.bfloat16), picked)


def load_column(ref: Any, outputs: int, column: Array | int, interpret: bool) -> Array:
    """A column of unsigned integers in shared memory, seen as `outputs` rows. Pallas finds no layout for that."""
    if interpret:
        return ref[...].reshape(outputs, -1)[:, column]
    result = plgpu.ShapeDtypeStruct((outputs,), ref.dtype, layout=BY_OUTPUT)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT), return_type=result)
    def load(_: Any, buffer: ir.Value, column: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        rows = mgpu.memref_reshape(buffer, (outputs, ref.size // outputs))
        own = mgpu.memref_slice(rows, (slice(None), arith.index_cast(ir.IndexType.get(), column.registers.item())))
        return mgpu.FragmentedArray.load_untiled(own, layout=mgpu.WGMMA_ROW_LAYOUT, is_signed=False, optimized=False)

    return load(ref, jnp.int32(column))


def _in_registers(program: str, arguments: dict[str, Column], shape: tuple[int, int]) -> Array:
    bands = shape[0] // 64  # A thread has two rows, 8 apart, in each band of 64.
    arrays = {id(array): array for array, _ in arguments.values()}
    layouts = tuple(WORDS if array.ndim == 2 else BY_OUTPUT for array in arrays.values())
    result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.bfloat16), layout=plgpu.Layout.WGMMA)
    assembly = programs.as_assembly(program, ["lane", *arguments])
    constraints = ",".join(["=r"] * len(PAIRS) + ["r"] * (1 + len(arguments)))

    @plgpu.inline_mgpu(arg_types=layouts, return_type=result)
    def convert(_: Any, *given: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        int32, two_values = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.BF16Type.get())
        lane = llvm.inline_asm(int32, [], "mov.u32 $0, %laneid;", "=r")
        vectors = {key: array.registers.reshape(bands, -1, 2) for key, array in zip(arrays, given, strict=True)}

        def word(band: int, row: int, column: Column) -> ir.Value:
            vector, element = divmod(column.place or 0, WORDS_AT_ONCE)
            return llvm.extractelement(vectors[id(column.array)][band, vector, row], mgpu.c(element, int32))

        pairs = np.empty((bands, len(PAIRS), 2), object)
        for band, row in np.ndindex(bands, 2):
            words = [lane, *(word(band, row, column) for column in arguments.values())]
            bits = llvm.inline_asm(llvm.StructType.get_literal([int32] * len(PAIRS)), words, assembly, constraints)
            for run in range(len(PAIRS)):
                pairs[band, run, row] = mgpu.utils.bitcast(llvm.extractvalue(int32, bits, [run]), two_values)
        registers = pairs.reshape(mgpu.WGMMA_LAYOUT.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return convert(*arrays.values())
