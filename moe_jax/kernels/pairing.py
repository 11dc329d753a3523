"""Sorting (token, choice) pairs into groups, and XLA's way of moving rows to and from that order.

Both moves are gathers, so a row that nobody wrote is never read. Take gradients through `permute`, not through these.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped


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


def spread(x: Shaped[Array, "tokens d"], pairing: Pairing) -> Shaped[Array, "rows d"]:
    """Copy each token to its rows. Other rows are zero."""
    return take(x, pairing.token)


def collect(
    rows: Float[Array, "rows d"], pairing: Pairing, weights: Float[Array, "tokens k"] | None = None
) -> Float[Array, "tokens d"]:
    """Each token's weighted sum of its rows, added up in float32."""
    picked = take(rows, pairing.row).astype(jnp.float32)
    if weights is not None:
        picked *= jnp.where(pairing.row >= 0, weights, 0)[:, :, None]
    return picked.sum(1).astype(rows.dtype)


def collect_gradient(
    rows: Float[Array, "rows d"], pairing: Pairing, weights: Float[Array, "tokens k"], grad: Float[Array, "tokens d"]
) -> tuple[Float[Array, "rows d"], Float[Array, "tokens k"]]:
    """The gradients of `collect`'s rows and weights."""
    grad_weights = (take(rows, pairing.row).astype(jnp.float32) * grad[:, None]).sum(-1)
    grad_rows = spread(grad, pairing) * take(weights.ravel(), pairing.pair)[:, None]
    return grad_rows.astype(rows.dtype), jnp.where(pairing.row >= 0, grad_weights, 0)
