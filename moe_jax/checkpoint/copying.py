"""Copying weights between two models of the same shapes, whatever their layouts, placements and float types."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.errors import MoEJaxError
from moe_jax.models.block import block_in, moe_in
from moe_jax.models.decoder import Model
from moe_jax.models.layers import TokenTable
from moe_jax.models.lora import lora_settings
from moe_jax.models.mixers.softmax import CacheScales
from moe_jax.moe.layer import slots_of
from moe_jax.moe.routing import Router
from moe_jax.quant.packed import FORMATS, Matrix, Packed, Storage, reblocked
from moe_jax.sharding import hosts

_NO_EFFECT_ON_OUTPUTS = (
    *("runtime", "in_dim", "out_dim", "slots", "max_positions"),  # How or where a model runs.
    *("folder", "config_json", "origin", "model_type"),  # Where it came from.
    *("router_jitter", "attention_dropout"),  # How it is trained.
    "read",  # An n-gram table's digest stands for its rows.
)
_LONGEST_VALUE = 80


def copy_weights(source: Model, target: Model) -> None:
    """Make the target compute what the source does, in its own types. If it cannot, it is not changed."""
    if not isinstance(source, Model):
        raise MoEJaxError(
            f"Weights are copied from a model that moe_jax.load made, not from a {type(source).__name__}."
        )
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(source)):
        raise MoEJaxError(
            "The new weights were consumed by a training step or a move of a model that shared them. Pass that model."
        )
    for copy in _plan(source, target):
        _run(copy)
    _copy_disabled(source, target)
    copy_cache_scales(source, target)


def copy_cache_scales(source: Model, target: Model) -> None:
    """Copy the FP8 KV cache scales, which were calibrated for the source's weights."""
    for theirs, ours in zip(map(block_in, source.layers), map(block_in, target.layers), strict=True):
        if theirs and ours and (scales := getattr(theirs.attention, "cache_scales", None)) is not None:
            values = hosts.put(np.array(scales.get_value()), target.runtime.partition.sharding())
            ours.attention.cache_scales = nnx.data(CacheScales(values, dims=()))


def rows_of(model: Model, site: Site) -> np.ndarray | None:
    """The expert id or token id in each row of an expert stack or a vocabulary, or -1. None for other weights."""
    if site.variable.get_metadata("dims", ())[:1] == ("experts",):
        layer = moe_in(model.layers[int(site.path.split(".")[1])])
        assert layer is not None
        return slots_of(layer)
    table = vars(model).get(site.path.partition(".")[0])
    return vocabulary_rows(table) if isinstance(table, TokenTable) and has_token_rows(site.variable) else None


def has_token_rows(variable: nnx.Variable) -> bool:
    """For a variable of a `TokenTable`: whether it has a row for each token, as all do but an adapter's `a`."""
    return variable.get_metadata("dims", ())[:1] == ("dense",)


def vocabulary_rows(table: TokenTable) -> np.ndarray:
    rows = np.arange(table.weight.get_value().shape[0])
    return np.where(rows < table.size, rows, -1)


def first_rows(rows: np.ndarray) -> np.ndarray:
    """For each id in `rows`, in ascending order, the first row that holds it."""
    values, places = np.unique(rows, return_index=True)
    return places[values >= 0]


def take_rows(x: jax.Array, index: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    return _taker(sharding)(x, index)


@functools.cache
def _taker(sharding: jax.sharding.Sharding) -> Callable[[jax.Array, np.ndarray], jax.Array]:
    explicit = sharding if isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes else None
    return jax.jit(lambda x, index: x.at[index].get(out_sharding=explicit), out_shardings=sharding)


class _Copy(NamedTuple):
    """One planned copy of a value into a variable of the target model."""

    variable: nnx.Variable
    value: Matrix
    rows: np.ndarray | None  # For each row of the variable, the row of `value` to take. None if they match.


def _plan(source: Model, target: Model) -> list[_Copy]:
    """The copies to make. Every check of the weights and settings is here, before anything is changed."""
    _require_same_adapters(source, target)
    theirs, ours = ({site.path: site for site in sites(model)} for model in (source, target))
    for path in sorted(theirs.keys() | ours.keys()):
        given, wanted = (_form(model, found.get(path)) for model, found in ((source, theirs), (target, ours)))
        if given != wanted:
            raise MoEJaxError(f"{path} is {given} in the new weights, but {wanted} in this model.")
    _require_same_settings(source, target)
    copies = []
    for path, site in ours.items():
        value, old = theirs[path].variable.get_value(), site.variable.get_value()
        if isinstance(value, Packed) and value.block != old.block:
            value = _in_blocks(path, value, old.block)
        if isinstance(value, Packed):
            overall_scale, order = jax.device_get(hosts.start_fetch((value.overall_scale, value.order)))
            value = dataclasses.replace(value, overall_scale=overall_scale, order=order).sharded_like(old)
        given_rows, wanted_rows = rows_of(source, theirs[path]), rows_of(target, site)
        index = None
        if given_rows is not None and wanted_rows is not None and not np.array_equal(given_rows, wanted_rows):
            index = first_rows(given_rows)[wanted_rows]
        copies.append(_Copy(site.variable, value, index))
    return copies


def _in_blocks(path: str, weight: Packed, block: tuple[int, int]) -> Packed:
    """`weight`, with its scales on the host and regrouped into blocks of another size, as another layout needs."""
    on_host = weight.changed(lambda words: words, lambda scales: jax.device_get(hosts.start_fetch(scales)))
    if (regrouped := reblocked(on_host, block)) is None:
        raise MoEJaxError(
            f"{path} has a scale for each block of {weight.block} in the new weights, which this model's blocks of "
            f"{block} cannot hold. Load both models on the same layout."
        )
    return regrouped


def _run(copy: _Copy) -> None:
    def convert(new: Any, old: Any) -> Any:
        if isinstance(new, np.ndarray):
            new = new if copy.rows is None else new[copy.rows]
            return hosts.put(new.astype(old.dtype), old.sharding)
        if copy.rows is not None:
            own = new.sharding
            own = own.update(spec=jax.P(None, *own.spec[1:])) if isinstance(own, jax.NamedSharding) else own
            new = take_rows(new, copy.rows, own)
        return jax.device_put(new.astype(old.dtype) if new.dtype != old.dtype else new, old.sharding, may_alias=False)

    copy.variable.set_value(jax.block_until_ready(jax.tree.map(convert, copy.value, copy.variable.get_value())))


def _copy_disabled(source: Model, target: Model) -> None:
    routers = {path: module for path, module in nnx.iter_modules(source) if isinstance(module, Router)}
    for path, module in nnx.iter_modules(target):
        if isinstance(module, Router):
            flags = np.array(routers[path].disabled.get_value())
            module.disabled.set_value(hosts.put(flags, module.runtime.partition.sharding()))


def _form(model: Model, site: Site | None) -> str:
    if site is None:
        return "absent"
    value, rows = site.variable.get_value(), rows_of(model, site)
    shape = value.shape if rows is None else (int(rows.max()) + 1, *value.shape[1:])
    if not isinstance(value, Packed):
        return str(list(shape))
    storage = Storage.of(value)._replace(block=FORMATS[value.format].block)  # Blocks are regrouped.
    return f"{value.format if storage == Storage.usual(value.format) else storage} {list(shape)}"


def _require_same_adapters(source: Model, target: Model) -> None:
    given, wanted = lora_settings(source), lora_settings(target)
    if given == wanted:
        return
    fix = "Load this model again, without adapters."
    if given is not None:
        others = "".join(f", {name}={value}" for name, value in list(given.items())[2:])
        fix = f"Give the engine a model with add_lora(model, {given['rank']}, alpha={given['alpha']:g}{others})."
    if source.lora == target.lora:
        raise MoEJaxError(f"The new weights and this model differ in modules_to_save or in weight tying. {fix}")
    raise MoEJaxError(
        f"LoRA's rank, alpha and targets are {source.lora} in the new weights, but {target.lora} in this model. {fix}"
    )


def _require_same_settings(source: Model, target: Model) -> None:
    """Refuse models that differ in config, or in any module's type or attributes, since a user may replace one."""
    theirs, ours = dict(_settings(source)), dict(_settings(target))
    for name in theirs | ours:
        given, wanted = theirs.get(name), ours.get(name)
        if not _equal(given, wanted):
            raise MoEJaxError(
                f"{name} is {_brief(given)} in the new model, but {_brief(wanted)} in this one. Only weights are "
                "copied, so make a new LLM for that model."
            )


def _settings(model: Model) -> Iterator[tuple[str, object]]:
    flax_own = vars(nnx.Module())  # The bookkeeping that Flax puts on every module.
    yield from _fields("config", model.config)
    for path, module in nnx.iter_modules(model):
        if "slots" not in path:
            yield ".".join(map(str, path)) or "The model", type(module)
        for name, value in vars(module).items():
            if not isinstance(value, nnx.Variable | nnx.Module) and name not in flax_own:
                yield from _fields(".".join(map(str, (*path, name))), value)


def _fields(name: str, value: object) -> Iterator[tuple[str, object]]:
    """A value, or for a dataclass each of its fields."""
    if name.rpartition(".")[2] in _NO_EFFECT_ON_OUTPUTS:
        return
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield name, type(value)
        for field in dataclasses.fields(value):
            yield from _fields(f"{name}.{field.name}", getattr(value, field.name))
    else:
        yield name, value


def _equal(first: object, second: object) -> bool:
    ours, theirs = jax.tree.leaves_with_path(first), jax.tree.leaves_with_path(second)
    return len(ours) == len(theirs) and all(
        path == other_path and (leaf is other or np.array_equal(leaf, other))
        for (path, leaf), (other_path, other) in zip(ours, theirs, strict=True)
    )


def _brief(value: object) -> str:
    text = f"a {value.__name__}" if isinstance(value, type) else " ".join(repr(value).split())
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."
