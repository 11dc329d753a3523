"""Latent attention's `kv_up`, applied to the queries before attention and to its results after it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.latent_projection.interface import FEW_TOKENS, Blend, LatentProjection, Problem
from moe_jax.kernels.trust import Trial

__all__ = ["TRIALS", "Blend", "choose"]


def choose(q: Array, kv_up: Array, nope_dim: int, kernels: Kernels) -> LatentProjection:
    (tokens, heads, dim), (_, outputs, rank) = q.shape, kv_up.shape
    problem = Problem(heads, nope_dim, dim - nope_dim, outputs - nope_dim, rank, q.dtype.name, tokens <= FEW_TOKENS)
    return kernels.pick(trial_for(problem), q.dtype, problem)


@functools.cache
def trial_for(problem: Problem) -> Trial:
    case = "{}x{}x{}x{}x{}".format(*problem) + ("-few" if problem.few_tokens else "")
    return Trial("latent_projection", case, functools.partial(_trial, problem), problem)


def _trial(problem: Problem, kernel: LatentProjection, dtype: np.dtype, device: jax.Device) -> list[Array]:
    """Every token, and then only the last few, with NaN in the place of the others' latents."""
    rng = np.random.default_rng(0)
    tokens, heads, nope_dim = 20 if problem.few_tokens else 80, problem.heads, problem.nope_dim
    needed = np.arange(tokens) >= tokens - 10

    def draw(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(dtype)

    @jax.jit
    def run(q: Array, mixed: Array, kv_up: Array, blend: Blend) -> list[Array]:
        some = jnp.where(needed[:, None, None], mixed, np.nan)
        return [
            kernel.absorb(q, kv_up, nope_dim),
            kernel.absorb(q, kv_up, nope_dim, jnp.asarray(needed))[-10:],
            kernel.emit(mixed, kv_up, nope_dim),
            kernel.emit(some, kv_up, nope_dim, blend),
        ]

    kv_up = (draw(heads, nope_dim + problem.value_dim, problem.rank) / 16).astype(dtype)
    blend = Blend._make(
        [draw(tokens, heads, problem.value_dim), np.float32(rng.random((tokens, heads)) * needed[:, None])]
    )
    return run(draw(tokens, heads, nope_dim + problem.rope_dim), draw(tokens, heads, problem.rank), kv_up, blend)


TRIALS = {
    "decode": trial_for(Problem(8, 128, 64, 128, 512, "bfloat16", few_tokens=True)),
    "prefill": trial_for(Problem(8, 192, 64, 256, 512, "bfloat16", few_tokens=False)),
}
