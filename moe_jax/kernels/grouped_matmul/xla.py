"""The reference grouped matmul and its gradients, as loops over the occupied tiles.

`lax.ragged_dot` would be shorter, but XLA expands it to dense work over every expert.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.dense import ACTIVATIONS, einsum, project
from moe_jax.kernels.grouped_matmul.choice import Choice
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.kernels.pairing import take
from moe_jax.quant.packed import Packed, expand

SHORT = 64


def matmul(
    x: Float[Array, "tokens_or_rows in"],
    projections: Sequence[Projection],
    tiles: Tiles,
    choice: Choice,
    *,
    gather: bool,
    activation: str | None,
    on_cpu: bool,
) -> Float[Array, "rows out"]:
    """Each matmul takes up to `choice.run` tiles of one expert."""
    run = min(choice.run, len(tiles.expert))

    def finish(products: list[Array], expert: Array) -> Array:
        parts = zip(products, projections, strict=True)
        sums = [out if p.bias is None else out + p.bias[expert].astype(jnp.float32) for out, p in parts]
        return (ACTIVATIONS[activation](*sums) if activation else sums[0]).astype(x.dtype)

    if not run:
        rows = _read_rows(x, tiles, 0, tiles.total_rows, gather).astype(jnp.float32)[:, None]
        weights = (jnp.asarray(p.weight).at[tiles.expert].get(mode="promise_in_bounds") for p in projections)
        sums = [(rows * weight.astype(x.dtype).astype(jnp.float32)).sum(-1) for weight in weights]
        return lax.optimization_barrier(finish(sums, tiles.expert))

    def multiply(count: int, tile: Array, weights: list[Array]) -> Array:
        rows = _read_rows(x, tiles, tile, count * tiles.rows, gather)
        products = [_product(rows, weight, on_cpu) for weight in weights]
        return jnp.pad(finish(products, tiles.expert[tile]), [(0, (run - count) * tiles.rows), (0, 0)])

    def next_run(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tile, out = state
        weights = [expand(projection.weight[tiles.expert[tile]], x.dtype) for projection in projections]
        if choice.widen:  # The slice is a copy anyway, so this costs little.
            weights = [weight.astype(jnp.float32) for weight in weights]
        ahead = tile + jnp.arange(run)
        count = (
            ((take(tiles.expert, ahead, -1) == tiles.expert[tile]) & (ahead < tiles.occupied)).sum() if run > 1 else 1
        )
        rows = lax.switch(count - 1, [functools.partial(multiply, n + 1) for n in range(run)], tile, weights)
        # A short run's padding spills over the next one's rows, which are written after it.
        return tile + count, lax.dynamic_update_slice_in_dim(out, rows, tile * tiles.rows, 0)

    out = lax.empty((tiles.total_rows + (run - 1) * tiles.rows, projections[0].weight.shape[1]), x.dtype)
    return lax.while_loop(lambda state: state[0] < tiles.occupied, next_run, (jnp.int32(0), out))[1][: tiles.total_rows]


def _product(rows: Array, weight: Array, on_cpu: bool) -> Array:
    # On the left, the CPU's float32 matmul need not repack the weights.
    if on_cpu and weight.dtype == jnp.float32 and 1 < len(rows) <= SHORT:
        return lax.optimization_barrier(project(weight, rows)).T
    return project(rows.astype(weight.dtype), weight, matvec=on_cpu and len(rows) == 1)


def input_gradient(
    grads: Sequence[Float[Array, "rows out"]], projections: Sequence[Projection], tiles: Tiles
) -> Float[Array, "rows in"]:
    def fill(tile: Array, out: Array) -> Array:
        parts = [
            einsum(
                "ro,oi->ri",
                _read_rows(grad, tiles, tile, tiles.rows, False),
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
            _read_rows(x, tiles, tile, tiles.rows, gather),
            _read_rows(grad, tiles, tile, tiles.rows, False),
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


def _read_rows(x: Array, tiles: Tiles, tile: Array | int, count: int, gather: bool) -> Array:
    """Rows of `x` from the start of a tile, with zeros for padding."""
    token = lax.dynamic_slice_in_dim(tiles.pairing.token, tile * tiles.rows, count)
    if gather:
        return take(x, token)
    return jnp.where((token >= 0)[:, None], lax.dynamic_slice_in_dim(x, tile * tiles.rows, count), 0)
