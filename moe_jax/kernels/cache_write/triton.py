"""A layer's norms, rotations and cache writes in one Triton launch, with a program for each token."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from moe_jax.kernels.cache_write import CacheWrite, Heads, Norm, Rotation
from moe_jax.kernels.triton_calls import (
    InPlace,
    Pointer,
    as_bytes_if_fp8,
    encode_fp8,
    lanes_of,
    launch,
    like,
    power_of_two,
    row_starts,
)

_PROJECTIONS = 4  # That one launch takes.
_VALUES_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class _WritePlan:
    """One projection's compiled sizes. A program takes `at_once` heads at a time. A count of 0 skips a stage."""

    heads: int
    dim: int
    at_once: int
    cached: bool
    normed_lanes: int
    eps: float
    centred: bool
    pairs: int
    amplitude: float
    interleaved: bool
    start: int


class Triton(CacheWrite):
    """The norms, RoPE and writes of several projections in one launch."""

    backend = "triton"

    def write(self, projections: Sequence[Heads], positions: Array, rows: Array) -> list[Array]:
        results: dict[int, Array] = {}
        caches_first = sorted(range(len(projections)), key=lambda i: projections[i].cache is None)
        for some in itertools.batched(caches_first, _PROJECTIONS):
            inputs, outs, plans = zip(*(_operands(projections[i]) for i in some), strict=True)
            unused = (None,) * (_PROJECTIONS - len(some))
            operands = positions, rows, inputs, *outs, *unused, *plans, *unused
            written = launch(moe_cache_write, (len(positions),), self.target, *operands, registers=128)
            results |= zip(some, written, strict=True)
        return [results[i] for i in range(len(projections))]


def _operands(heads: Heads) -> tuple[tuple[Array, ...], Any, _WritePlan]:
    """Its inputs, of which `x` stands in for those that it lacks; its output; and its plan."""
    (_, count, dim), norm, rotation = heads.x.shape, heads.norm or Norm(0, 0), heads.rotation or Rotation(())
    values = _VALUES_AT_ONCE // 2 if heads.norm and dim > 128 else _VALUES_AT_ONCE  # Or their norms would spill.
    at_once = min(power_of_two(count), max(1, values // power_of_two(dim)))
    turning = len(rotation.frequencies), float(rotation.amplitude), rotation.interleaved, rotation.start
    plan = _WritePlan(count, dim, at_once, heads.cache is not None, norm.lanes, norm.eps, norm.centred, *turning)
    frequencies = heads.rotation and jnp.array(rotation.frequencies, jnp.float32)
    inputs = tuple(heads.x if array is None else array for array in (heads.x, heads.weight, heads.bias, frequencies))
    return inputs, InPlace(heads.cache) if plan.cached else like(heads.x), plan


@triton.jit
def moe_cache_write(
    positions: Pointer,
    rows: Pointer,
    inputs: tl.tuple,
    out0: Pointer,
    out1: Pointer,
    out2: Pointer,
    out3: Pointer,
    plan0: tl.constexpr,
    plan1: tl.constexpr,
    plan2: tl.constexpr,
    plan3: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    position, row = tl.load(positions + token).to(tl.float32), tl.load(rows + token)
    _finish(token, position, row, inputs[0], out0, plan0)
    if out1 is not None:
        _finish(token, position, row, inputs[1], out1, plan1)
    if out2 is not None:
        _finish(token, position, row, inputs[2], out2, plan2)
    if out3 is not None:
        _finish(token, position, row, inputs[3], out3, plan3)


@triton.jit
def _finish(
    token: tl.tensor, position: tl.tensor, row: tl.tensor, inputs: tl.tuple, out: Pointer, plan: tl.constexpr
) -> None:
    x, weight, bias, frequencies = inputs
    target = row if plan.cached else token
    stop: tl.constexpr = plan.start + 2 * plan.pairs
    if target >= 0:
        if plan.pairs > 0:
            pair = lanes_of(plan.pairs)
            angles = (position * tl.load(frequencies + pair, mask=pair < plan.pairs, other=0))[None, :]
            cos, sin = tl.cos(angles) * plan.amplitude, tl.sin(angles) * plan.amplitude
        for first_head in range(0, plan.heads, plan.at_once):
            head = first_head + tl.arange(0, plan.at_once)
            real = (head < plan.heads)[:, None]
            source = row_starts(x, token.to(tl.int64) * plan.heads + head, plan.dim)
            sink = row_starts(as_bytes_if_fp8(out), target.to(tl.int64) * plan.heads + head, plan.dim)
            mean, scale = _moments(source, real, plan)
            normed = (source, mean, scale, weight, bias)
            if plan.start > 0:
                _copy(normed, sink, real, 0, plan.start, plan)
            if stop < plan.dim:
                _copy(normed, sink, real, stop, plan.dim, plan)
            if plan.pairs > 0:
                lane, valid = plan.start + pair[None, :], real & (pair < plan.pairs)[None, :]
                lead = lane + pair[None, :] if plan.interleaved else lane
                first = _load(normed, lead, valid, plan)
                second = _load(normed, lead + (1 if plan.interleaved else plan.pairs), valid, plan)
                _store(sink + lane, (first * cos - second * sin).to(x.dtype.element_ty), valid)
                _store(sink + lane + plan.pairs, (second * cos + first * sin).to(x.dtype.element_ty), valid)


@triton.jit
def _moments(source: Pointer, real: tl.tensor, plan: tl.constexpr) -> tuple:
    """What the norm takes from each head, and what it then multiplies it by."""
    mean = tl.full([plan.at_once, 1], 0, tl.float32)
    scale = mean
    if plan.normed_lanes > 0:
        lane = lanes_of(plan.normed_lanes)[None, :]
        x = tl.load(source + lane, mask=real & (lane < plan.normed_lanes), other=0).to(tl.float32)
        if plan.centred:
            mean = tl.sum(x, 1)[:, None] / plan.normed_lanes
            x = tl.where(lane < plan.normed_lanes, x - mean, 0.0)
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / plan.normed_lanes + plan.eps)
    return mean, scale


@triton.jit
def _load(normed: tl.tuple, lane: tl.tensor, valid: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Some lanes of some heads after their norm, rounded to their own type, as float32."""
    source, mean, scale, weight, bias = normed
    x = tl.load(source + lane, mask=valid, other=0)
    if plan.normed_lanes > 0:
        inside = lane < plan.normed_lanes
        wide = (x.to(tl.float32) - mean) * scale * tl.load(weight + lane, mask=inside, other=0).to(tl.float32)
        if plan.centred:
            wide += tl.load(bias + lane, mask=inside, other=0).to(tl.float32)
        x = tl.where(inside, wide.to(x.dtype), x)
    return x.to(tl.float32)


@triton.jit
def _copy(
    normed: tl.tuple, sink: Pointer, real: tl.tensor, start: tl.constexpr, stop: tl.constexpr, plan: tl.constexpr
) -> None:
    lane = start + lanes_of(stop - start)[None, :]
    valid = real & (lane < stop)
    _store(sink + lane, _load(normed, lane, valid, plan), valid)


@triton.jit
def _store(places: Pointer, values: tl.tensor, valid: tl.tensor) -> None:
    if places.dtype.element_ty == tl.uint8:
        values = encode_fp8(values.to(tl.float32))
    tl.store(places, values.to(places.dtype.element_ty), mask=valid)
