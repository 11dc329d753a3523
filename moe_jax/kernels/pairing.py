"""Sorting (token, choice) pairs into groups, and into tiles of rows that each belong to one expert."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped


class Pairing(NamedTuple):
    """A one-to-one map between some (token, choice) pairs and some rows of a buffer. -1 marks the rest."""

    row: Int[Array, "tokens k"]
    pair: Int[Array, " rows"]  # token * k + choice

    @property
    def token(self) -> Int[Array, " rows"]:
        return self.pair // self.row.shape[1]  # Floor division keeps -1.


def take(x: Shaped[Array, "n ..."], index: Int[Array, "..."], fill: float = 0) -> Array:
    """`x[index]`, with `fill` where the index is negative or past the end."""
    return x.at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def repeats(ids: Int[Array, "tokens k"]) -> Bool[Array, "tokens k"]:
    """Where a token names an id that it has named before."""
    return jnp.tril(ids[:, :, None] == ids[:, None, :], -1).any(-1)


def sort_into_groups(
    ids: Int[Array, "tokens k"], num_groups: int, *, num_rows: int, align: int = 1
) -> tuple[Pairing, Int[Array, " groups"]]:
    """A stable counting sort of pairs by id, and each group's size. Groups start at multiples of `align`.

    A token's ids must be distinct, apart from -1, which gets no row.
    """
    member = (ids[:, :, None] == jnp.arange(num_groups)).any(1).astype(jnp.int32)
    seen = jnp.cumsum(member, 0)
    sizes = seen[-1]
    spans = -(-sizes // align) * align
    row_in_each_group = jnp.cumsum(spans) - spans + seen - 1
    row = jnp.where(ids >= 0, jnp.take_along_axis(row_in_each_group, jnp.maximum(ids, 0), 1, mode="clip"), -1)
    pairs = jnp.arange(ids.size, dtype=jnp.int32)
    pair = jnp.full(num_rows, -1, jnp.int32).at[row.ravel()].set(pairs, mode="drop", wrap_negative_indices=False)
    return Pairing(row, pair), sizes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """The first `occupied` tiles hold every pair. Rows of later tiles are never read or written."""

    pairing: Pairing
    expert: Int[Array, " tiles"]
    occupied: Int[Array, ""]
    rows: int = dataclasses.field(metadata={"static": True})  # Per tile.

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
