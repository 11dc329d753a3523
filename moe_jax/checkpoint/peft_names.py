"""What PEFT calls the modules that have adapters here, and how it lays out the experts' factors.

transformers holds a layer's experts as two parameters, `gate_up_proj` and `down_proj`. PEFT wraps their module once for
each that it adapts, and stacks all the experts' factors in one pair of matrices.
"""

import re

import numpy as np

from moe_jax.checkpoint.matching import rows_of_part
from moe_jax.models import families
from moe_jax.models.decoder import Model
from moe_jax.models.families import Stored

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
GATE_UP, DOWN = "gate_up_proj", "down_proj"
FIRST_VERSION = (0, 19, 1)  # The oldest PEFT whose layout this is. Older ones transpose the experts' factors.


def from_layer_on(name: str) -> str:
    """A tensor's name from its layer number on, such as `3.self_attn.q_proj`. Empty for a name in no layer."""
    found = re.fullmatch(r"(?:.*\.)?(?:layers|blocks)\.(\d{1,9}\..*)", name)
    return found[1] if found else ""


def module_at(model: Model, path: str) -> str:
    """The transformers module that holds the weight at `path`, named as by `from_layer_on`, with any `{expert}`."""
    return from_layer_on(_places(model, path)[0].name).removesuffix(".weight")


def fused_experts(model: Model, layer: int) -> tuple[str, bool]:
    """The experts' module as transformers holds it, and whether its gate and up rows are interleaved."""
    place = [one for one in _places(model, f"layers.{layer}.moe.experts.gate") if one.name.endswith(GATE_UP)][-1]
    return from_layer_on(place.name).removesuffix(f".{GATE_UP}"), place.part == "even"


def gate_and_up_rows(width: int, interleaved: bool) -> list[slice]:
    return [rows_of_part(part, width) for part in (("even", "odd") if interleaved else ("first_half", "second_half"))]


def stacked(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From `[experts, rank, in]` and `[experts, out, rank]`, to `[experts * rank, in]` and `[out, rank * experts]`."""
    return a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)


def unstacked(a: np.ndarray, b: np.ndarray, experts: int) -> tuple[np.ndarray, np.ndarray]:
    return a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)


def _places(model: Model, path: str) -> list[Stored]:
    return families.get(model.model_type or "").places(path, model.config)
