"""Latent attention's `kv_up`, applied to the queries before attention and to its results after it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention.batch import Blend
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.timing import MOST_TIMED_HEADS, Workload, normal, size_class
from moe_jax.kernels.trust import Trial

FEW_TOKENS = 32


class LatentProblem(NamedTuple):
    """The sizes and the type that a kernel is picked by."""

    heads: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    rank: int
    dtype: str
    few_tokens: bool  # Whether a step has at most `FEW_TOKENS`.


class LatentProjection(Kernel):
    """The interface. `kv_up` is `[heads, nope_dim + value_dim, rank]`: each head's key matrix, then its value's."""

    def absorb(
        self,
        q: Float[Array, "tokens heads nope_and_rope"],
        kv_up: Array,
        nope_dim: int,
        needed: Bool[Array, " tokens"] | None = None,
    ) -> Float[Array, "tokens heads rank_and_rope"]:
        """Queries that score latents as `q` scores expanded keys. Tokens that are not `needed` may get anything."""
        raise NotImplementedError

    def emit(
        self, mixed: Float[Array, "tokens heads rank"], kv_up: Array, nope_dim: int, blend: Blend | None = None
    ) -> Float[Array, "tokens heads value_dim"]:
        """The values of mixed latents. Where the latents' share is zero, `mixed` may hold anything."""
        raise NotImplementedError


class Xla(LatentProjection):
    """A batched matmul on a slice of the weights, which a GPU copies first. Differentiable."""

    def absorb(self, q: Array, kv_up: Array, nope_dim: int, needed: Array | None = None) -> Array:
        # Unless the heads come first, JAX 0.11.2 cannot run this in bfloat16 on a CPU.
        absorbed = einsum("htn,hnr->htr", q[..., :nope_dim].swapaxes(0, 1), kv_up[:, :nope_dim].astype(q.dtype))
        return jnp.concatenate([absorbed.swapaxes(0, 1).astype(q.dtype), q[..., nope_dim:]], -1)

    def emit(self, mixed: Array, kv_up: Array, nope_dim: int, blend: Blend | None = None) -> Array:
        values = einsum("thr,hvr->thv", mixed, kv_up[:, nope_dim:].astype(mixed.dtype))
        return (values if blend is None else blend.with_past(values)).astype(mixed.dtype)


def choose(q: Array, kv_up: Array, nope_dim: int, kernels: Kernels) -> LatentProjection:
    (tokens, heads, dim), (_, outputs, rank) = q.shape, kv_up.shape
    problem = LatentProblem(
        heads, nope_dim, dim - nope_dim, outputs - nope_dim, rank, q.dtype.name, tokens <= FEW_TOKENS
    )
    return kernels.pick(trial_for(problem), q.dtype, problem, workload_for(problem, tokens))


def workload_for(problem: LatentProblem, tokens: int) -> Workload:
    (heads, nope_dim, rope_dim, value_dim, rank, dtype, few_tokens), timed = problem, size_class(tokens)
    tokens = min(timed, FEW_TOKENS if few_tokens else MOST_TIMED_HEADS // heads)

    def weights(seed: Array) -> Array:
        return normal(seed, dtype, heads, nope_dim + value_dim, rank) / 16

    def inputs(seed: Array) -> list[Array]:
        return [normal(seed, dtype, tokens, heads, width) for width in (nope_dim + rope_dim, rank)]

    def run(kernel: LatentProjection, kv_up: Array, inputs: list[Array]) -> list[Array]:
        return [kernel.absorb(inputs[0], kv_up, nope_dim), kernel.emit(inputs[1], kv_up, nope_dim)]

    return Workload("latent_projection", trial_for(problem).case, timed, dtype, problem, run, inputs, weights)


@functools.cache
def trial_for(problem: LatentProblem) -> Trial:
    case = "{}x{}x{}x{}x{}".format(*problem) + ("-few" if problem.few_tokens else "")
    return Trial("latent_projection", case, functools.partial(_trial, problem), problem)


def _trial(problem: LatentProblem, kernel: LatentProjection, dtype: np.dtype) -> list[Array]:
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
    "decode": trial_for(LatentProblem(8, 128, 64, 128, 512, "bfloat16", few_tokens=True)),
    "prefill": trial_for(LatentProblem(8, 192, 64, 256, 512, "bfloat16", few_tokens=False)),
}
