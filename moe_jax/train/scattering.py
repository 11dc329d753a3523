"""Splitting the optimiser's state, and perhaps the dense weights, over the ranks that would each hold a copy (ZeRO)."""

from collections.abc import Callable

import jax
import optax
from flax import nnx

from moe_jax.errors import uninterrupted
from moe_jax.models.decoder import Model
from moe_jax.moe.weights import is_callers, sharding_metadata, variables_in
from moe_jax.sharding import Dim, Dims, Partition


def trained_kind(model: Model) -> type[nnx.Variable]:
    return nnx.Param if model.lora is None else nnx.LoRAParam


def is_dense_weight(variable: nnx.Variable) -> bool:
    return isinstance(variable, nnx.Param) and not is_callers(variable) and variable.dims[0] != "experts"


def scattered_dims(variable: nnx.Variable, partition: Partition) -> Dims:
    """The `dims` that also split a variable's hidden axis over the data-parallel ranks (ZeRO).

    If it has no hidden axis, or the ranks do not divide it, its present `dims` are returned. An optimiser's state that
    nothing splits yet has its first axis split instead, if the ranks divide that.
    """
    # The state of an optimiser that leaves a weight out has a placeholder for it, with no shape.
    shape: tuple[int, ...] = getattr(variable.get_value(), "shape", ())
    dims = variable.get_metadata().get("dims", ())
    wider: Dim = "scattered_expert" if dims[:1] == ("experts",) else "scattered"
    if "stored" not in dims or len(shape) != len(dims):
        return dims
    # Collectives work along the first axis. Along another, XLA would transpose every gradient and every new weight.
    is_whole_state = isinstance(variable, nnx.OptState) and wider == "scattered" and not any(partition.spec(*dims))
    if is_whole_state and shape[0] % partition.size(wider) == 0:
        return wider, *[None] * (len(dims) - 1)
    if shape[dims.index("stored")] % partition.size(wider):
        return dims
    return tuple(wider if dim == "stored" else dim for dim in dims)


def abstract_optimizer(model: Model, tx: optax.GradientTransformation) -> nnx.Optimizer:
    """An optimiser whose state is only shapes, with ZeRO's `dims`. The model's weights may be shapes too."""
    optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, tx, wrt=trained_kind(model)), model)
    for variable in variables_in(optimizer):
        _scatter(variable, model.runtime.partition)
    return optimizer


def make_optimizer(model: Model, tx: optax.GradientTransformation) -> nnx.Optimizer:
    """An optimiser whose state is created already split over the data-parallel ranks (ZeRO)."""
    if model.layout.mesh is None:
        return nnx.Optimizer(model, tx, wrt=trained_kind(model))
    partition, (graph, like) = model.runtime.partition, nnx.split(abstract_optimizer(model, tx))

    def first_state(model: Model) -> list[jax.Array]:
        return jax.tree.leaves(nnx.state(nnx.Optimizer(model, tx, wrt=trained_kind(model))))

    specs, shardings = (jax.tree.leaves(placed_like(like, place)) for place in (partition.spec, partition.sharding))
    leaves = jax.jit(partition.automatic(first_state, specs), out_shardings=shardings)(model)
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(like), leaves))


def scatter_weights(model: Model) -> None:
    """Split the dense `Param`s, or their shapes, in place over the data-parallel ranks, as FSDP does."""
    partition = model.runtime.partition
    with uninterrupted():
        for variable in variables_in(model):
            if is_dense_weight(variable) and _scatter(variable, partition):
                value, sharding = variable.get_value(), partition.sharding(*variable.dims)
                is_shape = isinstance(value, jax.ShapeDtypeStruct)
                variable.set_value(value.update(sharding=sharding) if is_shape else jax.device_put(value, sharding))


def placed_like(state: nnx.State, place: Callable[..., object]) -> nnx.State:
    """`state` with `place(*dims)` at each leaf. A leaf with another number of axes than its weight is not split."""

    def leaves(_: object, variable: nnx.Variable) -> nnx.Variable:
        dims = variable.get_metadata().get("dims", ())
        return jax.tree.map(lambda leaf: place(*(dims if leaf.ndim == len(dims) else ())), variable)

    return nnx.map_state(leaves, state)


def _scatter(variable: nnx.Variable, partition: Partition) -> bool:
    """Give a variable its `scattered_dims`, and return whether that changes its sharding."""
    dims, old = scattered_dims(variable, partition), variable.get_metadata().get("dims", ())
    if changes := partition.spec(*dims) != partition.spec(*old):
        variable.set_metadata(**sharding_metadata(partition, dims))
    return changes
