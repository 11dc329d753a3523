"""The reference grouped matmul and its gradients, as loops over the occupied tiles.

`lax.ragged_dot` would be shorter, but XLA expands it to dense work over every expert.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.dense import ACTIVATIONS, einsum, project
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.kernels.pairing import take
from moe_jax.quant.packed import Packed, expand


def matmul(
    x: Float[Array, "tokens_or_rows in"],
    projections: Sequence[Projection],
    tiles: Tiles,
    *,
    gather: bool,
    activation: str | None,
    on_cpu: bool,
) -> Float[Array, "rows out"]:
    def compute(tile: Array, expert: Array) -> Array:
        rows = _read_tile(x, tiles, tile, gather)
        outputs = [_apply(rows, projection, expert, on_cpu) for projection in projections]
        return ACTIVATIONS[activation](*outputs) if activation else outputs[0]

    return _fill_tiles(compute, tiles, projections[0].weight.shape[1], x.dtype)


def input_gradient(
    grads: Sequence[Float[Array, "rows out"]], projections: Sequence[Projection], tiles: Tiles
) -> Float[Array, "rows in"]:
    def compute(tile: Array, expert: Array) -> Array:
        parts = [
            einsum("ro,oi->ri", _read_tile(grad, tiles, tile, False), expand(projection.weight[expert], grad.dtype))
            for grad, projection in zip(grads, projections, strict=True)
        ]
        return sum(parts[1:], parts[0])

    return _fill_tiles(compute, tiles, projections[0].weight.shape[2], grads[0].dtype)


def projection_gradient(
    x: Float[Array, "tokens_or_rows in"],
    grad: Float[Array, "rows out"],
    like: Projection,
    tiles: Tiles,
    *,
    gather: bool,
) -> tuple[Array | None, Array | None]:
    """The gradients of the weight, unless it is packed, and of any bias. Exactly zero for an expert with no rows."""
    live = jnp.arange(len(tiles.expert)) < tiles.occupied

    def add_tile(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, grad_rows = _read_tile(x, tiles, tile, gather), _read_tile(grad, tiles, tile, False)
        return sums[0] + einsum("ro,ri->oi", grad_rows, rows), sums[1] + grad_rows.sum(0, dtype=jnp.float32)

    def one_expert(expert: Array) -> tuple[Array | None, Array | None]:
        first, end = (live & (tiles.expert < expert)).sum(), (live & (tiles.expert <= expert)).sum()
        zeros = jnp.zeros(like.weight.shape[1:], jnp.float32), jnp.zeros(grad.shape[1], jnp.float32)
        weight, bias = lax.fori_loop(first, end, add_tile, zeros)
        return (
            None if isinstance(like.weight, Packed) else weight.astype(like.weight.dtype),
            None if like.bias is None else bias.astype(like.bias.dtype),
        )

    return lax.map(one_expert, jnp.arange(len(like.weight)))


def _apply(rows: Array, projection: Projection, expert: Array, on_cpu: bool) -> Array:
    weight = expand(projection.weight[expert], rows.dtype)
    if on_cpu and len(rows) > 1:
        # The slice is a copy anyway, so widen it on the way. On the left, the CPU's matmul need not repack it.
        out = lax.optimization_barrier(project(weight.astype(jnp.float32), rows)).T
    else:
        out = project(rows, weight, matvec=on_cpu)
    return out if projection.bias is None else out + projection.bias[expert].astype(jnp.float32)


def _read_tile(x: Array, tiles: Tiles, tile: Array, gather: bool) -> Array:
    """A tile's rows of `x`, with zeros for its padding."""
    token = lax.dynamic_slice_in_dim(tiles.pairing.token, tile * tiles.rows, tiles.rows)
    if gather:
        return take(x, token)
    return jnp.where((token >= 0)[:, None], lax.dynamic_slice_in_dim(x, tile * tiles.rows, tiles.rows), 0)


def _fill_tiles(compute: Callable[[Array, Array], Array], tiles: Tiles, width: int, dtype: jnp.dtype) -> Array:
    def fill(tile: Array, out: Array) -> Array:
        rows = compute(tile, tiles.expert[tile]).astype(dtype)
        return lax.dynamic_update_slice_in_dim(out, rows, tile * tiles.rows, 0)

    return lax.fori_loop(0, tiles.occupied, fill, lax.empty((tiles.total_rows, width), dtype))
