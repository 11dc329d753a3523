"""Both gradients of the grouped matmul in XLA, as loops over the occupied tiles."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles, read_rows
from moe_jax.quant.packed import Packed, expand


def input_gradient(
    grads: Sequence[Float[Array, "rows out"]], projections: Sequence[Projection], tiles: Tiles
) -> Float[Array, "rows in"]:
    def fill(tile: Array, out: Array) -> Array:
        parts = [
            einsum(
                "ro,oi->ri",
                read_rows(grad, tiles, tile, tiles.rows, False),
                expand(p.weight[tiles.expert[tile]], grad.dtype),
            )
            for grad, p in zip(grads, projections, strict=True)
        ]
        return lax.dynamic_update_slice_in_dim(out, sum(parts[1:], parts[0]).astype(out.dtype), tile * tiles.rows, 0)

    return lax.fori_loop(
        0, tiles.occupied, fill, lax.empty((tiles.total_rows, projections[0].weight.shape[2]), grads[0].dtype)
    )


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
        rows, grad_rows = (
            read_rows(x, tiles, tile, tiles.rows, gather),
            read_rows(grad, tiles, tile, tiles.rows, False),
        )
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
