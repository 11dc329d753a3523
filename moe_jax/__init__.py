"""Mixture-of-experts models on JAX meshes: a Flax layer, the models built from it, and an engine that runs them."""

from moe_jax import balance, surgery, train, tune
from moe_jax.checkpoint.creating import create
from moe_jax.checkpoint.load import load
from moe_jax.engine.frontend.async_llm import AsyncLLM
from moe_jax.engine.frontend.llm import LLM
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.errors import MoEJaxError
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.layer import MoE
from moe_jax.moe.routing import Routing
from moe_jax.sharding import Layout, simulate_devices

__all__ = [
    "LLM",
    "AsyncLLM",
    "Layout",
    "MoE",
    "MoEConfig",
    "MoEJaxError",
    "Routing",
    "SamplingParams",
    "balance",
    "create",
    "load",
    "simulate_devices",
    "surgery",
    "train",
    "tune",
]
__version__ = "0.3.0"
