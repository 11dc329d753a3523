"""From router logits to each token's experts and their weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.router.interface import OFF, LeftOut, Router, Rule, switch_off
from moe_jax.kernels.router.xla import scores, weigh
from moe_jax.kernels.trust import Trial

__all__ = ["MAX_EXPERTS", "OFF", "LeftOut", "Rule", "route", "scores", "weigh"]

# The kernel holds one token's scores in registers.
MAX_EXPERTS = 1024


def route(
    logits: Float[Array, "tokens experts"],
    bias: Float[Array, " experts"] | None,
    rule: Rule,
    kernels: Kernels,
    left_out: LeftOut | None = None,
) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
    """Each token's experts, best first, and their weights. `bias` sways the choice but not the weights.

    A row's ids are distinct and in range whatever its logits, and ties go to the lower id.
    """
    trial = trial_for(logits.shape[1], rule, bias is not None)
    return route_with(kernels.pick(trial, jnp.float32), rule, logits, bias, left_out)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def route_with(
    kernel: Router, rule: Rule, logits: Array, bias: Array | None, left_out: LeftOut | None
) -> tuple[Array, Array]:
    return kernel.route(logits, bias, rule) if left_out is None else kernel.route_some(logits, bias, rule, left_out)


@route_with.defjvp
def _route_jvp(kernel: Router, rule: Rule, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    logits, _, left_out = primals
    ids, weights = route_with(kernel, rule, *primals)

    def weights_of(logits: Array) -> Array:
        return weigh(logits if left_out is None else switch_off(logits, None, left_out.disabled, rule)[0], ids, rule)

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
        left_out = LeftOut(jnp.float32(np.arange(experts) == rule.top_k), jnp.arange(len(logits)) != 1)
        return jax.jit(kernel.route_some, static_argnums=2)(logits, bias, rule, left_out)

    fields = "-".join(map(str, (experts, *dataclasses.astuple(rule), biased)))
    return Trial("router", fields, run, dtype="float32")


TRIALS = {
    "softmax": trial_for(120, Rule(6), biased=False),
    "grouped": trial_for(120, Rule(6, "sigmoid", num_groups=6, top_k_groups=3, scale=2.5), biased=True),
}
