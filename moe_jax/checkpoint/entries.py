"""The arrays that a training checkpoint holds, and their shapes with one row for each logical expert."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from moe_jax.checkpoint.copying import rows_of
from moe_jax.checkpoint.skeleton import sites
from moe_jax.models.decoder import Model
from moe_jax.moe.routing import SelectionBias


class Entry(NamedTuple):
    name: str
    variable: nnx.Variable
    rows: np.ndarray | None  # What each row stands for, unless they are simply in order.


def entries_of(model: Model, optimizer: nnx.Optimizer | None) -> Iterator[Entry]:
    """What training changes: the rest comes from the published checkpoint."""
    trained, tables = nnx.Param if model.lora is None else nnx.LoRAParam, {}
    for site in sites(model):
        if isinstance(site.variable, trained | SelectionBias):
            rows = rows_of(model, site)
            tables[site.path] = None if rows is None or np.array_equal(rows, np.arange(len(rows))) else rows
            yield Entry(f"model.{site.path}", site.variable, tables[site.path])
    for path, variable in () if optimizer is None else nnx.to_flat_state(nnx.state(optimizer)):
        endings = (".".join(map(str, path[i:])) for i in range(len(path)))
        rows = next((tables[ending] for ending in endings if ending in tables), None)
        yield Entry(
            ".".join(map(str, ("optimizer", *path))),
            variable,
            rows if rows is not None and variable.shape[:1] == rows.shape else None,
        )


def logical_shape(entry: Entry) -> jax.ShapeDtypeStruct:
    value = entry.variable.get_value()
    shape, sharding = value.shape, value.sharding
    if entry.rows is not None:
        shape = (int(entry.rows.max()) + 1, *shape[1:])
        if isinstance(sharding, jax.NamedSharding) and shape[0] % (len(value) // sharding.shard_shape(value.shape)[0]):
            sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
    return jax.ShapeDtypeStruct(shape, value.dtype, sharding=sharding)
