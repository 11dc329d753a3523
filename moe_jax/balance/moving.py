"""Moving experts' weights between devices to a new placement, and with them their part of any optimiser's state."""

import functools
import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int, PyTree, UInt8

from moe_jax.balance.placement import Placement, as_placement
from moe_jax.errors import MoEJaxError, uninterrupted
from moe_jax.kernels.dense import compiler_options
from moe_jax.moe.layer import MoE, Path, moe_layers, slots_of
from moe_jax.moe.replicas import make_tables, slot_variables
from moe_jax.moe.weights import variables_in
from moe_jax.sharding import Dims, Partition, hosts

# Up to this many ranks, every two have a link. More would make too many branches, so they form blocks, as machines do,
# and a slot goes by way of the first rank in the sender's block and in the receiver's.
_MOST_RANKS_FULLY_LINKED = 16
_BLOCK = 8
# For each attached optimiser, where each MoE layer is in the module that it was made for.
_attached = weakref.WeakKeyDictionary[nnx.Optimizer, dict[MoE, Path]]()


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
            _attach_given(optimizer, layers)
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
            variables = [*weights, *_attached_state(layer)]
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
    values = [
        jax.device_put(variable.get_value(), partition.sharding("experts")) if small else variable.get_value()
        for variable, small in zip(variables, reduced, strict=True)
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


def attach(optimizer: nnx.Optimizer, model: nnx.Module) -> None:
    """For as long as the optimiser exists, its state moves with the model's experts, whoever moves them."""
    if any(isinstance(module, MoE) for _, module in nnx.iter_modules(model)):  # A dense model has none.
        _attached[optimizer] = {layer: path for path, layer in moe_layers(model)}


def _attached_state(layer: MoE) -> list[nnx.Variable]:
    found = [(optimizer, paths[layer]) for optimizer, paths in _attached.items() if layer in paths]
    return [variable for optimizer, path in found for variable in _state_of(layer, path, optimizer)]


def _attach_given(optimizer: nnx.Optimizer, layers: list[tuple[Path, MoE]]) -> None:
    """`attach`, for a caller's optimiser, which may have been made for a module around these layers."""
    if not isinstance(optimizer, nnx.Optimizer):
        raise MoEJaxError(f"optimizer must be an nnx.Optimizer, not a {type(optimizer).__name__}.")
    if not all(layer in _attached.get(optimizer, ()) for _, layer in layers):
        prefix = _prefix(layers, optimizer)
        paths = {layer: (*prefix, *path) for path, layer in layers}
        for layer, path in paths.items():
            list(_state_of(layer, path, optimizer))  # State that cannot move is refused before any layer has moved.
        _attached[optimizer] = _attached.get(optimizer, {}) | paths


def refuse_unknown_optimizers(layers: Sequence[MoE]) -> None:
    """Refuse to move experts for which an optimiser that is not attached has state.

    That state would stay in its slots and act on other experts, and replicas would drift apart. A module does not know
    its optimisers, so they are sought among all objects: optax's state for a weight has that weight's very `dims`.
    """
    ours = {id(variable.dims) for layer in layers for variable in variables_in(layer.experts)}
    known = {id(variable) for optimizer in _attached for variable in variables_in(optimizer)}

    def is_state(variable: object) -> bool:
        if not isinstance(variable, nnx.Variable) or id(variable) in known:
            return False
        return id(getattr(variable, "dims", None)) in ours and _is_alive(variable.get_value())

    def exists() -> bool:
        states = (x for x in gc.get_objects() if issubclass(type(x), tuple) and type(x).__module__.startswith("optax."))
        leaves = (jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, nnx.Variable)) for state in states)
        return any(map(is_state, itertools.chain.from_iterable(leaves)))

    if not exists():
        return
    gc.collect()  # It may have been garbage.
    if exists():
        raise MoEJaxError(
            "An optimiser has state for these experts, which must move with them. Call balance.apply(model, placement, "
            "optimizer) with each nnx.Optimizer, after which its state follows every move. If it is only that of a "
            "copy of this model, give it with that copy, or give optimizer=False."
        )


def _is_alive(value: object) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.is_deleted()


def _parameter_trees(optimizer: nnx.Optimizer) -> list[dict[Path, object]]:
    """The parts of the state that have an entry for each parameter, such as Adam's two moments."""
    nodes = jax.tree.leaves(optimizer.opt_state, is_leaf=lambda node: isinstance(node, nnx.State))
    return [dict(nnx.to_flat_state(node)) for node in nodes if isinstance(node, nnx.State)]


def _prefix(layers: list[tuple[Path, MoE]], optimizer: nnx.Optimizer) -> Path:
    """Where the module that has these layers is, in the module that the optimiser was made for."""
    paths = {path for path, _ in layers}
    endings = {("experts", *name) for _, layer in layers for name, _ in nnx.to_flat_state(nnx.state(layer.experts))}
    trained = _without_endings({key for tree in _parameter_trees(optimizer) for key in tree}, endings)
    if trained <= paths:
        return ()
    prefixes = _without_endings(trained, paths)
    if len(prefixes) != 1:
        raise MoEJaxError(
            "The optimiser was made for another module, and which of its state belongs to these experts cannot be "
            "told. Pass the module that it was made for, with a placement for all of that module's layers."
        )
    return prefixes.pop()


def _without_endings(paths: set[Path], endings: set[Path]) -> set[Path]:
    """The start of each path that has one of the endings."""
    return {path[:cut] for path in paths for cut in range(len(path) + 1) if path[cut:] in endings}


def _state_of(layer: MoE, path: Path, optimizer: nnx.Optimizer) -> Iterator[nnx.Variable]:
    weights = nnx.to_flat_state(nnx.state(layer.experts))
    for tree in _parameter_trees(optimizer):
        for name, weight in weights:
            variable = tree.get((*path, "experts", *name))
            # An optimiser that leaves a weight out has a placeholder for it, or one number.
            if not isinstance(variable, nnx.Variable) or all(x.size == 1 for x in jax.tree.leaves(variable)):
                continue
            if variable.ndim > weight.ndim or variable.shape[0] != weight.shape[0]:
                raise MoEJaxError(
                    f"The optimiser's state of shape {variable.shape} has no row for each expert, so it cannot move "
                    "with them. Use an optimiser that treats weights one by one, such as Adam."
                )
            yield variable
