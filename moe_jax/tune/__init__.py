"""The kernels that were chosen by timing, and the autotuner, which searches further among the experts' tiles."""

from moe_jax.kernels.backend import RULES
from moe_jax.kernels.ranking import Choice, choices
from moe_jax.tune.search import autotune

__all__ = ["Choice", "autotune", "choices", "pinned"]


def pinned() -> str:
    """A value for `kernels` that repeats this process's `choices` on any machine of its kind, and times nothing."""
    return ",".join([RULES, *(f"{choice.name}={choice.backend}" for choice in choices() if choice.seconds)])
