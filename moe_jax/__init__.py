"""Mixture-of-experts models on JAX meshes: a Flax layer, the models built from it, and an engine that runs them."""

import importlib
from typing import TYPE_CHECKING

# A name is imported when it is first used, so a program that needs only the layer does not load the engine.
_HOMES = {
    "AsyncLLM": "engine.frontend.async_llm",
    "LLM": "engine.frontend.llm",
    "Layout": "sharding",
    "MoE": "moe.layer",
    "MoEConfig": "moe.config",
    "MoEJaxError": "errors",
    "Routing": "moe.routing",
    "SamplingParams": "engine.frontend.params",
    "create": "checkpoint.creating",
    "load": "checkpoint.load",
    "perplexity": "evaluation",
    "quantize": "checkpoint.quantizing",
    "simulate_devices": "sharding",
}

if TYPE_CHECKING:  # The same names, for type checkers and editors.
    from moe_jax import balance, jobs, surgery, train, tune
    from moe_jax.checkpoint.creating import create
    from moe_jax.checkpoint.load import load
    from moe_jax.checkpoint.quantizing import quantize
    from moe_jax.engine.frontend.async_llm import AsyncLLM
    from moe_jax.engine.frontend.llm import LLM
    from moe_jax.engine.frontend.params import SamplingParams
    from moe_jax.errors import MoEJaxError
    from moe_jax.evaluation import perplexity
    from moe_jax.moe.config import MoEConfig
    from moe_jax.moe.layer import MoE
    from moe_jax.moe.routing import Routing
    from moe_jax.sharding import Layout, simulate_devices

__all__ = [*_HOMES, "balance", "jobs", "surgery", "train", "tune"]
__version__ = "0.3.0"


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(f"moe_jax.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"moe_jax.{name}")
    raise AttributeError(f"module 'moe_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
