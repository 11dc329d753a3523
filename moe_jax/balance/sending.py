"""The program that sends changed slots from rank to rank, one at a time and point to point.

A permute's pairs are fixed when it is compiled, but a placement is data. So the program has a branch for each link
between two ranks, and a slot takes only the branch that it needs. A dense collective would send every rank's buffer,
and so does XLA's ragged all-to-all once it spans machines.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, UInt8

from moe_jax.kernels.dense import compiler_options
from moe_jax.sharding import Dims, Partition

# Up to this many ranks, every two have a link. More would make too many branches, so they form blocks, as machines do,
# and a slot goes by way of the first rank in the sender's block and in the receiver's.
_MOST_RANKS_FULLY_LINKED = 16
_BLOCK = 8


@functools.cache
def mover(partition: Partition, dims: tuple[Dims, ...], *, in_place: bool) -> Any:
    """The program `(weights, sources) -> weights`. For each new slot, `sources` has the old one to copy, or -1."""
    specs = [partition.spec(*each) for each in dims]

    def run(weights: list[Any], sources: Array) -> list[Any]:
        locally = functools.partial(_copy_slots, partition, in_place)
        return partition.per_rank(locally, (specs, partition.spec()), specs)(weights, sources)

    return jax.jit(
        partition.automatic(run, specs),
        donate_argnums=(0,) * in_place,
        out_shardings=[partition.sharding(*each) for each in dims],
        compiler_options=compiler_options(partition.device),
    )


def _copy_slots(partition: Partition, in_place: bool, weights: list[Any], sources: Int[Array, " slots"]) -> list[Any]:
    old, structure = jax.tree.flatten(weights)
    rank, held, room = partition.rank("experts"), len(old[0]), len(sources) // partition.size("experts")
    changed = jnp.flatnonzero(sources >= 0, size=len(sources))

    def copy_one(i: Array, new: list[Array]) -> list[Array]:
        sender, old_row = jnp.divmod(sources[changed[i]], held)
        receiver, new_row = jnp.divmod(changed[i], room)
        rows = [x[old_row] for x in old]
        if partition.size("experts") > 1:
            rows = _from_bytes(_send(partition, _to_bytes(rows), sender, receiver), rows)
        return [
            x.at[new_row].set(jnp.where(rank == receiver, row, x[new_row])) for x, row in zip(new, rows, strict=True)
        ]

    new = old if in_place else [jnp.zeros((room, *x.shape[1:]), x.dtype) for x in old]
    return jax.tree.unflatten(structure, lax.fori_loop(0, (sources >= 0).sum(), copy_one, new))


def _send(partition: Partition, message: Array, sender: Array, receiver: Array) -> Array:
    """The sender's message, on the receiver."""
    ep = partition.size("experts")
    size = 1 if ep <= _MOST_RANKS_FULLY_LINKED else max(size for size in range(1, _BLOCK + 1) if ep % size == 0)
    blocks = list(itertools.batched(range(ep), size))
    inwards = [[(rank, block[0]) for rank in block] for block in blocks]
    across = [[(source[0], target[0]) for target in blocks] for source in blocks]
    outwards = [[(block[0], rank) for rank in block] for block in blocks]

    if size > 1:
        message = _hop(partition, inwards, sender // size, sender % size, message)
    message = _hop(partition, across, sender // size, receiver // size, message)
    return _hop(partition, outwards, receiver // size, receiver % size, message) if size > 1 else message


def _hop(partition: Partition, links: list[list[tuple[int, int]]], row: Array, column: Array, message: Array) -> Array:
    """Send over `links[row][column]`. XLA takes minutes to compile one wide switch, so there are two narrow ones."""

    def over(link: tuple[int, int], message: Array) -> Array:
        return message if link[0] == link[1] else partition.send(message, "experts", *link)

    def over_one_of(choices: list[tuple[int, int]], message: Array) -> Array:
        return lax.switch(column, [functools.partial(over, link) for link in choices], message)

    return lax.switch(row, [functools.partial(over_one_of, choices) for choices in links], message)


def _to_bytes(rows: list[Array]) -> UInt8[Array, " bytes"]:
    """The rows as one byte array, so that one collective sends them all."""
    return jnp.concatenate([row.ravel().view(jnp.uint8) for row in rows])


def _from_bytes(message: UInt8[Array, " bytes"], like: list[Array]) -> list[Array]:
    ends = list(itertools.accumulate(row.size * row.dtype.itemsize for row in like))
    pieces = jnp.split(message, ends[:-1])
    return [piece.view(row.dtype).reshape(row.shape) for piece, row in zip(pieces, like, strict=True)]
