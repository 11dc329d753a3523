"""From router logits to each token's experts and their weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.router.interface import OFF, Router, Rule, switch_off
from moe_jax.kernels.router.xla import scores, weigh
from moe_jax.kernels.trust import Trial

__all__ = ["MAX_EXPERTS", "OFF", "Rule", "route", "scores", "weigh"]

# The kernel holds one token's scores in registers.
MAX_EXPERTS = 1024


def route(
    logits: Float[Array, "tokens experts"],
    bias: Float[Array, " experts"] | None,
    rule: Rule,
    kernels: Kernels,
    disabled: Float[Array, " experts"] | None = None,
) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
    """Each token's experts, best first, and their weights. `bias` sways the choice but not the weights.

    A row's ids are distinct and in range whatever its logits, and ties go to the lower id.
    """
    trial = trial_for(logits.shape[1], rule, bias is not None)
    return route_with(kernels.pick(trial, jnp.float32), rule, logits, bias, disabled)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def route_with(
    kernel: Router, rule: Rule, logits: Array, bias: Array | None, disabled: Array | None
) -> tuple[Array, Array]:
    return kernel.route(logits, bias, rule) if disabled is None else kernel.route_around(disabled, logits, bias, rule)


@route_with.defjvp
def _route_jvp(kernel: Router, rule: Rule, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    logits, _, disabled = primals
    ids, weights = route_with(kernel, rule, *primals)

    def weights_of(logits: Array) -> Array:
        return weigh(logits if disabled is None else switch_off(logits, None, disabled, rule)[0], ids, rule)

    _, change = jax.jvp(weights_of, (logits,), (tangents[0],))
    return (ids, weights), (np.zeros(ids.shape, jax.dtypes.float0), change)


@functools.cache
def trial_for(experts: int, rule: Rule, biased: bool) -> Trial:
    """The kernel is compiled for its count of experts and its rule, so the trial has the same."""

    def run(kernel: Router, dtype: np.dtype, device: jax.Device) -> tuple[Array, Array]:
        rng = np.random.default_rng(0)
        logits = rng.normal(size=(16, experts)).astype(dtype)
        logits[0] = 0  # Ties.
        bias = rng.normal(-1, 0.1, experts).astype(dtype) if biased else None
        disabled = (np.arange(experts) == rule.top_k).astype(np.float32)
        return jax.jit(kernel.route_around, static_argnums=3)(disabled, logits, bias, rule)

    fields = "-".join(map(str, (experts, *dataclasses.astuple(rule), biased)))
    return Trial("router", fields, run, dtype="float32")


TRIALS = {
    "softmax": trial_for(120, Rule(6), biased=False),
    "grouped": trial_for(120, Rule(6, "sigmoid", num_groups=6, top_k_groups=3, scale=2.5), biased=True),
}
