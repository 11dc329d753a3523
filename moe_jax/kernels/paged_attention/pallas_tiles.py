"""Loading tiles of heads and of cached rows in a kernel for the Triton lowering, whose sides are powers of two."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.paged_attention.storage import widen_bits
from moe_jax.kernels.paged_attention.work import divide

MIN_SIDE = 16  # Of a matmul in Triton.


class Lanes(NamedTuple):
    lane: Int[Array, "1 lanes"]
    inside: Bool[Array, "1 lanes"]


def lanes(start: int, end: int) -> Lanes:
    """A power of two of lanes that covers a range, and which of them are in it."""
    lane = start + jnp.arange(max(MIN_SIDE, pl.next_power_of_2(end - start)), dtype=jnp.int32)[None, :]
    return Lanes(lane, lane < end)


def load_tile(
    ref: Any, rows: Int[Array, " rows"], head: Any, valid: Bool[Array, " rows"], part: Lanes, dtype: DTypeLike
) -> Array:
    """`ref[rows, head, part]` as `dtype`, with zeros wherever it is not valid."""
    tile = plt.load(ref.at[rows[:, None], head, part.lane], mask=valid[:, None] & part.inside, other=0.0)
    return widen_bits(tile, dtype)


def find_rows(table_ref: Any, sequence: Array, position: Array, valid: Array, page_size: int) -> Array:
    """The rows of the cache that hold a sequence's positions."""
    page, within = divide(position, page_size)
    return plt.load(table_ref.at[sequence, page], mask=valid, other=0) * page_size + within
