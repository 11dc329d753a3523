"""The PTX that turns one row's packed weights into bfloat16s, 64 inputs at a time, for every storage.

wgmma gives a row of its left operand to four threads. Of every run of 8 inputs, each thread holds one pair of
neighbours, in one register. A program picks the thread's pairs of codes out of the row's words, and then scales them.

It reads the thread's `lane`, and those inputs' share of each of the matrix's arrays, as it lies in memory: `words0`,
`words1` and so on, and likewise `high_words`, `scales` and `offsets`. It leaves the values in `PAIRS`.

ptxas computes what does not depend on the codes only once. Two instructions are our short forms. `twice a, b, i` puts
half `i` of `b` in both halves of `a`, which ptxas folds into the instruction that reads `a`. `widen a, b, i` converts
half `i` of `b` from float16 to float32.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from moe_jax.quant.packed import FORMATS, IQ4_LEVELS, Storage

INPUTS, THREADS_OF_A_ROW = 64, 4
PAIRS = [f"pair{run}" for run in range(8)]
_SUBNORMAL = 2.0**-133  # A byte with zeros above it is a bfloat16 of its own value times this.
_FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
_FP4_EXPONENTS = {"mxfp4": 0, "nvfp4": 118}  # NVFP4's scales become bfloat16s that are 2^120 too small.


def left_for_the_sums(storage: Storage) -> float:
    """The power of two by which a program's values are too small. It is corrected once, in the sums."""
    return 2.0**6 if storage.offsets else {"mxfp4": 0.5, "nvfp4": 2.0}.get(storage.format, 2.0**56)


@functools.cache
def program(storage: Storage) -> str:
    assert storage.block is not None
    groups = max(1, INPUTS // storage.block[1])
    scaling = _scale_and_offset if storage.offsets else _scale
    return " ".join(["and.b32 thread, lane, 3;", *_codes(storage.format), *scaling(storage, groups)])


def _bfloat16s(low: float, high: float | None = None) -> str:
    """Two of them in one register."""
    return hex(np.array([low, low if high is None else high], jnp.bfloat16).view(np.uint32)[0])


def _float32(value: float) -> str:
    return f"0f{np.float32(value).view(np.uint32):08X}"


def _held(register: str, constant: str) -> str:
    """An instruction can hold only one constant, and ptxas would load a second one anew for each use.

    It keeps this one in a register, since it cannot tell that it is constant.
    """
    return f"shr.b32 {register}, lane, 5; add.u32 {register}, {register}, {constant};"


def _codes(format: str) -> Iterator[str]:
    """Put in each half of each pair a bfloat16 that is linear in its code's value, as `_levels` says."""
    if format == "iq4":
        return _looked_up(IQ4_LEVELS, middle=128, high_byte=0)
    if format in _FP4_EXPONENTS:  # Under this high byte, a byte of `16 + n` makes `(144 + n) * 2^exponent`.
        levels = [*_FP4_DOUBLED, *(-level for level in _FP4_DOUBLED)]
        return _looked_up(levels, middle=16, high_byte=(134 + _FP4_EXPONENTS[format]) // 2)
    if FORMATS[format].high_bits:
        return _with_high_bits(FORMATS[format].high_bits)
    return _nibbles() if format == "int4" else _bytes(format)


def _levels(format: str) -> tuple[float, float, float]:
    """What `_codes` makes of a value of 0, and what a value of 1 adds to that in the low half and in the high."""
    if format in _FP4_EXPONENTS:
        unit = 2.0 ** _FP4_EXPONENTS[format]
        return 144 * unit, 2 * unit, 2 * unit
    if format == "fp8":
        return 0, 2.0**-120, 2.0**-120
    middle = 128 if format == "iq4" else 2 ** (FORMATS[format].bits - 1)
    return middle * _SUBNORMAL, _SUBNORMAL, _SUBNORMAL * (16 if format == "int4" else 1)


def _nibbles() -> Iterator[str]:
    """The thread's byte goes to both halves, and each keeps one nibble where it is."""
    yield "mul.lo.u32 pick, thread, 0x1111;"
    for run, pair in enumerate(PAIRS):
        yield f"prmt.b32 {pair}, words{run}, 0, pick; and.b32 {pair}, {pair}, 0x00F0000F;"


def _bytes(format: str) -> Iterator[str]:
    """Each of the thread's two bytes is widened to 16 bits by its sign, which FP8 keeps and an integer drops."""
    yield "mul.lo.u32 pick, thread, 0x2222; add.u32 pick, pick, 0x9180;"
    for run, pair in enumerate(PAIRS):
        yield f"prmt.b32 {pair}, words{2 * run}, words{2 * run + 1}, pick;"
        if format == "fp8":
            yield f"shl.b32 {pair}, {pair}, 4; and.b32 {pair}, {pair}, 0x87F087F0;"
        else:
            yield f"and.b32 {pair}, {pair}, 0x00FF00FF;"


def _with_high_bits(bits: int) -> Iterator[str]:
    """Four runs at a time, with a byte for each in `even`, for its pair's first code, and in `odd`.

    A rotation brings a code's high bits above its low four. `prmt` makes a pair's zeros from the sign of a byte.
    """
    mask = hex((2 ** (4 + bits) - 1) * 0x01010101)
    yield f"""
        mul.lo.u32 pick, thread, 0x11; add.u32 pick, pick, 0x40;
        shr.b32 pick_tops, thread, 1; mul.lo.u32 pick_tops, pick_tops, 0x1111; add.u32 pick_tops, pick_tops, 0x6420;
        mul.lo.u32 place, thread, {2 * bits}; and.b32 place, place, 7;
        sub.u32 turn_even, 36, place; sub.u32 turn_odd, {36 - bits}, place;
    """
    for i in (0, 1):
        first, second, third, fourth = (f"words{4 * i + run}" for run in range(4))
        yield f"prmt.b32 even, {first}, {second}, pick; prmt.b32 odd, {third}, {fourth}, pick;"
        yield "prmt.b32 even, even, odd, 0x5410; shr.b32 odd, even, 4;"
        if bits == 1:
            yield f"mov.b32 tops, high_words{i};"
        else:
            yield f"prmt.b32 tops, high_words{2 * i}, high_words{2 * i + 1}, pick_tops;"
        for name in ("even", "odd"):  # The table 0xE4 takes the first operand's bits where the third has ones.
            yield f"shf.l.wrap.b32 turned, tops, tops, turn_{name};"
            yield f"lop3.b32 {name}, {name}, turned, 0x0F0F0F0F, 0xE4; and.b32 {name}, {name}, {mask};"
        for run in range(4):
            yield f"prmt.b32 {PAIRS[4 * i + run]}, even, odd, {0x8480 + 0x0101 * run:#x};"


def _looked_up(levels: Sequence[int], middle: int, high_byte: int) -> Iterator[str]:
    """Four codes at a time become bytes of `middle + level`. Each half of `levels` has one sign.

    `prmt` looks up magnitudes in a table of 8 bytes, and gives 0 for a code whose top bit is set. So one look-up finds
    those of the first half, and another the rest.
    """
    tables = [hex(word) for word in np.abs(levels).astype(np.uint8).view(np.uint32)]
    above, below = ("first", "rest") if sum(levels[:8]) > 0 else ("rest", "first")
    yield _held("table", tables[0]) + _held("other_table", tables[2])
    yield f"mul.lo.u32 pick, thread, 0x11; add.u32 pick, pick, {high_byte << 24 | 0x40:#x};"
    for run in range(0, len(PAIRS), 2):
        yield f"""
            prmt.b32 codes, words{run}, words{run + 1}, pick; prmt.b32 first, table, {tables[1]}, codes;
            xor.b32 codes, codes, 0x8888; prmt.b32 rest, other_table, {tables[3]}, codes;
            add.u32 bytes, {above}, {middle * 0x01010101:#x}; sub.u32 bytes, bytes, {below};
            prmt.b32 {PAIRS[run]}, bytes, pick, 0x7170; prmt.b32 {PAIRS[run + 1]}, bytes, pick, 0x7372;
        """


def _two_groups_at_a_time(storage: Storage, groups: int) -> Iterator[tuple[str, list[int]]]:
    """Instructions that put the scales of two groups, or of the only one, in `both` as bfloat16s; and which groups."""
    if storage.format == "mxfp4":  # Each is the exponent of a bfloat16.
        yield "prmt.b32 both, scales0, 0, 0x4140; shl.b32 both, both, 7;", [0, 1]
    elif storage.format == "nvfp4":
        for shift, which in (("shl", [0, 2]), ("shr", [1, 3])):
            yield f"{shift}.b32 both, scales0, 4; and.b32 both, both, 0x07F007F0;", which
    else:
        for first in range(0, groups, 2):
            which = list(range(groups))[first : first + 2]
            if storage.scale_dtype == jnp.bfloat16:
                yield f"mov.b32 both, scales{first // 2};", which
            else:
                widened = [_widened(f"scale{i}", "scales", storage.scale_dtype, which[-i]) for i in (0, 1)]
                yield " ".join([*widened, "cvt.rn.bf16x2.f32 both, scale1, scale0;"]), which


def _widened(register: str, array: str, dtype: Any, group: int) -> str:
    """Put a group's scale or offset in a register as a float32."""
    if dtype == jnp.float32:
        return f"mov.b32 {register}, {array}{group};"
    if dtype == jnp.float16:
        return f"widen {register}, {array}{group // 2}, {group % 2};"
    return f"prmt.b32 {register}, {array}{group // 2}, 0, {'0x3244' if group % 2 else '0x1044'};"


def _pairs_of(group: int, groups: int) -> list[str]:
    return PAIRS[group * len(PAIRS) // groups : (group + 1) * len(PAIRS) // groups]


def _scale(storage: Storage, groups: int) -> Iterator[str]:
    """One multiply-add for each pair. Its factor and its offset are exact multiples of the scale, so it rounds once."""
    zero, low, high = _levels(storage.format)
    left = left_for_the_sums(storage)
    gains = (1, 1) if storage.format in _FP4_EXPONENTS else (1 / (low * left), 1 / (high * left))
    for load, which in _two_groups_at_a_time(storage, groups):
        yield f"{load} mov.b32 minus, {_bfloat16s(-zero * gains[0])}; mul.rn.bf16x2 shifts, both, minus;"
        gain = f"mov.b32 gain, {_bfloat16s(*gains)};"
        if gains[0] == gains[1] != 1:
            yield f"{gain} mul.rn.bf16x2 both, both, gain;"
        for half, group in enumerate(which):
            yield f"twice factor, both, {half}; twice shift, shifts, {half};"
            if gains[0] != gains[1]:
                yield f"{gain} mul.rn.bf16x2 factor, factor, gain;"
            for pair in _pairs_of(group, groups):
                yield (
                    f"fma.rn.bf16x2 {pair}, {pair}, factor, shift;"
                    if zero
                    else f"mul.rn.bf16x2 {pair}, {pair}, factor;"
                )


def _scale_and_offset(storage: Storage, groups: int) -> Iterator[str]:
    """Two for each pair. The first subtracts the zero point, or else the middle code, and is exact.

    `scale * code` and a float offset nearly cancel, so rounding each to bfloat16 would lose several bits of their sum.
    What is rounded instead is the middle code's value, which is small.
    """
    (middle, low, high), left = _levels(storage.format), left_for_the_sums(storage)
    gain = 1 / (low * left)
    yield _held("gain", _bfloat16s(gain, 1 / (high * left)))
    for load, which in _two_groups_at_a_time(storage, groups):
        yield load
        if storage.offsets == "uint8":
            yield f"prmt.b32 zeros, offsets0, 0, {0x4140 + 0x0101 * which[0]:#x};"
            yield f"mov.b32 minus, {_bfloat16s(-gain)}; mul.rn.bf16x2 zeros, zeros, minus;"
        else:
            for i in (0, 1):
                yield _widened(f"scale{i}", "scales", storage.scale_dtype, which[-i])
                yield _widened(f"centre{i}", "offsets", jnp.dtype(storage.offsets), which[-i])
                yield f"fma.rn.f32 centre{i}, scale{i}, {_float32(middle / low)}, centre{i};"
            yield f"cvt.rn.bf16x2.f32 shifts, centre1, centre0; mov.b32 zeros, {_bfloat16s(-middle * gain)};"
            yield f"mov.b32 less, {_bfloat16s(1 / left)}; mul.rn.bf16x2 shifts, shifts, less;"
        for half, group in enumerate(which):
            yield f"twice factor, both, {half}; twice zero, zeros, {half};"
            for pair in _pairs_of(group, groups):
                yield f"fma.rn.bf16x2 {pair}, {pair}, gain, zero;"
                if storage.offsets == "uint8":
                    yield f"mul.rn.bf16x2 {pair}, {pair}, factor;"
                else:
                    yield f"twice shift, shifts, {half}; fma.rn.bf16x2 {pair}, {pair}, factor, shift;"


def _instructions(program: str) -> list[tuple[str, list[str]]]:
    """Each instruction's name and operands, of which the first is its result."""
    return [(name, operands.split(", ")) for name, operands in re.findall(r"([\w.]+) (.*?);", program)]


def as_assembly(program: str, arguments: Sequence[str]) -> str:
    """A block that declares the program's registers, and joins `PAIRS` and then these to inline assembly's operands."""
    registers = dict.fromkeys([*arguments, *(operands[0] for _, operands in _instructions(program))])
    given = " ".join(f"mov.b32 {name}, ${i};" for i, name in enumerate(arguments, len(PAIRS)))
    returned = " ".join(f"mov.b32 ${i}, {name};" for i, name in enumerate(PAIRS))
    program = re.sub(r"twice (\w+), (\w+), (\d);", r"mov.b32 {h0, h1}, \2; mov.b32 \1, {h\3, h\3};", program)
    program = re.sub(r"widen (\w+), (\w+), (\d);", r"mov.b32 {h0, h1}, \2; cvt.f32.f16 \1, h\3;", program)
    declared = f".reg .b16 h0, h1; .reg .b32 {', '.join(registers)};"
    return f"{{ {declared} {given} {' '.join(program.split())} {returned} }}"


def _prmt(a: Any, b: Any, selectors: Any) -> Any:
    def picked(selector: Any) -> Any:
        byte = np.where(selector & 4, b, a) >> 8 * (selector & 3) & 255
        return np.where(selector & 8, (byte >> 7) * 255, byte)

    return sum(picked(selectors >> 4 * i & 15) << 8 * i for i in range(4))


def _lop3(a: Any, b: Any, c: Any, table: Any) -> Any:
    """Bit `4a + 2b + c` of the table, for each bit of the operands."""
    return sum((table >> i & 1) * ([~a, a][i >> 2] & [~b, b][i >> 1 & 1] & [~c, c][i & 1]) for i in range(8))


def _on_floats(dtype: Any, operation: Callable[..., Any]) -> Callable[..., Any]:
    def on_bits(*operands: Any) -> Any:
        values = (np.ascontiguousarray(x).view(dtype).astype(np.float64) for x in operands)
        return operation(*values).astype(dtype).view(np.uint32)

    return on_bits


def _converted(bits: Any, old: Any, new: Any) -> Any:
    as_old = bits.astype(f"uint{8 * jnp.dtype(old).itemsize}").view(old)
    return as_old.astype(new).view(f"uint{8 * jnp.dtype(new).itemsize}").astype(np.uint32)


_MEANINGS: dict[str, Callable[..., Any]] = {
    "twice": lambda both, half: (both >> 16 * half & 0xFFFF) * 0x10001,
    "widen": lambda both, half: _converted(both >> 16 * half, np.float16, np.float32),
    "mov.b32": np.copy,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "add.u32": np.add,
    "mul.lo.u32": np.multiply,
    "sub.u32": np.subtract,
    "xor.b32": np.bitwise_xor,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
    "shf.l.wrap.b32": lambda low, high, count: high << (count & 31) | low >> 1 >> 31 - (count & 31),
    "cvt.rn.bf16x2.f32": lambda high, low: (
        _converted(high, np.float32, jnp.bfloat16) << 16 | _converted(low, np.float32, jnp.bfloat16)
    ),
    "mul.rn.bf16x2": _on_floats(jnp.bfloat16, np.multiply),
    "fma.rn.bf16x2": _on_floats(jnp.bfloat16, lambda a, b, c: a * b + c),
    "fma.rn.f32": _on_floats(np.float32, lambda a, b, c: a * b + c),
}


def run_on_the_host(program: str, arguments: dict[str, Any]) -> np.ndarray:
    """Each row's values, from an element of each argument, by the PTX manual's meaning of each instruction.

    NumPy keeps subnormals, unlike XLA on a CPU. A register is `[rows, threads of a row]`.
    """
    given = {name: np.asarray(x)[:, None] for name, x in arguments.items()}
    given["lane"] = np.arange(THREADS_OF_A_ROW, dtype=np.uint32)
    registers = dict(zip(given, np.broadcast_arrays(*given.values()), strict=True))

    def value(operand: str) -> np.ndarray:
        if operand[0].isdigit():
            return np.full(registers["lane"].shape, int(re.sub("^0f", "0x", operand), 0), np.uint32)
        return registers[operand]

    for name, (target, *sources) in _instructions(program):
        registers[target] = _MEANINGS[name](*map(value, sources))
    return np.concatenate([registers[pair] for pair in PAIRS], 1).view(jnp.bfloat16)
