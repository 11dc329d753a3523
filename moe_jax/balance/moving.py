"""Moving experts' weights between devices, to a new placement: which slots to copy, and the program that does."""

import functools
import itertools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int, PyTree, UInt8

from moe_jax.balance.optimizers import attach_given, attached_state, refuse_unknown_optimizers
from moe_jax.balance.placement import Placement, as_placement
from moe_jax.errors import MoEJaxError, uninterrupted
from moe_jax.kernels.dense import compiler_options
from moe_jax.moe.layer import MoE, moe_layers, slots_of
from moe_jax.moe.replicas import make_tables, slot_variables
from moe_jax.moe.weights import variables_in
from moe_jax.sharding import Dims, Partition, hosts

# Up to this many ranks, every two have a link. More would make too many branches, so they form blocks, as machines do,
# and a slot goes by way of the first rank in the sender's block and in the receiver's.
_MOST_RANKS_FULLY_LINKED = 16
_BLOCK = 8


def placement_of(model: nnx.Module) -> Placement:
    """Where the experts of a model, or of one layer, are now."""
    layers = [layer for _, layer in moe_layers(model)]
    return Placement([slots_of(layer) for layer in layers], layers[0].layout.ep, layers[0].config.num_experts)


def apply(model: nnx.Module, placement: Placement, optimizer: nnx.Optimizer | Literal[False] | None = None) -> None:
    """Move the experts of a model, or of one layer, in place. Its outputs do not change.

    Only the slots that change are sent, a layer at a time. The old arrays are consumed, so take `nnx.state` or
    `nnx.split` again afterwards. Compiled code keeps working, unless the number of slots changes. Ctrl-C waits until
    every layer has moved.

    Args:
        optimizer: An optimiser whose state is to move with the experts, now and in every later move. A `Trainer`'s does
            so without being given. If one of your own is left out, the move is refused; False skips that check.
    """
    layers = moe_layers(model)
    as_placement(placement).require("the model has", num_layers=len(layers))
    for _, layer in layers:
        placement.require("the model has", num_experts=layer.config.num_experts, ep=layer.layout.ep)
    pairs = [(layer, row) for (_, layer), row in zip(layers, placement.slot_to_expert, strict=True)]
    if optimizer is not False:
        if optimizer is not None:
            attach_given(optimizer, layers)
        if moving := [layer for layer, row in pairs if not np.array_equal(slots_of(layer), row)]:
            refuse_unknown_optimizers(moving)
    with uninterrupted():
        for layer, row in pairs:
            move_layer(layer, row)


def move_layer(layer: MoE, new: np.ndarray, *, always: bool = False) -> None:
    """Move a layer's experts to the slots `new`. With `always`, even no change runs the program, to compile it."""
    old, partition = slots_of(layer), layer.runtime.partition
    sends = always or not np.array_equal(old, new)
    if layer.slots is not None and not sends:
        return
    weights = variables_in(layer.experts)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(weights)):
        raise MoEJaxError("Weights are moved between steps, not inside jit or grad.")
    tables = hosts.put(make_tables(new, layer.config.num_experts, layer.layout.ep), partition.sharding())
    with uninterrupted():
        if sends:
            variables = [*weights, *attached_state(layer)]
            _move(variables, find_sources(old, new, partition), partition, in_place=len(old) == len(new))
        if layer.slots is None:
            layer.slots = nnx.data(slot_variables(tables))
        else:
            for name, table in tables._asdict().items():
                layer.slots[name].set_value(table)


def _move(variables: list[nnx.Variable], sources: np.ndarray, partition: Partition, *, in_place: bool) -> None:
    # Optimiser state with fewer dimensions than its weight, such as Adafactor's, is kept whole on every device.
    reduced = [len(variable.get_value().shape) != len(variable.dims) for variable in variables]
    dims = tuple(("experts",) if small else variable.dims for variable, small in zip(variables, reduced, strict=True))
    values = [variable.get_value() for variable in variables]
    values = [
        jax.device_put(x, partition.sharding("experts")) if small else x
        for x, small in zip(values, reduced, strict=True)
    ]
    values = mover(partition, dims, in_place=in_place)(values, sources)
    for variable, value, small in zip(variables, jax.block_until_ready(values), reduced, strict=True):
        variable.set_value(jax.device_put(value, partition.sharding()) if small else value)


def find_sources(old: np.ndarray, new: np.ndarray, partition: Partition) -> np.ndarray:
    """For each new slot, the old slot to copy, or -1. A copy on the same rank is best, then one on the same machine."""
    ep, together = partition.size("experts"), partition.ranks_per_machine("experts")
    sources = np.full(len(new), -1, np.int32)
    for slot in np.flatnonzero((new >= 0) & (len(old) != len(new) or old != new)):
        candidates = np.flatnonzero(old == new[slot])
        ranks, rank = candidates * ep // len(old), slot * ep // len(new)
        distances = np.where(ranks // together == rank // together, ranks != rank, 2)
        sources[slot] = candidates[distances.argmin()]
    return sources


@functools.cache
def mover(partition: Partition, dims: tuple[Dims, ...], *, in_place: bool) -> jax.stages.Wrapped:
    """The program `(weights, sources) -> weights`. For each new slot, `sources` has the old one to copy, or -1."""
    specs = [partition.spec(*each) for each in dims]

    def run(weights: list[PyTree], sources: Array) -> list[PyTree]:
        locally = functools.partial(_copy_slots, partition, in_place)
        return partition.per_rank(locally, (specs, partition.spec()), specs)(weights, sources)

    return jax.jit(
        partition.automatic(run, specs),
        donate_argnums=(0,) * in_place,
        out_shardings=[partition.sharding(*each) for each in dims],
        compiler_options=compiler_options(partition.device),
    )


def _copy_slots(partition: Partition, in_place: bool, weights: PyTree, sources: Int[Array, " slots"]) -> PyTree:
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
