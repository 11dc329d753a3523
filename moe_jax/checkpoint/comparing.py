"""Comparing all that decides two models' outputs, other than their weights."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model

# These say how or where a model runs, where it came from, or how it is trained.
_NO_EFFECT_ON_OUTPUTS = (
    "runtime",
    "in_dim",
    "out_dim",
    "slots",
    "folder",
    "config_json",
    "origin",
    "model_type",
    "max_positions",
    "router_jitter",
    "attention_dropout",
)
_LONGEST_VALUE = 80


def require_same_adapters(source: Model, target: Model) -> None:
    if source.lora == target.lora:
        return
    fix = "Load this model again, without adapters."
    if source.lora is not None:
        rank, alpha, targets = source.lora
        fix = f"Give the engine a model with add_lora(model, {rank}, alpha={alpha:g}, targets={list(targets)})."
    raise MoEJaxError(
        f"LoRA's rank, alpha and targets are {source.lora} in the new weights, but {target.lora} in this model. {fix}"
    )


def require_same_settings(source: Model, target: Model) -> None:
    """Refuse models that differ in config, or in any module's type or attributes, since a user may replace one."""
    theirs, ours = dict(_settings(source)), dict(_settings(target))
    for name in theirs | ours:
        given, wanted = theirs.get(name), ours.get(name)
        if not _equal(given, wanted):
            raise MoEJaxError(
                f"{name} is {_brief(given)} in the new model, but {_brief(wanted)} in this one. Only weights are "
                "copied, so make a new LLM for that model."
            )


def _settings(model: Model) -> Iterator[tuple[str, Any]]:
    yield from _fields("config", model.config)
    for path, module in nnx.iter_modules(model):
        if "slots" not in path:
            yield ".".join(map(str, path)) or "The model", type(module)
        for name, value in vars(module).items():
            if not isinstance(value, nnx.Variable | nnx.Module) and not name.startswith("_pytree__"):
                yield from _fields(".".join(map(str, (*path, name))), value)


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value, or for a dataclass each of its fields."""
    if name.rpartition(".")[2] in _NO_EFFECT_ON_OUTPUTS:
        return
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield name, type(value)
        for field in dataclasses.fields(value):
            yield from _fields(f"{name}.{field.name}", getattr(value, field.name))
    else:
        yield name, value


def _equal(first: Any, second: Any) -> bool:
    ours, theirs = jax.tree.leaves_with_path(first), jax.tree.leaves_with_path(second)
    return len(ours) == len(theirs) and all(
        path == other_path and (leaf is other or np.array_equal(leaf, other))
        for (path, leaf), (other_path, other) in zip(ours, theirs, strict=True)
    )


def _brief(value: Any) -> str:
    text = f"a {value.__name__}" if isinstance(value, type) else " ".join(repr(value).split())
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."
