"""From router logits to each token's experts and their weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Backend, Kernels
from moe_jax.kernels.router import xla
from moe_jax.kernels.router.rule import Rule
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
    return _route(logits, bias, rule, kernels.backend(TRIAL, jnp.float32, "triton"), kernels.device)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _route(logits: Array, bias: Array | None, rule: Rule, backend: Backend, device: jax.Device) -> tuple[Array, Array]:
    if backend == "xla":
        ids = xla.choose(logits, bias, rule)
        return ids, weigh(logits, ids, rule)
    if backend == "triton":
        from jax_triton import triton_call

        from moe_jax.kernels.router import triton

        capability = int(device.compute_capability.replace(".", ""))  # It would ask a driver, which may be absent.
        return triton.route(logits, bias, rule, functools.partial(triton_call, compute_capability=capability))
    from moe_jax.kernels.router import pallas

    return pallas.route(logits, bias, rule, interpret=backend == "interpret")


@_route.defjvp
def _route_jvp(
    rule: Rule, backend: Backend, device: jax.Device, primals: tuple, tangents: tuple
) -> tuple[tuple, tuple]:
    logits, bias = primals
    ids, weights = _route(logits, bias, rule, backend, device)
    _, change = jax.jvp(lambda z: weigh(z, ids, rule), (logits,), (tangents[0],))
    return (ids, weights), (np.zeros(ids.shape, jax.dtypes.float0), change)


def _trial(backend: Backend, dtype: np.dtype) -> list[tuple[Array, Array]]:
    rng = np.random.default_rng(0)
    logits, bias = rng.normal(size=(16, 120)).astype(dtype), rng.normal(-1, 0.1, 120).astype(dtype)
    logits[0] = 0  # Ties.
    run = jax.jit(lambda *args: _route(*args, jax.local_devices()[0]), static_argnums=(2, 3))
    return [run(logits, None, Rule(6), backend), run(logits, bias, Rule(6, "sigmoid", True, 6, 3, 2.5), backend)]


TRIAL = Trial("router", _trial)
