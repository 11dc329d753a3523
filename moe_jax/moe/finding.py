"""Finding the MoE layers in any module, and the expert in each of a layer's slots."""

from typing import Any

import numpy as np
from flax import nnx

from moe_jax.errors import MoEJaxError
from moe_jax.moe.layer import MoE

type Path = tuple[Any, ...]


def moe_layers(model: nnx.Module) -> list[tuple[Path, MoE]]:
    """Every `MoE` in a module, which may itself be one, in the order of their paths."""
    modules = nnx.iter_modules(model) if isinstance(model, nnx.Module) else []
    if not (found := [(path, module) for path, module in modules if isinstance(module, MoE)]):
        raise MoEJaxError(f"There is no MoE layer in this {type(model).__name__}.")
    if any(len(layer.experts.gate.get_value().shape) != 3 for _, layer in found):
        raise MoEJaxError(
            "These MoE layers are stacked along a first axis. Balancing needs each as a module of its own."
        )
    return sorted(found, key=lambda pair: [(isinstance(key, str), key) for key in pair[0]])


def slots_of(layer: MoE) -> np.ndarray:
    return np.arange(layer.config.num_experts) if layer.slots is None else np.asarray(layer.slots.get_value()[0])
