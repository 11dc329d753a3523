"""Moving experts' weights between devices, to a new placement."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from moe_jax.balance.placement import Placement, as_placement
from moe_jax.errors import MoEJaxError
from moe_jax.kernels.dense import compiler_options
from moe_jax.moe.finding import Path, moe_layers, slots_of
from moe_jax.moe.layer import MoE
from moe_jax.moe.slots import SlotTables, make_tables
from moe_jax.sharding import Dims, Partition, hosts


def placement_of(model: nnx.Module) -> Placement:
    """Where the experts of a model, or of one layer, are now."""
    layers = [layer for _, layer in moe_layers(model)]
    return Placement([slots_of(layer) for layer in layers], layers[0].layout.ep, layers[0].config.num_experts)


def apply(model: nnx.Module, placement: Placement, optimizer: nnx.Optimizer | None = None) -> None:
    """Move the experts of a model, or of one layer, in place. Its outputs do not change.

    Only the slots that change are sent, a layer at a time. The old arrays are consumed, so take `nnx.state` or
    `nnx.split` again afterwards. Compiled code keeps working, unless the number of slots changes.

    Args:
        optimizer: Its state for each expert moves with that expert.
    """
    layers = moe_layers(model)
    as_placement(placement).require("the model has", num_layers=len(layers))
    for _, layer in layers:
        placement.require("the model has", num_experts=layer.config.num_experts, ep=layer.layout.ep)
    if not isinstance(optimizer, nnx.Optimizer | None):
        raise MoEJaxError(f"optimizer must be an nnx.Optimizer, not a {type(optimizer).__name__}.")
    state = [] if optimizer is None else list(nnx.to_flat_state(nnx.state(optimizer)))
    for (path, layer), row in zip(layers, placement.slot_to_expert, strict=True):
        move_layer(layer, row, list(_optimizer_state(path, layer, state)))


def _optimizer_state(path: Path, layer: MoE, state: Sequence[tuple[Path, Any]]) -> Iterator[tuple[nnx.Variable, Dims]]:
    for name, weight in nnx.to_flat_state(nnx.state(layer.experts)) if state else ():
        ending = (*path, "experts", *name)
        for variable in (variable for key, variable in state if key[-len(ending) :] == ending):
            if variable.shape == weight.shape:
                yield variable, weight.dims
            elif variable.shape[:1] == weight.shape[:1]:  # Such as Adafactor's rows and columns.
                yield variable, ("experts",)
            elif variable.size > 1:
                raise MoEJaxError(f"The optimiser's state of shape {variable.shape} mixes experts, so it cannot move.")


def move_layer(
    layer: MoE, new: np.ndarray, followers: Sequence[tuple[nnx.Variable, Dims]] = (), *, always: bool = False
) -> None:
    """With `always`, the program runs even if nothing changes, so that it is compiled."""
    old, partition = slots_of(layer), layer.runtime.partition
    if layer.slots is not None and np.array_equal(old, new) and not always:
        return
    moved = [*((weight, weight.dims) for _, weight in nnx.to_flat_state(nnx.state(layer.experts))), *followers]
    values = [variable.get_value() for variable, _ in moved]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        raise MoEJaxError("Weights are moved between steps, not inside jit or grad.")
    tables = hosts.put(make_tables(new, layer.config.num_experts, layer.layout.ep), partition.sharding())
    if always or not np.array_equal(old, new):
        move = mover(partition, tuple(dims for _, dims in moved), in_place=len(old) == len(new))
        values = jax.block_until_ready(move(values, find_sources(old, new, layer.layout.ep)))
    for (variable, _), value in zip(moved, values, strict=True):
        variable.set_value(value)
    if layer.slots is None:
        layer.slots = nnx.data(SlotTables(tables, dims=()))
    else:
        layer.slots.set_value(tables)


def find_sources(old: np.ndarray, new: np.ndarray, ep: int) -> np.ndarray:
    """For each new slot, the old slot to copy, or -1. A copy on the same rank is best, then the least busy sender's."""
    sources, sent = np.full(len(new), -1, np.int32), np.zeros(ep, int)
    for slot in np.flatnonzero((new >= 0) & (len(old) != len(new) or old != new)):
        candidates = np.flatnonzero(old == new[slot])
        ranks, rank = candidates * ep // len(old), slot * ep // len(new)
        best = np.where(ranks == rank, -1, sent[ranks]).argmin()
        sources[slot] = candidates[best]
        sent[ranks[best]] += ranks[best] != rank
    return sources


@functools.cache
def mover(partition: Partition, dims: tuple[Dims, ...], *, in_place: bool) -> Any:
    """The program `(weights, sources) -> weights`. The sources are data, so it is compiled once."""
    specs, axes = [partition.spec(*each) for each in dims], partition.axes("experts")
    send: Callable[..., Array] = _send_ragged if axes and partition.device.platform != "cpu" else _send_singly

    def locally(weights: list[Any], sources: Array) -> list[Any]:
        def move(x: Array) -> Array:
            out = x if in_place else jnp.zeros((len(sources) // partition.size("experts"), *x.shape[1:]), x.dtype)
            return send(x, out, sources, partition)

        return jax.tree.map(move, weights)

    def run(weights: list[Any], sources: Array) -> list[Any]:
        return partition.per_rank(locally, (specs, partition.spec()), specs)(weights, sources)

    shardings = [partition.sharding(*each) for each in dims]
    return jax.jit(
        partition.automatic(run, specs),
        donate_argnums=(0,) * in_place,
        out_shardings=shardings,
        compiler_options=compiler_options(partition.device),
    )


def _send_ragged(x: Array, out: Array, sources: Int[Array, " slots"], partition: Partition) -> Array:
    """One collective with a slice for every new slot, of one row where this rank is its source and else of none."""
    rank, held, room = partition.rank("experts"), len(x), len(out)
    sender = sources // held
    expected = lax.dynamic_slice_in_dim(sender, rank * room, room) == jnp.arange(partition.size("experts"))[:, None]
    sizes, targets = (sender == rank).astype(jnp.int32), jnp.arange(len(sources), dtype=jnp.int32) % room
    received = expected.ravel().astype(jnp.int32)
    return lax.ragged_all_to_all(x, out, sources % held, sizes, targets, received, axis_name=partition.axes("experts"))


def _send_singly(x: Array, out: Array, sources: Int[Array, " slots"], partition: Partition) -> Array:
    """For CPUs, which lack that collective: each changed slot in turn is broadcast, as a sum with zeros."""
    rank, held, room = partition.rank("experts"), len(x), len(out)
    changed = jnp.flatnonzero(sources >= 0, size=len(sources))

    def send(i: Array, out: Array) -> Array:
        slot = changed[i]
        row = lax.psum(jnp.where(sources[slot] // held == rank, x[sources[slot] % held], 0), partition.axes("experts"))
        return out.at[slot % room].set(jnp.where(slot // room == rank, row, out[slot % room]))

    return lax.fori_loop(0, (sources >= 0).sum(), send, out)
