"""Running each operation on a choice's backend, and their gradients."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels import pairing
from moe_jax.kernels.dense import ACTIVATIONS
from moe_jax.kernels.grouped_matmul import xla
from moe_jax.kernels.grouped_matmul.choice import Choice
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles, plan_tiles


class Mode(NamedTuple):
    """Attributes:
    gather: `x` has a row for each token, not one for each row of the tiles.
    activation: Joins a gate and an up projection.
    """

    choice: Choice
    on_cpu: bool
    gather: bool = False
    activation: str | None = None


def sort_into_tiles(ids: Int[Array, "tokens k"], num_experts: int, choice: Choice) -> Tiles:
    if choice.backend != "xla":
        from moe_jax.kernels.grouped_matmul import pallas_pairing

        if ids.size * num_experts <= pallas_pairing.MAX_SORTED:
            return pallas_pairing.plan_tiles(ids, num_experts, choice)
    return plan_tiles(ids, num_experts, choice.rows)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul(
    mode: Mode, x: Float[Array, "rows in"], projections: tuple[Projection, ...], tiles: Tiles
) -> Float[Array, "rows out"]:
    """Apply to each row of `tiles` its expert's projection. Rows that hold no pair come back as garbage."""
    choice, on_cpu, gather, activation = mode
    if choice.backend == "xla":
        return xla.matmul(x, projections, tiles, choice, gather=gather, activation=activation, on_cpu=on_cpu)
    if choice.backend == "mosaic":
        from moe_jax.kernels.grouped_matmul import mosaic

        return mosaic.matmul(x, projections, tiles, choice, gather=gather, activation=activation)
    from moe_jax.kernels.grouped_matmul import pallas

    return pallas.matmul(x, projections, tiles, choice, gather=gather, activation=activation)


def _backward(mode: Mode, saved: tuple, grad: Array) -> tuple[Array, tuple[Projection, ...], None]:
    x, projections, tiles = saved
    grads: Sequence[Array] = [grad]
    if mode.activation:  # The fused forward pass never stored the gate and up values, so make them again.
        inputs = [matmul(mode._replace(activation=None), x, (p,), tiles).astype(jnp.float32) for p in projections]
        pull_back = jax.vjp(ACTIVATIONS[mode.activation], *inputs)[1]
        grads = [part.astype(x.dtype) for part in pull_back(grad.astype(jnp.float32))]
    for_input, for_projection = xla.input_gradient, xla.projection_gradient
    if mode.choice.backend != "xla":
        from moe_jax.kernels.grouped_matmul import pallas_gradients

        for_input = functools.partial(pallas_gradients.input_gradient, choice=mode.choice)
        for_projection = functools.partial(pallas_gradients.projection_gradient, choice=mode.choice)
    rows = for_input(grads, projections, tiles)
    grad_x = (
        pairing.collect(rows, tiles.pairing) if mode.gather else jnp.where((tiles.pairing.pair >= 0)[:, None], rows, 0)
    )
    parts = zip(grads, projections, strict=True)
    return grad_x, tuple(Projection._make(for_projection(x, *part, tiles, gather=mode.gather)) for part in parts), None


matmul.defvjp(lambda mode, *args: (matmul(mode, *args), args), _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def combine(
    choice: Choice, rows: Array, pairs: pairing.Pairing, weights: Float[Array, "tokens k"]
) -> Float[Array, "tokens d"]:
    if choice.backend == "xla":
        return pairing.collect(rows, pairs, weights)
    from moe_jax.kernels.grouped_matmul import pallas_pairing

    return pallas_pairing.combine(rows, pairs, weights, choice)


combine.defvjp(lambda choice, *args: (combine(choice, *args), args), lambda _, *args: pairing.collect_backward(*args))


def gated_mlp(
    mode: Mode,
    x: Float[Array, "tokens hidden"],
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    mlp: Sequence[Projection],
) -> Float[Array, "tokens hidden"]:
    """Each token's weighted sum over its experts of `down(activation(gate(x), up(x)))`. An id of -1 adds nothing."""
    gate, up, down = mlp
    tiles = sort_into_tiles(ids, len(gate.weight), mode.choice)
    inner = matmul(mode._replace(gather=True), x, (gate, up), tiles)
    return combine(mode.choice, matmul(Mode(mode.choice, mode.on_cpu), inner, (down,), tiles), tiles.pairing, weights)
