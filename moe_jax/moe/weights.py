"""A module's variables: creating them already sharded, and reading them. Their `dims` give their sharding."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import PyTree

from moe_jax.errors import MoEJaxError
from moe_jax.moe.runtime import Runtime
from moe_jax.quant.packed import FORMATS, Storage
from moe_jax.sharding import Dims, Partition

DEFAULT_KERNEL_INIT = jax.nn.initializers.lecun_normal()
type Kind = Literal["dense", "embedding", "head", "experts"]
# Like a matrix; the logs of decay rates; biases whose softplus is a small step; distinct experts for each token.
type Draw = Literal["normal", "log_rates", "step_biases", "routes"]


class PackedWeight(nnx.Variable):
    """A matrix that stays quantised. Gradients pass through it but not to it, so it is not a `Param`."""


class Adapter(nnx.Module):
    """A LoRA adapter, which adds `scale * b @ a` to a matrix, or to each matrix of a stack."""

    def __init__(self, a: nnx.LoRAParam, b: nnx.LoRAParam, scale: float) -> None:
        self.a, self.b, self.scale = a, b, scale


def adapter_of(module: nnx.Module, name: str) -> Adapter | None:
    """The adapter of a module's matrix. A module's `lora` is that of its `weight`, or else has each by name."""
    lora = getattr(module, "lora", None)
    if isinstance(lora, nnx.Dict):
        return lora[name] if name in lora else None  # noqa: SIM401 - Flax's `get` raises for a missing name.
    return lora if name == "weight" else None


class ShapesOnly(nnx.Rngs):
    """A stand-in for `nnx.Rngs` that makes every weight a `ShapeDtypeStruct`, so that no device is needed."""


@dataclasses.dataclass(frozen=True)
class WeightMaker:
    """The factory of a module's weights. Each is created already sharded, with values that no layout changes."""

    runtime: Runtime
    rngs: nnx.Rngs
    kernel_init: Initializer = DEFAULT_KERNEL_INIT

    def stack(self, slot_to_expert: np.ndarray, shape: tuple[int, int], dims: Dims) -> nnx.Param:
        """A matrix for each slot. An expert's values do not depend on its slot, so replicas are equal."""
        return self.matrix((len(slot_to_expert), *shape), ("experts", *dims), "experts", slot_to_expert)

    def matrix(
        self, shape: tuple[int, ...], dims: Dims, kind: Kind | None = None, experts: Any = None, *, exact: bool = False
    ) -> nnx.Param:
        """An `[out, in]` matrix, which `kernel_init` sees as `[in, out]`. One with a `kind` may be quantised later.

        A weight that is `exact` is held and exported in float32, whatever the type of the others.
        """
        dtype, details = jnp.float32 if exact else self.runtime.param_dtype, {"kind": kind, "exact": exact}
        if isinstance(self.rngs, ShapesOnly):
            return self._held(nnx.Param, jax.ShapeDtypeStruct(shape, dtype), dims, **details)
        draw = jax.jit(_draw, static_argnums=(1, 2, 3), out_shardings=self.runtime.partition.sharding(*dims))
        return self._held(nnx.Param, draw(self.rngs.params(), self.kernel_init, shape, dtype, experts), dims, **details)

    def vector(
        self,
        shape: tuple[int, ...],
        dims: Dims,
        fill: float = 0,
        *,
        exact: bool = False,
        holder: type[nnx.Variable] = nnx.Param,
        draw: Draw | None = None,
    ) -> nnx.Variable:
        """A weight that starts as `fill`, unless `create` is told how to `draw` it."""
        dtype, details = (
            jnp.float32 if exact else self.runtime.param_dtype,
            {"fill": fill, "exact": exact, "draw": draw},
        )
        if isinstance(self.rngs, ShapesOnly):
            return self._held(holder, jax.ShapeDtypeStruct(shape, dtype), dims, **details)
        make = jax.jit(jnp.full, static_argnums=(0, 1, 2), out_shardings=self.runtime.partition.sharding(*dims))
        return self._held(holder, make(shape, fill, dtype), dims, **details)

    def on_devices(self, tables: Any) -> Any:
        """The tables, replicated on the devices. With `ShapesOnly` they stay NumPy arrays."""
        if isinstance(self.rngs, ShapesOnly):
            return tables
        return jax.device_put(tables, self.runtime.partition.sharding())

    def _held[V: nnx.Variable](self, holder: type[V], value: Any, dims: Dims, **details: Any) -> V:
        partition = self.runtime.partition
        return holder(partition.typed(value, *dims), **sharding_metadata(partition, dims), **details)


def sharding_metadata(partition: Partition, dims: Dims) -> dict[str, Any]:
    """A variable's `dims`, and the same in the form that Flax's own sharding functions read."""
    spec = tuple(partition.spec(*dims))
    if not any(spec):
        return {"dims": dims}
    # Values are made with their sharding, so Flax need not apply it. A `mesh` here would stop them being pickled.
    return {"dims": dims, "out_sharding": spec, "eager_sharding": False, "linen_meta_type": _Partitioned}


class _Partitioned(linen.Partitioned):
    """The Linen box of a sharded weight, for `get_partition_spec`. The layer applies the sharding itself.

    `linen_meta_type` is not documented. `test_embedding.py` fails if Flax's bridge stops reading it.
    """

    def unbox(self, apply_constraint: bool = True) -> Any:
        return self.value


def _draw(key: jax.Array, init: Initializer, shape: tuple[int, ...], dtype: DTypeLike, experts: Any) -> jax.Array:
    return for_each_expert(lambda key: init(key, (shape[-1], shape[-2]), dtype).T, key, experts)


def for_each_expert(draw: Callable[[jax.Array], Any], key: jax.Array, experts: Any) -> Any:
    """`draw(key)`, or a stack of them if there are `experts`. Replicas come out equal."""
    return draw(key) if experts is None else jax.vmap(lambda expert: draw(jax.random.fold_in(key, expert)))(experts)


def packed_shapes(name: str, variable: nnx.Variable, partition: Partition, storage: Storage) -> PackedWeight:
    """The `PackedWeight` of shapes that a matrix becomes. Large blocks are made smaller where a shard cuts them."""
    assert storage.block is not None
    (*_, outputs, inputs), format = variable.shape, FORMATS[storage.format]
    ranks = [partition.size(dim) if dim else 1 for dim in variable.dims[-2:]]
    # Cutting a small group would repeat its scale for every few codes.
    group = math.lcm(format.whole_words, math.gcd(storage.block[1], format.block[1]) if format.block[0] == 1 else 1)
    if inputs // ranks[1] % group:
        cut = f", which layout {partition.layout} cuts to {inputs // ranks[1]} on a rank" if ranks[1] > 1 else ""
        raise MoEJaxError(
            f"{name} has {inputs} inputs{cut}, but {storage.format} packs them in groups of {group}. "
            + ("Choose a layout that cuts it into fewer parts." if ranks[1] > 1 else "Leave it unquantised.")
        )
    height, width = (
        math.gcd(side, size // count) if count > 1 else side
        for side, size, count in zip(storage.block, (outputs, inputs), ranks, strict=True)
    )
    shapes = storage._replace(block=(height, width)).shapes(variable.shape, (ranks[0], ranks[1]))
    return PackedWeight(shapes, kind=variable.kind, **sharding_metadata(partition, variable.dims))


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def variables_in(module: nnx.Module | nnx.Optimizer) -> list[nnx.Variable]:
    """A module's variables. `nnx.to_flat_state` would make a reference cycle that keeps their arrays alive."""
    return [leaf for leaf in jax.tree.leaves(module, is_leaf=_is_variable) if _is_variable(leaf)]


def is_callers(variable: object) -> bool:
    """Whether a variable belongs to a user's own module. All of this package's variables have `dims`."""
    return not hasattr(variable, "dims")


def with_changes[T](fn: Callable[..., T]) -> Callable[..., tuple[T, dict[int, Any]]]:
    """Wrap `fn(module, ...)` to also return what it wrote to the module's variables, for `apply_changes`.

    JAX's transformations work on a copy of a module, so its random numbers and statistics would never advance.
    """

    @functools.wraps(fn)
    def run(module: nnx.Module, *args: Any) -> tuple[T, dict[int, Any]]:
        before = [(variable, variable.get_raw_value()) for variable in variables_in(module)]
        result = fn(module, *args)
        return result, {
            i: new for i, (variable, old) in enumerate(before) if (new := variable.get_raw_value()) is not old
        }

    return run


def first_places(module: nnx.Module) -> tuple[int, ...]:
    """For each of the module's variables, the index of the first that is the same object."""
    places: dict[int, int] = {}
    return tuple(places.setdefault(id(variable), index) for index, variable in enumerate(variables_in(module)))


def shared_again[M: nnx.Module](copy: M, places: tuple[int, ...]) -> M:
    """`copy`, with its shared variables shared again. `jit` splits them, so layers with one `Rngs` would draw alike."""
    variables = map(variables_in(copy).__getitem__, places)
    return jax.tree.map(lambda leaf: next(variables) if _is_variable(leaf) else leaf, copy, is_leaf=_is_variable)


def apply_changes(module: nnx.Module, changes: dict[int, Any]) -> None:
    variables = variables_in(module) if changes else []
    for index, value in changes.items():
        variables[index].set_raw_value(value)


def values_of(variables: PyTree) -> PyTree:
    return jax.tree.map(lambda variable: variable.get_value(), variables, is_leaf=_is_variable)


def specs_in_use(variables: PyTree, partition: Partition) -> PyTree:
    return jax.tree.map(lambda variable: partition.spec_in_use(variable.dims), variables, is_leaf=_is_variable)


def summary(module: nnx.Module, **facts: object) -> str:
    """What a module prints as, in place of all its arrays. `nnx.display` still shows those."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(module) if hasattr(leaf, "dtype"))
    lines = "".join(f"  {name}={fact},\n" for name, fact in facts.items())
    return f"{type(module).__name__}(\n{lines}  weights={size / 1e6:,.1f} MB\n)"
