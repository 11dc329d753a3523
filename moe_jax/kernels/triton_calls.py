"""Launching a Triton kernel from JAX, on a GPU or in the interpreter, and the device code that kernels share.

A kernel takes pointers to contiguous arrays, and a `plan`: a frozen dataclass of all that is fixed when it is compiled.
A row's number has 32 bits and its offset 64, so an array may have over 2^31 values.
"""

import functools
import pkgutil
from typing import Any, NamedTuple, TypeAlias

import jax
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels.devices import Target

MIN_SIDE = 16  # Of a matmul in Triton.
Pointer: TypeAlias = tl.tensor  # noqa: UP040 - Triton evaluates its kernels' annotations.


class InPlace(NamedTuple):
    """An array that a kernel updates."""

    array: Array


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    target: Target,
    *args: Any,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
) -> list[Array]:
    """Run a kernel, and return what it wrote, in the order of its parameters.

    An argument is an array, a tuple of arrays, None, a constant, `InPlace`, or the `ShapeDtypeStruct` of a result.
    Results must follow all other arrays, and constants come last. On a GPU, jaxlib hands out buffers in that order
    whatever the parameters' names, and jax-triton gives the wrong parameters their alignment if a constant is earlier.
    `registers` is what a thread may use. Without it the assembler may spill a few, to fit more threads on the GPU.
    """
    given = [(p, arg) for p, arg in zip(kernel.params, args, strict=True) if p.is_constexpr or arg is not None]
    order = [2 if param.is_constexpr else isinstance(arg, jax.ShapeDtypeStruct) for param, arg in given]
    assert order == sorted(order), kernel.__name__
    run = pkgutil.resolve_name(f"moe_jax.kernels.triton_{'interpreter' if target.interpret else 'compiler'}:run")
    if not target.interpret:
        run = functools.partial(run, capability=target.capability, warps=warps, stages=stages, registers=registers)
    named = dict(zip(kernel.arg_names, args, strict=True))
    constants = {param.name: named.pop(param.name) for param in kernel.params if param.is_constexpr}
    written = [name for name, value in named.items() if isinstance(value, InPlace | jax.ShapeDtypeStruct)]
    results = {name: named.pop(name) for name in written if isinstance(named[name], jax.ShapeDtypeStruct)}
    updated = {name: named.pop(name).array for name in written if name not in results}
    call = functools.partial(run, kernel, grid, constants, results)
    with jax.named_scope(kernel.__name__):
        # jax-triton has no rule for `vmap`. What updates arrays in place is the engine's, which never needs one.
        found = (call if updated else jax.custom_batching.sequential_vmap(call))(named, updated)
    return [found[name] for name in written]


def like(array: Array) -> jax.ShapeDtypeStruct:
    """A result of this array's shape and type."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def power_of_two(size: int, least: int = 1) -> int:
    """The side of a Triton block that covers `size`."""
    return max(least, 1 << (size - 1).bit_length())


@triton.constexpr_function
def _side_of(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def lanes_of(size: tl.constexpr) -> tl.tensor:
    """0, 1, 2 and so on, for a power of two of lanes that covers `size` and can be a matmul's side."""
    return tl.arange(0, _side_of(size))


@triton.jit
def row_starts(array: Pointer, rows: tl.tensor, width: tl.constexpr) -> Pointer:
    """A column of pointers to some rows of a matrix."""
    return (array + rows.to(tl.int64) * width)[:, None]


@triton.jit
def load_rows(array: Pointer, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """`array[rows, columns]` of a matrix, with zeros for invalid rows and past the last column."""
    mask = valid[:, None] & (columns < width)[None, :]
    return tl.load(row_starts(array, rows, width) + columns[None, :], mask=mask, other=0)


@triton.jit
def store_rows(
    array: Pointer, rows: tl.tensor, valid: tl.tensor, columns: tl.tensor, width: tl.constexpr, values: tl.tensor
) -> None:
    mask = valid[:, None] & (columns < width)[None, :]
    tl.store(row_starts(array, rows, width) + columns[None, :], values.to(array.dtype.element_ty), mask=mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + a @ b` in float32. Float32 operands stay exact, where Triton's default is tf32."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def add_to_softmax(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, axis: tl.constexpr) -> tuple:
    """A step of the online softmax, over the keys along `axis`. Hidden keys score minus infinity.

    Returns the keys' weights, the factor for all earlier sums, and the new peak and total.
    """
    new_peak = tl.maximum(peak, tl.max(scores, axis))
    weights, decay = tl.exp(scores - tl.expand_dims(new_peak, axis)), tl.exp(peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, axis)


# GPUs before Ada have no FP8 cast, so kernels see FP8 arrays as bytes, and convert with integer operations.


@triton.jit
def from_float16_bits(bits: tl.tensor) -> tl.tensor:
    """A smaller float's bits, placed in a float16, keep their subnormals. Only the exponent's bias differs."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode_fp8(codes: tl.tensor) -> tl.tensor:
    codes = codes.to(tl.int32)
    return from_float16_bits((codes & 128) << 8 | (codes & 127) << 7) * 256.0


@triton.jit
def encode_fp8(x: tl.tensor) -> tl.tensor:
    """The codes of the nearest FP8 values to float32 ones, as int32. What is too large is clipped."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    # Drop 20 of the fraction's 23 bits, with ties going to even, and move the exponent's bias from 127 to 7.
    normal = ((bits + (2**19 - 1) + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Float32s near 2^14 are 2^-9 apart, as FP8's subnormals are, so adding that much does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    return tl.where(size < 0.015625, subnormal, normal) | ((x.to(tl.int32, bitcast=True) >> 24) & 128)


@triton.jit
def as_bytes_if_fp8(array: Pointer) -> Pointer:
    return array.to(tl.pointer_type(tl.uint8)) if array.dtype.element_ty == tl.float8e4nv else array


@triton.constexpr_function
def _kind_of(activation: str) -> str:
    return activation.split(":")[0]


@triton.constexpr_function
def _limit_of(activation: str, which: int) -> float:
    """The limit of the gate (0) or of `up` (1), as `activation_named` reads it, or 0 for none."""
    kind, limits = activation.split(":")[0], activation.split(":")[1:]
    if kind == "situ":
        return float(limits[which]) if which < len(limits) else 1.0 - which
    return float(limits[0]) if limits else 7.0 * (kind == "clamped_swiglu")


@triton.jit
def _squashed(x: tl.tensor, limit: tl.constexpr) -> tuple:
    """`limit * tanh(x / limit)`, and its derivative."""
    share = 2 * tl.sigmoid(x * (2 / limit)) - 1
    return limit * share, 1 - share * share


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, name: tl.constexpr) -> tuple:
    """An `Activation`, and its derivatives by `gate` and by `up`. Whatever is not used costs nothing.

    Each is `x * opened * factor`, of which the first two come from the gate.
    """
    kind: tl.constexpr = _kind_of(name)
    gate_limit: tl.constexpr = _limit_of(name, 0)
    up_limit: tl.constexpr = _limit_of(name, 1)
    x, x_slope, factor, factor_slope = gate, 1.0, up, 1.0
    if kind == "situ":
        x, x_slope = _squashed(gate, gate_limit)
        if up_limit > 0:
            factor, factor_slope = _squashed(up, up_limit)
    elif gate_limit > 0:  # At a limit itself, the derivative is the mean of those on its two sides.
        x, factor = (
            tl.where(gate > gate_limit, gate_limit, gate),
            tl.clamp(up, -up_limit, up_limit, tl.PropagateNan.ALL),
        )
        x_slope = tl.where(gate == gate_limit, 0.5, (gate < gate_limit).to(tl.float32))
        factor_slope = tl.where(tl.abs(up) == up_limit, 0.5, (tl.abs(up) < up_limit).to(tl.float32))

    if kind == "relu2":
        opened, logit_slope = (gate > 0).to(tl.float32), 0.0
    elif kind == "situ":
        opened, logit_slope = tl.sigmoid(gate), 1.0
    elif kind == "clamped_swiglu":
        opened, logit_slope, factor = tl.sigmoid(1.702 * x), 1.702 * x_slope, factor + 1
    elif kind == "gelu_tanh":  # Half of 1 + tanh(z) is the sigmoid of 2z.
        opened = tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
        logit_slope = 1.5957691216 * (1 + 0.134145 * x * x) * x_slope
    else:
        tl.static_assert(kind == "silu")
        opened, logit_slope = tl.sigmoid(x), x_slope
    by_gate = (x_slope * opened + x * logit_slope * opened * (1 - opened)) * factor
    return x * opened * factor, by_gate, x * opened * factor_slope
