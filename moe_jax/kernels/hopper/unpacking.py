"""From packed weights in shared memory to bfloat16 values in the registers that wgmma reads.

wgmma gives a row of its left operand to four threads. Of every 8 inputs, each thread holds one pair of neighbours, in
one register. All four threads load the same 16 bytes of codes at once, which shared memory serves as a broadcast. Each
then picks its own pairs out of those words, and turns them into values with a few instructions. So the codes keep the
order that they have in their file, and nothing passes between threads or back through shared memory.

Those instructions are written in PTX. Pallas's interpreter cannot run PTX, so there `_run_ptx` runs the same text in
NumPy. This file is our only use of MLIR and of Mosaic's private registers.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array, BFloat16, UInt32

INPUTS = 64  # Those of one call of `unpack`.
_THREADS_OF_A_ROW, _RUN = 4, 8  # A run is the inputs of which each of a row's threads has one pair.
BY_OUTPUT = plgpu.Layout.WGMMA.reduce(1)
_SAME_IN_ALL_FOUR = mgpu.WGMMA_ROW_LAYOUT.lane_dims[-1]
# The rows are shared out as in wgmma's layout, and a thread has all the words of its rows, in vectors of 16 bytes.
WORDS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 4), (16, 4), (8, 4))), warp_dims=(-6,), lane_dims=(-2, _SAME_IN_ALL_FOUR), vector_dim=-1
)

# The instructions below make values that are off by a power of two. It is corrected once, in the sums.
LEFT_FOR_THE_SUMS = {"int4": 2.0**56, "mxfp4": 0.5, "nvfp4": 2.0, "fp8": 2.0**56}


def _constant(low: float, high: float | None = None) -> str:
    """Two bfloat16s in one register."""
    return hex(np.array([low, low if high is None else high], jnp.bfloat16).view(np.uint32)[0])


# A program takes two words of codes, `first` and `second`; the thread's `lane`; and the row's `scale`. It leaves the
# thread's pairs of values in `pair0` and, if the words hold two runs, `pair1`. ptxas computes what does not depend on
# the codes only once. `twice a, b, i` is our short form for putting half `i` of `b` in both halves of `a`, which ptxas
# folds into the instruction that reads `a`.
_ARGUMENTS = "first", "second", "lane", "scale"
_THREAD = "and.b32 thread, lane, 3;"  # Its place among the row's four.

# The thread's byte goes to both halves, and each keeps one nibble. The low one is then its code times the smallest
# subnormal, 2^-133, and the high one 16 times as much. One multiply-add makes `(code - 8) * scale` of each.
_INT4 = f"""
    twice both, scale, 0;
    mov.b32 gain, {_constant(2.0**133 / LEFT_FOR_THE_SUMS["int4"], 2.0**129 / LEFT_FOR_THE_SUMS["int4"])};
    mul.rn.bf16x2 factor, both, gain;
    mov.b32 gain, {_constant(-8 / LEFT_FOR_THE_SUMS["int4"])}; mul.rn.bf16x2 offset, both, gain;
    mul.lo.u32 pick, thread, 0x1111;
    prmt.b32 pair0, first, 0, pick; and.b32 pair0, pair0, 0x00F0000F; fma.rn.bf16x2 pair0, pair0, factor, offset;
    prmt.b32 pair1, second, 0, pick; and.b32 pair1, pair1, 0x00F0000F; fma.rn.bf16x2 pair1, pair1, factor, offset;
"""
# Each of the thread's two bytes is widened to 16 bits by its sign. A shift and a mask then leave a bfloat16 that is
# 2^120 too small.
_FP8 = """
    twice factor, scale, 0;
    mul.lo.u32 pick, thread, 0x2222; add.u32 pick, pick, 0x9180; prmt.b32 pair0, first, second, pick;
    shl.b32 pair0, pair0, 4; and.b32 pair0, pair0, 0x87F087F0; mul.rn.bf16x2 pair0, pair0, factor;
"""


def _fp4(exponent: int, half: int) -> str:
    """With `factor` in one `half` of `factors`, the results are `2 * value * factor * 2^exponent`.

    The thread's four codes look up twice their magnitudes in a table of 8 bytes. `prmt` gives 0 for a code whose sign
    is set, so one look-up finds the positive values, and another the negative. A byte of `16 + 2 * value`, as the low
    byte of a bfloat16, makes `(144 + 2 * value) * 2^exponent`. 144 times a scale of 4 bits is exact.
    """
    # An instruction can hold only one constant, and ptxas would load a second one anew for each use. It keeps these two
    # in registers, since it cannot tell that they are constant: half of the table, and the high byte beside `pick`.
    return f"""
        shr.b32 table, lane, 5; add.u32 table, table, 0x03020100;
        mul.lo.u32 pick, thread, 0x11; add.u32 pick, pick, {(134 + exponent) // 2 << 24 | 0x40};
        mov.b32 gain, {_constant(-144 * 2.0**exponent)}; mul.rn.bf16x2 offsets, factors, gain;
        twice factor, factors, {half}; twice offset, offsets, {half};
        prmt.b32 codes, first, second, pick; prmt.b32 above, table, 0x0C080604, codes;
        xor.b32 codes, codes, 0x8888; prmt.b32 below, table, 0x0C080604, codes;
        add.u32 bytes, above, 0x10101010; sub.u32 bytes, bytes, below;
        prmt.b32 pair0, bytes, pick, 0x7170; fma.rn.bf16x2 pair0, pair0, factor, offset;
        prmt.b32 pair1, bytes, pick, 0x7372; fma.rn.bf16x2 pair1, pair1, factor, offset;
    """


def _program(format: str, index: int) -> str:
    """For the `index`th two words of a row."""
    if format == "mxfp4":  # `scale` has two groups' scales, each the exponent of a bfloat16.
        return "prmt.b32 factors, scale, 0, 0x4140; shl.b32 factors, factors, 7;" + _fp4(0, half=index // 2)
    if format == "nvfp4":  # `scale` has four groups' scales in FP8. Two at a time become bfloat16s, 2^120 too small.
        shift = "shr" if index % 2 else "shl"
        return f"{shift}.b32 factors, scale, 4; and.b32 factors, factors, 0x07F007F0;" + _fp4(118, half=index // 2)
    return {"int4": _INT4, "fp8": _FP8}[format]


def _calls[T](format: str, words: Sequence[T], lane: T, scales: Sequence[T]) -> Iterator[tuple[str, list[T]]]:
    """The programs that unpack a row's words, in order, each with its arguments."""
    for i in range(0, len(words), 2):
        yield _THREAD + _program(format, i // 2), [words[i], words[i + 1], lane, scales[i * len(scales) // len(words)]]


def _results(program: str) -> list[str]:
    return [name for name in ("pair0", "pair1") if name in program]


def unpack(
    format: str, words: UInt32[Array, "outputs words"], scales: Sequence[Array], interpret: bool
) -> BFloat16[Array, "outputs INPUTS"]:
    """The values of `INPUTS` inputs, over `LEFT_FOR_THE_SUMS`.

    Each of `scales` has an element for each output, and covers an equal share of the inputs.
    """
    scales = [_as_bits(format, scale) for scale in scales]
    if not interpret:
        return _in_registers(format, words, scales)
    result = jax.ShapeDtypeStruct((len(words), INPUTS), jnp.bfloat16)
    return jax.pure_callback(functools.partial(_on_the_host, format), result, words, scales)


def load_column(ref: Any, outputs: int, column: Array | int, interpret: bool) -> Array:
    """A column of a buffer in shared memory, seen as `outputs` rows. Pallas itself finds no layout for that."""
    if interpret:
        return ref[...].reshape(outputs, -1)[:, column]
    result = plgpu.ShapeDtypeStruct((outputs,), ref.dtype, layout=BY_OUTPUT)
    is_signed = False if jnp.issubdtype(ref.dtype, jnp.integer) else None

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT), return_type=result)
    def load(_: Any, buffer: ir.Value, column: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        rows = mgpu.memref_reshape(buffer, (outputs, ref.size // outputs))
        own = mgpu.memref_slice(rows, (slice(None), arith.index_cast(ir.IndexType.get(), column.registers.item())))
        return mgpu.FragmentedArray.load_untiled(
            own, layout=mgpu.WGMMA_ROW_LAYOUT, is_signed=is_signed, optimized=False
        )

    return load(ref, jnp.int32(column))


def _as_bits(format: str, scale: Array) -> UInt32[Array, " outputs"]:
    if format == "fp8":
        scale = scale.astype(jnp.float32) * (2.0**120 / LEFT_FOR_THE_SUMS["fp8"])
    if jnp.issubdtype(scale.dtype, jnp.floating):
        scale = lax.bitcast_convert_type(scale.astype(jnp.bfloat16), jnp.uint16)
    return scale.astype(jnp.uint32)


def _in_registers(format: str, words: Array, scales: Sequence[Array]) -> Array:
    bands = len(words) // 64  # A thread has two rows, 8 apart, in each band of 64.
    result = plgpu.ShapeDtypeStruct((len(words), INPUTS), jnp.dtype(jnp.bfloat16), layout=plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(WORDS, *[BY_OUTPUT] * len(scales)), return_type=result)
    def convert(_: Any, words: mgpu.FragmentedArray, *scales: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        int32, two_values = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.BF16Type.get())
        lane = llvm.inline_asm(int32, [], "mov.u32 $0, %laneid;", "=r")

        def elements(vectors: np.ndarray) -> list[ir.Value]:
            return [llvm.extractelement(x, mgpu.c(i, int32)) for x in vectors for i in range(x.type.shape[0])]

        def run(program: str, arguments: list[ir.Value]) -> Iterator[ir.Value]:
            for name in _results(program):
                bits = llvm.inline_asm(int32, arguments, _as_assembly(program, name), "=r,r,r,r,r")
                yield mgpu.utils.bitcast(bits, two_values)

        pairs = np.empty((bands, INPUTS // _RUN, 2), object)
        for band, row in np.ndindex(bands, 2):
            own_words = elements(words.registers.reshape(bands, -1, 2)[band, :, row])
            own_scales = elements(np.array([scale.registers.reshape(bands, 2)[band, row] for scale in scales]))
            calls = _calls(format, own_words, lane, own_scales)
            pairs[band, :, row] = [pair for call in calls for pair in run(*call)]
        registers = pairs.reshape(mgpu.WGMMA_LAYOUT.registers_shape(result.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return convert(words, *scales)


def _instructions(program: str) -> list[tuple[str, list[str]]]:
    """Each instruction's name and operands, of which the first is its result."""
    return [(name, operands.split(", ")) for name, operands in re.findall(r"([\w.]+) (.*?);", program)]


def _as_assembly(program: str, result: str) -> str:
    """A block that declares the program's registers, and joins them to the operands of LLVM's inline assembly."""
    registers = dict.fromkeys([*_ARGUMENTS, *(operands[0] for _, operands in _instructions(program))])
    given = " ".join(f"mov.b32 {name}, ${i};" for i, name in enumerate(_ARGUMENTS, 1))
    program = re.sub(r"twice (\w+), (\w+), (\d);", r"mov.b32 {h0, h1}, \2; mov.b32 \1, {h\3, h\3};", program)
    declared = f".reg .b16 h0, h1; .reg .b32 {', '.join(registers)};"
    return f"{{ {declared} {given} {' '.join(program.split())} mov.b32 $0, {result}; }}"


def _on_the_host(format: str, words: Any, scales: Any) -> np.ndarray:
    """All threads at once. Each register is `[outputs, threads of a row]`."""
    words, scales = np.asarray(words).T[:, :, None], np.asarray(scales)[:, :, None]
    lane, runs = np.arange(_THREADS_OF_A_ROW, dtype=np.uint32), []
    for program, arguments in _calls(format, list(words), lane, list(scales)):
        registers = _run_ptx(program, dict(zip(_ARGUMENTS, np.broadcast_arrays(*arguments), strict=True)))
        runs += [registers[name] for name in _results(program)]
    return np.concatenate(runs, 1).view(jnp.bfloat16)


def _run_ptx(program: str, registers: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run the instructions above as the PTX manual defines them. NumPy keeps subnormals, unlike XLA on a CPU."""

    def prmt(a: Any, b: Any, selectors: Any) -> Any:
        def picked(selector: Any) -> Any:
            byte = np.where(selector & 4, b, a) >> 8 * (selector & 3) & 255
            return np.where(selector & 8, (byte >> 7) * 255, byte)

        return sum(picked(selectors >> 4 * i & 15) << 8 * i for i in range(4))

    def on_pairs(operation: Callable[..., Any], *operands: Any) -> Any:
        values = (np.ascontiguousarray(x).view(jnp.bfloat16).astype(np.float64) for x in operands)
        return operation(*values).astype(jnp.bfloat16).view(np.uint32)

    meanings: dict[str, Callable[..., Any]] = {
        "twice": lambda both, half: (both >> 16 * half & 0xFFFF) * 0x10001,
        "mov.b32": np.copy,
        "and.b32": np.bitwise_and,
        "shl.b32": np.left_shift,
        "shr.b32": np.right_shift,
        "add.u32": np.add,
        "mul.lo.u32": np.multiply,
        "sub.u32": np.subtract,
        "xor.b32": np.bitwise_xor,
        "prmt.b32": prmt,
        "mul.rn.bf16x2": functools.partial(on_pairs, np.multiply),
        "fma.rn.bf16x2": functools.partial(on_pairs, lambda a, b, c: a * b + c),
    }
    shape, registers = registers["first"].shape, dict(registers)
    for name, (target, *sources) in _instructions(program):
        operands = (registers[x] if x in registers else np.full(shape, int(x, 0), np.uint32) for x in sources)
        registers[target] = meanings[name](*operands)
    return registers
