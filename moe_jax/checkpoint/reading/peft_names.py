"""How PEFT's adapters name a model's weights, and how they lay out the experts' factors.

A tensor's *key* is its name without what differs between transformers' classes for one model. In a decoder layer, it is
the name from the layer's number on, such as `3.self_attn.q_proj.weight`. Elsewhere it is such as `lm_head.weight`.
"""

import dataclasses
import re

import numpy as np

from moe_jax.models import families
from moe_jax.models.decoder import Model
from moe_jax.models.families import Stored

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
GATE_UP, UP, DOWN = "gate_up_proj", "up_proj", "down_proj"  # Experts with no gate have the second for the first.
FIRST_VERSION = (0, 19, 1)  # The oldest PEFT whose layout this is. Older ones transpose the experts' factors.
IN_A_TOWER = r"(.*\.)?(vision_tower|visual|audio_tower)\..*"  # Its modules may be named as the decoder's are.
HEAD = "lm_head"

type Pair = tuple[np.ndarray, np.ndarray]  # The factors `a` and `b`, with no scale.


def key_of(name: str) -> str:
    found = re.fullmatch(r"(?:.*\.)?(?:layers|blocks)\.(\d{1,9}\..*)", name)
    if found and not re.fullmatch(IN_A_TOWER, name):
        return found[1]
    return re.sub(r"^((base_model|model|language_model|backbone)\.)*", "", name)


def layer_of(key: str) -> int | None:
    return int(found[1]) if (found := re.match(r"(\d{1,9})\.", key)) else None


def shown(key: str) -> str:
    return key if layer_of(key) is None else f"layers.{key}"


def full_names(model: Model, key: str) -> list[str]:
    """The name in each of transformers' classes for the model."""
    roots = [start.removesuffix("layers.") for start in families.get(model.model_type or "").adapter_prefixes]
    if key.partition(".")[0] == HEAD:  # It is beside the decoder, and not in it.
        roots = ["" if root.startswith("model.") else root.removesuffix("model.") for root in roots]
    return [root + shown(key) for root in dict.fromkeys(roots)]


def places_of(model: Model, path: str) -> list[Stored]:
    """Where any version of transformers holds the weight at `path`, by key. Today's place is first."""
    family = dataclasses.replace(families.get(model.model_type or ""), names_by_path=True)  # For any added parts.
    places = sorted(family.places(path, model.config), key=lambda place: not place.is_module)
    return list(dict.fromkeys(place._replace(name=key_of(place.name)) for place in places))


def stacked(a: np.ndarray, b: np.ndarray) -> Pair:
    """From `[experts, rank, in]` and `[experts, out, rank]`, to `[experts * rank, in]` and `[out, rank * experts]`."""
    return a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)


def unstacked(a: np.ndarray, b: np.ndarray, experts: int) -> Pair:
    return a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)
