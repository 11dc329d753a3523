"""Finding the part of an optimiser's state that belongs to a layer's experts, and so must move with them."""

import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence

import jax
from flax import nnx

from moe_jax.errors import MoEJaxError
from moe_jax.moe.layer import MoE, Path, moe_layers
from moe_jax.moe.weights import variables_in

# For each attached optimiser, where each MoE layer is in the module that it was made for.
_attached = weakref.WeakKeyDictionary[nnx.Optimizer, dict[MoE, Path]]()


def attach(optimizer: nnx.Optimizer, model: nnx.Module) -> None:
    """For as long as the optimiser exists, its state moves with the model's experts, whoever moves them."""
    if any(isinstance(module, MoE) for _, module in nnx.iter_modules(model)):  # A dense model has none.
        _attached[optimizer] = {layer: path for path, layer in moe_layers(model)}


def attached_state(layer: MoE) -> list[nnx.Variable]:
    found = [(optimizer, paths[layer]) for optimizer, paths in _attached.items() if layer in paths]
    return [variable for optimizer, path in found for variable in _state_of(layer, path, optimizer)]


def attach_given(optimizer: nnx.Optimizer, layers: list[tuple[Path, MoE]]) -> None:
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
