"""Copying weights between two models of the same shapes, whatever their layouts, placements and float types."""

import functools
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.moe.finding import slots_of
from moe_jax.quant.packed import Packed


def rows_of(model: Model, site: Site) -> np.ndarray | None:
    """For a stack of experts or a vocabulary, what each row stands for, or -1. Other weights have no such table."""
    if site.variable.dims[0] == "experts":
        layer = model.layers[int(site.path.split(".")[1])].moe
        assert layer is not None
        return slots_of(layer)
    if site.path in ("embedding.weight", "head.weight"):
        rows = np.arange(site.variable.get_value().shape[0])
        return np.where(rows < model.config.vocab_size, rows, -1)
    return None


def first_rows(rows: np.ndarray) -> np.ndarray:
    """Where each of the things that a table holds is first found."""
    values, places = np.unique(rows, return_index=True)
    return places[values >= 0]


def copy_weights(source: Model, target: Model) -> None:
    """Nothing is changed unless every weight fits."""
    if not isinstance(source, Model):
        raise MoEJaxError(
            f"Weights are copied from a model that moe_jax.load made, not from a {type(source).__name__}."
        )
    theirs, ours = ({site.path: site for site in sites(model)} for model in (source, target))
    for path in sorted(theirs.keys() | ours.keys()):
        given, wanted = (_form(model, found.get(path)) for model, found in ((source, theirs), (target, ours)))
        if given != wanted:
            raise MoEJaxError(f"{path} is {given} in the new weights, but {wanted} in this model.")
    for path, site in ours.items():
        given_rows, wanted_rows = rows_of(source, theirs[path]), rows_of(target, site)
        index = None
        if given_rows is not None and wanted_rows is not None and not np.array_equal(given_rows, wanted_rows):
            index = first_rows(given_rows)[wanted_rows]

        def copy(new: Any, old: Any, index: np.ndarray | None = index) -> Any:
            if index is not None:
                own = new.sharding
                own = own.update(spec=jax.P(None, *own.spec[1:])) if isinstance(own, jax.NamedSharding) else own
                new = take_rows(new, index, own)
            return jax.device_put(
                new.astype(old.dtype) if new.dtype != old.dtype else new, old.sharding, may_alias=False
            )

        site.variable.set_value(
            jax.block_until_ready(jax.tree.map(copy, theirs[path].variable.get_value(), site.variable.get_value()))
        )


def take_rows(x: jax.Array, index: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    return _taker(sharding)(x, index)


@functools.cache
def _taker(sharding: jax.sharding.Sharding) -> Any:
    explicit = sharding if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes else None
    return jax.jit(lambda x, index: x.at[index].get(out_sharding=explicit), out_shardings=sharding)


def _form(model: Model, site: Site | None) -> str:
    if site is None:
        return "absent"
    value, rows = site.variable.get_value(), rows_of(model, site)
    shape = value.shape if rows is None else (int(rows.max()) + 1, *value.shape[1:])
    return (
        f"{value.format} in blocks of {value.block}, {list(shape)}" if isinstance(value, Packed) else str(list(shape))
    )
