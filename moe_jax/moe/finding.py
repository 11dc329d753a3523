"""Finding the MoE layers in any module, and reading a layer's placement and disabled experts."""

from typing import Any

import numpy as np
from flax import nnx

from moe_jax.errors import MoEJaxError
from moe_jax.moe.layer import MoE
from moe_jax.moe.routing import Router

type Path = tuple[Any, ...]


def moe_layers(model: nnx.Module, *, allow_stacked: bool = False) -> list[tuple[Path, MoE]]:
    """Every `MoE` in a module, which may itself be one, in the order of their paths."""
    modules = nnx.iter_modules(model) if isinstance(model, nnx.Module) else []
    if not (found := [(path, module) for path, module in modules if isinstance(module, MoE)]):
        raise MoEJaxError(f"There is no MoE layer in this {type(model).__name__}.")
    if not allow_stacked and any(len(layer.experts.gate.get_value().shape) != 3 for _, layer in found):
        raise MoEJaxError(
            "These MoE layers are stacked along a first axis. Balancing, tuning and add_lora need each as a module of "
            "its own, as in an nnx.List."
        )
    return sorted(found, key=lambda pair: [(isinstance(key, str), key) for key in pair[0]])


def slots_of(layer: MoE) -> np.ndarray:
    if layer.slots is None:
        return np.arange(layer.config.num_experts)
    return np.asarray(layer.slots["slot_to_expert"].get_value())


def disabled_experts(layer: MoE) -> list[int]:
    """What `layer.router.disable_experts` was last given, in order. A caller's own router has none."""
    if not isinstance(layer.router, Router):
        return []
    flags = np.asarray(layer.router.disabled.get_value())
    return np.flatnonzero(flags.reshape(-1, flags.shape[-1])[0]).tolist()  # Stacked layers all have the same.
