"""Saving a packed model as its family's `StandIn`, and reading it back as the model that it was."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from moe_jax.checkpoint.reading.views import Converted, View
from moe_jax.errors import MoEJaxError
from moe_jax.models.families.family import Fields, StandIn
from moe_jax.quant.packed import FORMATS, Packed

# In a stand-in's `config.json`: the model's own values for the fields that were changed.
ORIGINAL = "moe_jax_original"


def as_stand_in(config: dict[str, Any], stand_in: StandIn) -> dict[str, Any]:
    """A model's `config.json` as that of its stand-in."""
    changed = [name for name in config | stand_in.fields if config.get(name) != stand_in.fields.get(name)]
    return stand_in.fields | {ORIGINAL: {name: config.get(name) for name in changed}}


def as_original(config: dict[str, Any]) -> dict[str, Any]:
    """Undo `as_stand_in`. Any other config is returned as it is."""
    original = Fields(config).section(ORIGINAL)
    absent = {ORIGINAL, *(name for name, value in original.items() if value is None)}
    return {name: value for name, value in (config | original).items() if name not in absent}


def scaled[W: (np.ndarray, Packed)](weight: W, factor: float) -> W:
    """A weight times a factor. Its values or scales widen to float32 if their own type would round them."""
    if factor == 1:
        return weight
    if isinstance(weight, Packed):
        return dataclasses.replace(weight, scales=scaled(_float_scales(weight), factor))
    wide = weight.astype(np.float32) * np.float32(factor)
    with np.errstate(over="ignore"):
        narrow = wide.astype(weight.dtype)
    return narrow if np.array_equal(narrow, wide) else wide


def unscaled(view: View, factor: float) -> View:
    """Undo `scaled`: exactly, and in their first type, for values or scales that had 16 bits."""
    if factor == 1:
        return view
    if isinstance(view, Converted):
        view = view.read(np.arange(len(view)))
    if isinstance(view, Packed):
        return dataclasses.replace(view, scales=unscaled(_float_scales(view), factor))
    quotients = view.astype(np.float32) / np.float32(factor)
    with np.errstate(over="ignore"):
        narrow = (quotients.astype(dtype) for dtype in (jnp.bfloat16, np.float16))
        return next((one for one in narrow if np.array_equal(scaled(one, factor), view)), quotients)


def _float_scales(weight: Packed) -> np.ndarray:
    if FORMATS[weight.format].decode_scale:
        raise MoEJaxError(f"This family's queries and embeddings cannot be saved in {weight.format}. Expand them.")
    return weight.scales
