"""The experts' MLP from any backend's steps, and its gradient."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.kernels.dense import Activation
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.quant.packed import Packed


def expert_mlp(
    kernel: GroupedMatmul,
    activation: Activation,
    x: Float[Array, "tokens hidden"] | Packed,
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    projections: Sequence[Projection],
    *,
    dtype: DTypeLike | None = None,
    skip_unrouted: bool = False,
) -> Float[Array, "tokens hidden"]:
    """Each token's weighted sum over its experts of `down(activation(gate(x), up(x)))`. An id of -1 adds nothing.

    `projections` ends with `down`. An expert with no gate has only `up` before it, and an activation of one argument.

    Args:
        x: If it is FP8, so are the weights, and so will `down`'s input be. There is then no gradient.
        dtype: The compute type, for an `x` in FP8.
        skip_unrouted: Whether a token with no expert here may get garbage, in place of zeros.
    """
    *widening, down = projections
    with jax.named_scope("sort"):
        tiles = dataclasses.replace(kernel.sort(ids, len(down.weight)), skip_unrouted=skip_unrouted)
    if isinstance(x, Packed):
        assert dtype is not None
        with jax.named_scope("gate_up"):
            inner = kernel.matmul_fp8(x, widening, tiles, gather=True, activation=activation, dtype=dtype)
        with jax.named_scope("down"):
            rows = kernel.matmul_fp8(kernel.quantize(inner, tiles), [down], tiles, gather=False, dtype=dtype)
    else:
        with jax.named_scope("gate_up"):
            inner = matmul(kernel, x, widening, tiles, gather=True, activation=activation)
        with jax.named_scope("down"):
            rows = matmul(kernel, inner, [down], tiles)
    with jax.named_scope("combine"):
        return combine(kernel, rows, tiles, weights)


def matmul(
    kernel: GroupedMatmul,
    x: Float[Array, "tokens_or_rows in"],
    projections: Sequence[Projection],
    tiles: Tiles,
    *,
    gather: bool = False,
    activation: Activation | None = None,
) -> Float[Array, "rows out"]:
    """`kernel.matmul`, with a gradient."""
    return _matmul(_Call(kernel, gather, activation), x, tuple(projections), tiles)


class _Call(NamedTuple):
    kernel: GroupedMatmul
    gather: bool
    activation: Activation | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(call: _Call, x: Array, projections: tuple[Projection, ...], tiles: Tiles) -> Array:
    return call.kernel.matmul(x, projections, tiles, gather=call.gather, activation=call.activation)


def _forward(call: _Call, x: Array, projections: tuple[Projection, ...], tiles: Tiles) -> tuple[Array, tuple]:
    """The fused kernel stores none of the activation's inputs. Making them apart is cheaper than making them again."""
    kernel, gather, activation = call
    if activation is None:
        return _matmul(call, x, projections, tiles), (x, projections, tiles, [])
    inputs = [kernel.matmul(x, [projection], tiles, gather=gather) for projection in projections]
    (out,) = kernel.map_rows(lambda *inputs: [activation(*inputs)], inputs, tiles)
    return out, (x, projections, tiles, inputs)


def _backward(call: _Call, saved: tuple, grad: Array) -> tuple[Array, tuple[Projection, ...], None]:
    """As in the forward pass, rows that hold no pair get garbage."""
    (kernel, gather, activation), (x, projections, tiles, inputs) = call, saved
    grads = [grad]
    if activation:
        grads = kernel.map_rows(lambda grad, *inputs: jax.vjp(activation, *inputs)[1](grad), [grad, *inputs], tiles)
    rows = kernel.input_gradient(grads, projections, tiles)
    grad_projections = tuple(
        Projection._make(kernel.projection_gradient(x, part, projection, tiles, gather=gather))
        for part, projection in zip(grads, projections, strict=True)
    )
    return kernel.combine(rows, tiles, None) if gather else rows, grad_projections, None


_matmul.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def combine(
    kernel: GroupedMatmul, rows: Array, tiles: Tiles, weights: Float[Array, "tokens k"]
) -> Float[Array, "tokens d"]:
    """`kernel.combine`, with a gradient."""
    return kernel.combine(rows, tiles, weights)


def _combine_backward(kernel: GroupedMatmul, saved: tuple[Array, Tiles, Array], grad: Array) -> tuple:
    grad_rows, grad_weights = kernel.combine_gradient(*saved, grad)
    return grad_rows, None, grad_weights


combine.defvjp(lambda kernel, *args: (combine(kernel, *args), args), _combine_backward)
