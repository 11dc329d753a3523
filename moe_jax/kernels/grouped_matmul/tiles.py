"""The row order of a grouped matmul: pairs sorted by expert, in tiles that each belong to one expert."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.pairing import Pairing, sort_into_groups, take
from moe_jax.quant.packed import Packed


class Projection(NamedTuple):
    """One linear map for each expert."""

    weight: Float[Array, "experts out in"] | Packed
    bias: Float[Array, "experts out"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """The first `occupied` tiles hold every pair. Rows of later tiles are never read or written.

    Attributes:
        skip_unrouted: Whether a token with no pair may get garbage for its sum, in place of zeros.
    """

    pairing: Pairing
    expert: Int[Array, " tiles"]
    occupied: Int[Array, ""]
    rows: int = dataclasses.field(metadata={"static": True})  # Per tile.
    skip_unrouted: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def total_rows(self) -> int:
        return len(self.pairing.pair)


def count_tiles(tokens: int, k: int, num_experts: int, rows: int) -> int:
    """At worst every expert ends with a tile of one row; and no expert has more rows than there are tokens."""
    pairs = tokens * min(k, num_experts)
    return min(pairs, (pairs + num_experts * (rows - 1)) // rows, num_experts * -(-tokens // rows))


def plan_tiles(ids: Int[Array, "tokens k"], num_experts: int, rows: int) -> Tiles:
    """Tiles of `rows` rows, with room for the worst routing. A token's ids are distinct, or -1."""
    capacity = count_tiles(len(ids), ids.shape[1], num_experts, rows)
    pairing, sizes = sort_into_groups(ids, num_experts, num_rows=capacity * rows, align=rows)
    ends = jnp.cumsum(-(-sizes // rows))
    expert = (ends[:-1] <= jnp.arange(capacity)[:, None]).sum(1, dtype=jnp.int32)
    return Tiles(pairing, expert, ends[-1], rows)


def one_expert_tiles(tokens: int, rows: int) -> Tiles:
    """Every token once, in order."""
    count = -(-tokens // rows)
    row = jnp.arange(count * rows, dtype=jnp.int32)
    pairing = Pairing(row[:tokens, None], jnp.where(row < tokens, row, -1))
    return Tiles(pairing, jnp.zeros(count, jnp.int32), jnp.int32(count), rows)


def first_rows(tiles: Tiles, num_experts: int) -> Int[Array, " experts+1"]:
    """Where each expert's tiles start, and where the last one's end."""
    occupied = jnp.arange(len(tiles.expert)) < tiles.occupied
    return (occupied & (tiles.expert < jnp.arange(num_experts + 1)[:, None])).sum(1, dtype=jnp.int32) * tiles.rows


def read_rows(x: Array, tiles: Tiles, tile: Array | int, count: int, gather: bool) -> Array:
    """Rows of `x` from the start of a tile, with zeros for padding."""
    token = lax.dynamic_slice_in_dim(tiles.pairing.token, tile * tiles.rows, count)
    if gather:
        return take(x, token)
    return jnp.where((token >= 0)[:, None], lax.dynamic_slice_in_dim(x, tile * tiles.rows, count), 0)
