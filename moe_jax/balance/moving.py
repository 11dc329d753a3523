"""Moving experts' weights between devices, to a new placement."""

from typing import Literal

import jax
import numpy as np
from flax import nnx

from moe_jax.balance.optimizers import attach_given, attached_state, refuse_unknown_optimizers
from moe_jax.balance.placement import Placement, as_placement
from moe_jax.balance.sending import mover
from moe_jax.errors import MoEJaxError
from moe_jax.moe.finding import moe_layers, slots_of
from moe_jax.moe.interrupts import uninterrupted
from moe_jax.moe.layer import MoE
from moe_jax.moe.slots import make_tables
from moe_jax.moe.weights import slot_variables, variables_in
from moe_jax.sharding import Partition, hosts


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
