"""From router logits to each token's experts and their weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.router.interface import Router, Rule
from moe_jax.kernels.router.xla import scores, weigh
from moe_jax.kernels.trust import Trial

__all__ = ["MAX_EXPERTS", "Rule", "route", "scores", "weigh"]

# The kernel holds one token's scores in registers.
MAX_EXPERTS = 1024


def route(
    logits: Float[Array, "tokens experts"], bias: Float[Array, " experts"] | None, rule: Rule, kernels: Kernels
) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
    """Each token's experts, best first, and their weights. `bias` sways the choice but not the weights.

    A row's ids are distinct and in range whatever its logits, and ties go to the lower id.
    """
    return route_with(kernels.pick(TRIAL, jnp.float32), rule, logits, bias)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def route_with(kernel: Router, rule: Rule, logits: Array, bias: Array | None) -> tuple[Array, Array]:
    return kernel.route(logits, bias, rule)


@route_with.defjvp
def _route_jvp(kernel: Router, rule: Rule, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    logits, bias = primals
    ids, weights = route_with(kernel, rule, logits, bias)
    _, change = jax.jvp(lambda z: weigh(z, ids, rule), (logits,), (tangents[0],))
    return (ids, weights), (np.zeros(ids.shape, jax.dtypes.float0), change)


def _trial(kernel: type[Router], dtype: np.dtype, device: jax.Device) -> list[tuple[Array, Array]]:
    rng = np.random.default_rng(0)
    logits, bias = rng.normal(size=(16, 120)).astype(dtype), rng.normal(-1, 0.1, 120).astype(dtype)
    logits[0] = 0  # Ties.
    run = jax.jit(kernel.default(None, device).route, static_argnums=2)
    grouped = Rule(6, "sigmoid", num_groups=6, top_k_groups=3, scale=2.5)
    return [run(logits, None, Rule(6)), run(logits, bias, grouped)]


TRIAL = Trial("router", "plain", _trial)
