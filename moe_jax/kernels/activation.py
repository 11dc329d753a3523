"""The activations of MLPs. Each joins the results of the first two projections, `gate` and `up`.

Hopper's matmul runs them as they are, so they may use only what Mosaic can lower. Triton's and the native kernels have
their own, under the same names.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.errors import MoEJaxError, check_choice

# Each kind, and the most limits that may follow its name.
_KINDS = {"silu": 1, "gelu_tanh": 1, "clamped_swiglu": 1, "situ": 2, "relu2": 0}
EXAMPLES = "silu", "silu:1.5", "gelu_tanh", "clamped_swiglu", "situ:4:2.5", "relu2"  # One for each kernel's branch.


class Activation(NamedTuple):
    """A kind of activation, and the limits of its inputs. `situ` nears its limits smoothly, and the others clip."""

    kind: str
    gate_limit: float = math.inf
    up_limit: float = math.inf

    @property
    def is_gated(self) -> bool:
        """An MLP that is not gated has no `gate` projection. The result of its `up` is then given for both."""
        return self.kind != "relu2"

    def __call__(self, gate: Array, up: Array) -> Array:
        if self.kind == "relu2":
            return jnp.where(gate > 0, gate, 0.0) * up  # `maximum` would have a slope of a half at zero.
        if self.kind == "situ":
            return _squashed(gate, self.gate_limit) * jax.nn.sigmoid(gate) * _squashed(up, self.up_limit)
        if self.gate_limit < math.inf:
            gate, up = jnp.minimum(gate, self.gate_limit), jnp.clip(up, -self.up_limit, self.up_limit)
        if self.kind == "clamped_swiglu":
            return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)
        return (gate * jax.nn.sigmoid(gate) if self.kind == "silu" else jax.nn.gelu(gate, approximate=True)) * up


def _squashed(x: Array, limit: float) -> Array:
    return x if limit == math.inf else limit * jnp.tanh(x / limit)


def activation_named(name: str) -> Activation:
    """From a kind and any limits, such as `silu`, `silu:10` or `situ:4:25`."""
    check_choice("activation", name.partition(":")[0] if isinstance(name, str) else name, _KINDS)
    return _parse(name)


@functools.cache
def _parse(name: str) -> Activation:
    kind, *words = name.split(":")
    try:
        limits = [float(word) for word in words]
    except ValueError:
        limits = [math.nan]
    if len(limits) > _KINDS[kind] or not all(0 < limit < math.inf for limit in limits):
        raise MoEJaxError(
            f"activation = {name!r}: {kind} takes at most {_KINDS[kind]} positive limit(s), each after a colon."
        )
    if kind == "situ":
        return Activation(kind, *limits or [1.0])
    limit = limits[0] if limits else 7.0 if kind == "clamped_swiglu" else math.inf
    return Activation(kind, limit, limit)
