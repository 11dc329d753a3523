"""Causal attention within packed documents, with no cache. The GPU kernels store no scores, forward or backward."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.flash_attention.interface import Attended, FlashAttention, Inputs, Problem, Settings
from moe_jax.kernels.flash_attention.trial import TRIALS, trial_for
from moe_jax.kernels.flash_attention.xla import attend_masked, visible_keys

__all__ = ["TRIALS", "attend_masked", "flash_attention", "visible_keys"]


@jax.named_scope("flash_attention")
def flash_attention(
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads value_dim"],
    segments: Shaped[Array, "batch length"],
    real: Bool[Array, "batch length"],
    sinks: Float[Array, " heads"] | None = None,
    *,
    scale: float,
    kernels: Kernels,
    window: int | None = None,
    contiguous: bool = False,
    return_lse: bool = False,
) -> Any:
    """`[batch, length, heads, value_dim]`: each token attends to itself and to the earlier tokens of its document.

    Args:
        segments: The tokens of a row that have equal values are one document, wherever they lie.
        real: False for padding, which nothing else sees. Its own results are finite, and depend on the backend.
        sinks: A head's sink joins its softmax as one more score, with no value.
        scale: Multiplies the scores.
        window: A query sees only this many indices of its row, its own included.
        contiguous: A promise that nothing lies between a document's tokens, which saves the GPU kernels a sort.
        return_lse: Also return each query's float32 log-sum-exp, `[batch, length, heads]`, with its sink counted.
            The GPU kernels then have no gradient.
    """
    inputs, settings = Inputs(q, k, v, segments, real, sinks), Settings(scale, window, contiguous)
    kernel = _pick(kernels, inputs, backward=False)
    if return_lse:
        return kernel.forward(inputs, settings)
    return kernel.forward(inputs, settings).out if kernel.differentiable else _attend(kernels, settings, inputs)


def _pick(kernels: Kernels, inputs: Inputs, *, backward: bool) -> FlashAttention:
    (heads, dim), (kv_heads, value_dim) = inputs.q.shape[2:], inputs.v.shape[2:]
    problem = Problem(heads, kv_heads, dim, value_dim, inputs.q.dtype, backward)
    return kernels.pick(trial_for(problem), problem.dtype, problem)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(kernels: Kernels, settings: Settings, inputs: Inputs) -> Array:
    return _forward(kernels, settings, inputs)[0]


def _forward(kernels: Kernels, settings: Settings, inputs: Inputs) -> tuple[Array, tuple[Inputs, Attended]]:
    attended = _pick(kernels, inputs, backward=False).forward(inputs, settings)
    return attended.out, (inputs, attended)


def _backward(kernels: Kernels, settings: Settings, saved: tuple[Inputs, Attended], grad_out: Array) -> tuple[Inputs]:
    inputs, attended = saved
    grad_q, grad_k, grad_v = _pick(kernels, inputs, backward=True).backward(inputs, settings, attended, grad_out)
    grad_sinks = None
    if inputs.sinks is not None:
        # Raising a sink by `d` scales a query's output by `1 - d * weight`.
        weights = jnp.exp(inputs.sinks.astype(jnp.float32) - attended.lse)
        grad_sinks = -(weights * attended.along(grad_out)).sum((0, 1)).astype(inputs.sinks.dtype)
    return (Inputs._make([grad_q, grad_k, grad_v, None, None, grad_sinks]),)


_attend.defvjp(_forward, _backward)
