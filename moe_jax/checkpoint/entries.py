"""The arrays that a training checkpoint holds, and their shapes with one row for each logical expert."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from moe_jax.checkpoint.copying import first_rows, take_rows, vocabulary_rows
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.models.vocabulary import Vocabulary
from moe_jax.moe.finding import moe_layers, slots_of
from moe_jax.moe.layer import MoE
from moe_jax.moe.routing import SelectionBias
from moe_jax.moe.slots import Table
from moe_jax.moe.weights import PackedWeight, is_callers


class Entry(NamedTuple):
    """One variable of a model or an optimiser, as a training checkpoint sees it.

    Attributes:
        rows: The expert id or token id in each row, or None if they are simply in order.
        sharding: The variable's sharding. One on a single device beside sharded layers counts as replicated.
        is_saved: Whether training can have changed it. The rest comes from the published checkpoint.
        is_needed: Whether restoring a checkpoint that lacks this entry is an error.
    """

    name: str
    variable: nnx.Variable
    rows: np.ndarray | None
    sharding: jax.sharding.Sharding
    is_saved: bool = True
    is_needed: bool = True

    def logical_shape(self) -> jax.ShapeDtypeStruct:
        value, sharding = self.variable.get_value(), self.sharding
        shape, dtype = (array := _plain(value)).shape, array.dtype
        if self.rows is not None:
            shape, shares = (int(self.rows.max()) + 1, *shape[1:]), len(value) // sharding.shard_shape(shape)[0]
            if isinstance(sharding, jax.NamedSharding) and shape[0] % shares:
                sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def to_store(self) -> jax.Array:
        value = _plain(self.variable.get_value())
        return value if self.rows is None else take_rows(value, first_rows(self.rows), self.logical_shape().sharding)

    def from_stored(self, array: jax.Array) -> jax.Array:
        if _is_key(old := self.variable.get_value()):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(old))
        return array if self.rows is None else take_rows(array, self.rows, self.sharding)


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _plain(value: Any) -> jax.Array:
    return jax.random.key_data(value) if _is_key(value) else jax.numpy.asarray(value)


def entries_of(model: nnx.Module, optimizer: nnx.Optimizer | None) -> Iterator[Entry]:
    """The entries of a model from `load`, or of any module that has `MoE` layers, and of its optimiser."""
    first = model if isinstance(model, Model) else moe_layers(model, allow_stacked=True)[0][1]
    whole = first.runtime.partition.sharding()
    trained = nnx.LoRAParam if isinstance(model, Model) and model.lora else nnx.Param

    def entry(name: str, variable: nnx.Variable, rows: np.ndarray | None) -> Entry:
        sharding = _plain(variable.get_value()).sharding
        return Entry(name, variable, rows, sharding if isinstance(sharding, jax.NamedSharding) else whole or sharding)

    tables, by_module = {}, dict(_rows_by_module(model))
    optimised = {} if optimizer is None else dict(_named(nnx.state(model, optimizer.wrt)))
    for name, variable in _named(model):
        if not isinstance(variable, Table | PackedWeight):
            rows = next((rows for start, rows in by_module.items() if name.startswith(start)), None)
            tables[name] = None if rows is None or np.array_equal(rows, np.arange(len(rows))) else rows
            is_needed = isinstance(variable, trained | SelectionBias)
            is_saved = is_needed or is_callers(variable) or name in optimised
            yield entry(f"model.{name}", variable, tables[name])._replace(is_saved=is_saved, is_needed=is_needed)
    for name, variable in () if optimizer is None else _named(nnx.state(optimizer)):
        endings = (name.split(".", start)[-1] for start in range(name.count(".") + 1))
        rows = next((tables[ending] for ending in endings if ending in tables), None)
        has_rows = rows is not None and variable.shape[:1] == rows.shape
        yield entry(f"optimizer.{name}", variable, rows if has_rows else None)


def _named(tree: Any) -> Iterator[tuple[str, nnx.Variable]]:
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        if isinstance(leaf, nnx.Variable):
            yield jax.tree_util.keystr(path, simple=True, separator="."), leaf


def _rows_by_module(model: nnx.Module) -> Iterator[tuple[str, np.ndarray]]:
    """For each expert stack and vocabulary: the prefix of its weights' names, and the id in each of its rows."""
    for path, module in nnx.iter_modules(model):
        start = "".join(f"{key}." for key in path)
        if isinstance(module, Vocabulary):
            yield start, vocabulary_rows(module)
        elif isinstance(module, MoE) and module.slots is not None:
            if (slots := slots_of(module)).ndim > 1:
                raise MoEJaxError("Stacked MoE layers that have spare slots cannot be saved. Put them in an nnx.List.")
            yield f"{start}experts.", slots
