"""Moving rows for Pallas's Triton lowering. A program takes one token, so rows that hold no pair cost nothing."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Shaped

from moe_jax.kernels.pairing import Pairing
from moe_jax.kernels.pallas_blocks import for_own_blocks, lanes, launch, load, row_grid
from moe_jax.kernels.permute.interface import Permute


class Pallas(Permute):
    backend = "pallas"
    interpret: ClassVar[bool] = False

    def spread(self, x: Array, pairing: Pairing) -> Array:
        return spread(x, pairing, interpret=self.interpret)

    def collect(self, rows: Array, pairing: Pairing) -> Array:
        return collect(rows, pairing, None, skip_unrouted=False, interpret=self.interpret)


class Interpreted(Pallas):
    backend = "interpret"
    interpret = True


def _block(pairing: Pairing, width: int, values: int = 8192) -> int:
    """The columns that a program takes at once, so that it holds no more than so many `values` of a token's rows."""
    return min(1024, pl.next_power_of_2(width), values // pl.next_power_of_2(pairing.row.shape[1]))


def _own_rows(row_ref: Any) -> tuple[Array, Array, Array]:
    """This program's token, its choices, and their rows."""
    token, k = pl.program_id(0), row_ref.shape[1]
    choice = lanes(0, pl.next_power_of_2(k))
    return token, choice, plt.load(row_ref.at[token, choice], mask=choice < k, other=-1)


def _store_rows(ref: Any, row: Array, column: Array, values: Array, transposed: bool = False) -> None:
    height, width = ref.shape[::-1] if transposed else ref.shape
    inside = (row >= 0)[:, None] & (column < width)[None, :]
    place = jnp.where(row >= 0, row, height)[:, None], column[None, :]
    values = jnp.broadcast_to(values, inside.shape).astype(ref.dtype)
    plt.store(ref.at[place[::-1] if transposed else place], values, mask=inside)


def spread(
    x: Shaped[Array, "tokens d"], pairing: Pairing, *, transposed: bool = False, interpret: bool
) -> Shaped[Array, "rows d"]:
    """With `transposed`, the result is `[d, rows]`."""
    (tokens, width), block = x.shape, _block(pairing, x.shape[1])

    def kernel(x_ref: Any, row_ref: Any, out_ref: Any) -> None:
        token, _, row = _own_rows(row_ref)

        def copy(part: Array) -> None:
            column = lanes(part, block)
            values = plt.load(x_ref.at[token, column], mask=column < width, other=0)
            _store_rows(out_ref, row, column, values[None, :], transposed)

        for_own_blocks(pl.cdiv(width, block), row.max() >= 0, copy)

    shape, grid = (len(pairing.pair), width), row_grid(tokens, pl.cdiv(width, block))
    out = jax.ShapeDtypeStruct(shape[::-1] if transposed else shape, x.dtype)
    return launch(kernel, "moe_spread", out, grid, warps=4, stages=1, interpret=interpret)(x, pairing.row)


def collect(
    rows: Float[Array, "rows d"],
    pairing: Pairing,
    weights: Float[Array, "tokens k"] | None,
    *,
    skip_unrouted: bool,
    interpret: bool,
) -> Float[Array, "tokens d"]:
    """Each token's weighted sum of its rows. With `skip_unrouted`, a token that has none is left unwritten."""
    tokens, width, block = len(pairing.row), rows.shape[1], _block(pairing, rows.shape[1])

    def kernel(rows_ref: Any, row_ref: Any, weights_ref: Any, out_ref: Any) -> None:
        token, choice, row = _own_rows(row_ref)

        def add_up(part: Array) -> None:
            values = load(rows_ref, (), row, row >= 0, part * block, block).astype(jnp.float32)
            if weights_ref is not None:
                values *= plt.load(weights_ref.at[token, choice], mask=row >= 0, other=0.0)[:, None]
            column = lanes(part, block)
            plt.store(out_ref.at[token, column], values.sum(0).astype(out_ref.dtype), mask=column < width)

        for_own_blocks(pl.cdiv(width, block), row.max() >= 0 if skip_unrouted else True, add_up)

    out, grid = jax.ShapeDtypeStruct((tokens, width), rows.dtype), row_grid(tokens, pl.cdiv(width, block))
    return launch(kernel, "moe_combine", out, grid, warps=4, stages=1, interpret=interpret)(rows, pairing.row, weights)


def collect_gradient(
    rows: Float[Array, "rows d"],
    pairing: Pairing,
    weights: Float[Array, "tokens k"],
    grad: Float[Array, "tokens d"],
    *,
    interpret: bool,
) -> tuple[Float[Array, "rows d"], Float[Array, "tokens k"]]:
    """The gradients of `collect`'s rows and weights."""
    kernel = functools.partial(_gradient_kernel, block=_block(pairing, rows.shape[1], values=4096))
    out = jax.ShapeDtypeStruct(rows.shape, rows.dtype), jax.ShapeDtypeStruct(weights.shape, weights.dtype)
    run = launch(kernel, "moe_combine_gradient", out, (len(weights),), warps=4, stages=2, interpret=interpret)
    return run(rows, pairing.row, weights, grad)


def _gradient_kernel(
    rows_ref: Any,
    row_ref: Any,
    weights_ref: Any,
    grad_ref: Any,
    grad_rows_ref: Any,
    grad_weights_ref: Any,
    *,
    block: int,
) -> None:
    (token, choice, row), width = _own_rows(row_ref), rows_ref.shape[1]
    weights = plt.load(weights_ref.at[token, choice], mask=row >= 0, other=0.0)

    def one_block(part: Array, products: Array) -> Array:
        column = lanes(part, block)
        grad = plt.load(grad_ref.at[token, column], mask=column < width, other=0.0).astype(jnp.float32)[None, :]
        _store_rows(grad_rows_ref, row, column, grad * weights[:, None])
        return products + (load(rows_ref, (), row, row >= 0, part * block, block).astype(jnp.float32) * grad).sum(1)

    blocks = jnp.int32(row.max() >= 0) * pl.cdiv(width, block)
    products = lax.fori_loop(0, blocks, one_block, jnp.zeros(choice.shape, jnp.float32))
    products = jnp.where(row >= 0, products, 0).astype(grad_weights_ref.dtype)
    plt.store(grad_weights_ref.at[token, choice], products, mask=choice < row_ref.shape[1])
