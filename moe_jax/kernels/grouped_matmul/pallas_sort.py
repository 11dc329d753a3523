"""Planning the tiles in one launch, for Pallas's Triton lowering."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Int

from moe_jax.kernels.grouped_matmul.tiles import Tiles, count_tiles
from moe_jax.kernels.pairing import Pairing
from moe_jax.kernels.pallas_blocks import div, lanes, launch

MAX_SORTED = 2**19  # Pairs times experts. Every program reads all the pairs, so larger steps are sorted by XLA.
_BLOCK = 128


def plan_tiles(ids: Int[Array, "tokens k"], num_experts: int, rows: int, *, interpret: bool) -> Tiles:
    """A counting sort with a program for each expert, and one more that marks what is left over."""
    capacity = count_tiles(len(ids), ids.shape[1], num_experts, rows)
    out = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in (ids.size, capacity * rows, capacity, 1)]
    kernel = functools.partial(_sort_kernel, experts=num_experts, rows=rows)
    run = launch(kernel, "moe_sort", out, (num_experts + 1,), warps=4, stages=1, interpret=interpret)
    row, pair, expert, occupied = run(ids.ravel())
    return Tiles(Pairing(row.reshape(ids.shape), pair), expert, occupied[0], rows)


def _sort_kernel(
    ids_ref: Any, row_ref: Any, pair_ref: Any, expert_ref: Any, occupied_ref: Any, *, experts: int, rows: int
) -> None:
    own, pairs, expert = pl.program_id(0), ids_ref.shape[0], lanes(0, pl.next_power_of_2(experts))
    is_last, width = own == experts, min(_BLOCK, 4096 // expert.size)

    def read(block: Array, size: int) -> tuple[Array, Array]:
        return (pair := lanes(block, size)), plt.load(ids_ref.at[pair], mask=pair < pairs, other=-2)

    def count(block: Array, sizes: Array) -> Array:
        return sizes + (read(block, width)[1][:, None] == expert[None, :]).astype(jnp.int32).sum(0)

    spans = div(lax.fori_loop(0, pl.cdiv(pairs, width), count, jnp.zeros_like(expert)) + (rows - 1), rows)
    first = jnp.where(expert < own, spans, 0).sum()
    end = jnp.where(is_last, expert_ref.shape[0], jnp.where(expert <= own, spans, 0).sum())

    def place(block: Array, next_row: Array) -> Array:
        pair, ids = read(block, _BLOCK)
        mine = (ids == own).astype(jnp.int32)
        row = next_row + jnp.cumsum(mine) - 1
        plt.store(row_ref.at[pair], jnp.where(is_last, -1, row), mask=ids == jnp.where(is_last, -1, own))
        plt.store(pair_ref.at[jnp.where(ids == own, row, pair_ref.shape[0])], pair, mask=ids == own)
        return next_row + mine.sum()

    def fill(ref: Any, start: Array, stop: Array, value: Array | int) -> None:
        def one_block(block: Array, _: None) -> None:
            index = start + lanes(block, _BLOCK)
            plt.store(ref.at[index], jnp.full(_BLOCK, value, jnp.int32), mask=index < stop)

        lax.fori_loop(0, div(stop - start + (_BLOCK - 1), _BLOCK), one_block, None)

    fill(pair_ref, lax.fori_loop(0, pl.cdiv(pairs, _BLOCK), place, first * rows), end * rows, -1)
    fill(expert_ref, first, end, jnp.minimum(own, experts - 1))
    fill(occupied_ref, jnp.int32(0), is_last.astype(jnp.int32), first)
