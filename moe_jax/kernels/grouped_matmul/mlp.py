"""The experts' MLP from any backend's steps, and its gradient."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels import pairing
from moe_jax.kernels.dense import Activation
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles


def expert_mlp(
    kernel: GroupedMatmul,
    activation: Activation,
    x: Float[Array, "tokens hidden"],
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    projections: Sequence[Projection],
) -> Float[Array, "tokens hidden"]:
    """Each token's weighted sum over its experts of `down(activation(gate(x), up(x)))`. An id of -1 adds nothing.

    `projections` ends with `down`. An expert with no gate has only `up` before it, and an activation of one argument.
    """
    *widening, down = projections
    with jax.named_scope("sort"):
        tiles = kernel.sort(ids, len(down.weight))
    with jax.named_scope("gate_up"):
        inner = matmul(kernel, x, widening, tiles, gather=True, activation=activation)
    with jax.named_scope("down"):
        rows = matmul(kernel, inner, [down], tiles)
    with jax.named_scope("combine"):
        return combine(kernel, rows, tiles.pairing, weights)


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


def _backward(call: _Call, saved: tuple, grad: Array) -> tuple[Array, tuple[Projection, ...], None]:
    (kernel, gather, activation), (x, projections, tiles) = call, saved
    grads: Sequence[Array] = [grad]
    if activation:  # The fused forward pass never stored the activation's inputs, so make them again.
        inputs = [matmul(kernel, x, [p], tiles, gather=gather).astype(jnp.float32) for p in projections]
        pull_back = jax.vjp(activation, *inputs)[1]
        grads = [part.astype(x.dtype) for part in pull_back(grad.astype(jnp.float32))]
    rows = kernel.input_gradient(grads, projections, tiles)
    grad_x = pairing.collect(rows, tiles.pairing) if gather else jnp.where((tiles.pairing.pair >= 0)[:, None], rows, 0)
    grad_projections = tuple(
        Projection._make(kernel.projection_gradient(x, part, projection, tiles, gather=gather))
        for part, projection in zip(grads, projections, strict=True)
    )
    return grad_x, grad_projections, None


_matmul.defvjp(lambda call, *args: (_matmul(call, *args), args), _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def combine(
    kernel: GroupedMatmul, rows: Array, pairs: pairing.Pairing, weights: Float[Array, "tokens k"]
) -> Float[Array, "tokens d"]:
    """`kernel.combine`, with a gradient."""
    return kernel.combine(rows, pairs, weights)


combine.defvjp(lambda kernel, *args: (combine(kernel, *args), args), lambda _, *args: pairing.collect_backward(*args))
