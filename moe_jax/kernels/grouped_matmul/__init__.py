"""Multiply each row by its own expert's weights, doing work only for the rows that exist."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.backend import Backend, Kernels
from moe_jax.kernels.dense import ACTIVATIONS, project
from moe_jax.kernels.grouped_matmul import xla
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles, one_expert_tiles, plan_tiles
from moe_jax.kernels.pairing import collect, take
from moe_jax.kernels.trust import Trial
from moe_jax.quant.packed import FORMATS, Matrix, Packed, expand, random_packed

__all__ = ["Projection", "Tiles", "grouped_matmul", "linear", "plan_tiles", "tile_rows"]


class _Mode(NamedTuple):
    backend: Backend
    on_cpu: bool
    gather: bool
    activation: str | None


def _backend(weights: Sequence[Matrix], dtype: DTypeLike, kernels: Kernels) -> Backend:
    """Pallas only if it is trusted with every one of the weights' formats."""
    backends = [kernels.backend(TRIALS[w.format if isinstance(w, Packed) else None], dtype) for w in weights]
    return "xla" if "xla" in backends else backends[0]


def tile_rows(
    tokens: int, rows_per_expert: float, weights: Sequence[Matrix], dtype: DTypeLike, kernels: Kernels
) -> int:
    """The height of a tile, given the rows that an expert gets on average.

    A short tile reads an expert's weights once more; a tall one multiplies padding.
    """
    wanted = 2 ** math.ceil(math.log2(max(1, min(tokens, 2 * rows_per_expert))))
    if _backend(weights, dtype, kernels) != "xla":
        return max(16, min(wanted, 32 if jnp.dtype(dtype) == jnp.float32 else 128))
    if not kernels.on_cpu:
        return min(wanted, 512)
    return min(wanted, 32 if rows_per_expert <= 128 else 64)


def grouped_matmul(
    x: Float[Array, "tokens_or_rows in"],
    projections: Sequence[Projection],
    tiles: Tiles,
    kernels: Kernels,
    *,
    gather: bool = False,
    activation: str | None = None,
) -> Float[Array, "rows out"]:
    """Apply to each row of `tiles` its expert's projection. Rows that hold no pair come back as garbage.

    Args:
        x: One row for each token if `gather`, else already in the order of `tiles`.
        projections: One, or a gate and an up projection for `activation` to join.
    """
    backend = _backend([projection.weight for projection in projections], x.dtype, kernels)
    return _matmul(_Mode(backend, kernels.on_cpu, gather, activation), x, tuple(projections), tiles)


def linear(x: Float[Array, "tokens in"], weight: Matrix, kernels: Kernels) -> Float[Array, "tokens out"]:
    """`x @ weight.T` for one matrix, as float32. On a GPU a packed matrix is run as a single expert."""
    if not isinstance(weight, Packed) or _backend([weight], x.dtype, kernels) == "xla":
        return project(x, expand(weight, x.dtype), matvec=kernels.on_cpu and len(x) == 1)
    tiles = one_expert_tiles(len(x), tile_rows(len(x), len(x), [weight], x.dtype, kernels))
    return grouped_matmul(x, [Projection(weight[None])], tiles, kernels, gather=True)[: len(x)].astype(jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(mode: _Mode, x: Array, projections: tuple[Projection, ...], tiles: Tiles) -> Array:
    backend, on_cpu, gather, activation = mode
    if backend == "xla":
        return xla.matmul(x, projections, tiles, gather=gather, activation=activation, on_cpu=on_cpu)
    from moe_jax.kernels.grouped_matmul import pallas

    return pallas.matmul(x, projections, tiles, gather=gather, activation=activation, interpret=backend == "interpret")


def _backward(mode: _Mode, saved: tuple, grad: Array) -> tuple[Array, tuple[Projection, ...], None]:
    x, projections, tiles = saved
    grads: Sequence[Array] = [grad]
    if mode.activation:  # The fused forward pass never stored the gate and up values, so make them again.
        inputs = [_matmul(mode._replace(activation=None), x, (p,), tiles).astype(jnp.float32) for p in projections]
        pull_back = jax.vjp(ACTIVATIONS[mode.activation], *inputs)[1]
        grads = [part.astype(x.dtype) for part in pull_back(grad.astype(jnp.float32))]
    grad_rows = xla.input_gradient(grads, projections, tiles)
    grad_x = collect(grad_rows, tiles.pairing) if mode.gather else _only_pairs(grad_rows, tiles)
    grad_projections = tuple(
        Projection._make(xla.projection_gradient(x, part, projection, tiles, gather=mode.gather))
        for part, projection in zip(grads, projections, strict=True)
    )
    return grad_x, grad_projections, None


def _only_pairs(rows: Array, tiles: Tiles) -> Array:
    return jnp.where((tiles.pairing.pair >= 0)[:, None], rows, 0)


_matmul.defvjp(lambda mode, *args: (_matmul(mode, *args), args), _backward)


def _trial(format: str | None, backend: Backend, dtype: np.dtype) -> list[Array]:
    rng = np.random.default_rng(0)
    experts, hidden, width = 4, 416, 160  # Several steps of the pipeline, and a ragged edge on both sides.
    x = rng.normal(size=(150, hidden)).astype(dtype)
    ids = rng.permuted(np.tile(np.array([-1, 0, 1, 3], np.int32), (len(x), 1)), axis=1)[:, :2]

    def draw(outputs: int, inputs: int) -> Projection:
        weight, bias = (jnp.asarray(rng.normal(0, 0.05, (experts, outputs, *rest)), dtype) for rest in ([inputs], []))
        return Projection(random_packed(jax.random.key(outputs), weight.shape, format) if format else weight, bias)

    @functools.partial(jax.jit, static_argnums=0)
    def run(rows: int, x: Array, ids: Array, gate: Projection, up: Projection, down: Projection) -> Array:
        tiles = plan_tiles(ids, experts, rows)
        inner = _matmul(_Mode(backend, False, True, "silu"), x, (gate, up), tiles)
        return take(_matmul(_Mode(backend, False, False, None), inner, (down,), tiles), tiles.pairing.row)

    weights = draw(width, hidden), draw(width, hidden), draw(hidden, width)
    return [run(rows, x, ids, *weights) for rows in (16, 32 if dtype == jnp.float32 else 128)]


TRIALS = {
    format: Trial(f"grouped_matmul_{format or 'plain'}", functools.partial(_trial, format))
    for format in (None, *FORMATS)
}
