"""The autotuner: it times the ways of running a layer's experts, and keeps the fastest that is right."""

from moe_jax.tune.search import autotune

__all__ = ["autotune"]
