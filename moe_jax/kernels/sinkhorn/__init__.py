"""Sinkhorn's iteration, which makes each token's small matrix of logits into one whose rows and columns sum to 1."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.timing import Workload, normal, size_class
from moe_jax.kernels.trust import Trial

type Matrices = Float[Array, "tokens size size"]  # In float32.


class SinkhornProblem(NamedTuple):
    """A matrix's side, how often its rows and columns are divided by their sums, and what is added to those."""

    size: int
    rounds: int
    eps: float


class Sinkhorn(Kernel):
    """The interface of the iteration."""

    def balance(self, logits: Matrices, problem: SinkhornProblem) -> Matrices:
        """The first division of the rows is a softmax, to whose results `eps` is added."""
        raise NotImplementedError


class Xla(Sinkhorn):
    """The reference. On a GPU, each division is a launch or two."""

    def balance(self, logits: Matrices, problem: SinkhornProblem) -> Matrices:
        def divided(x: Array, axis: int) -> Array:
            return x / (x.sum(axis, keepdims=True) + problem.eps)

        first = divided(jax.nn.softmax(logits) + problem.eps, 1)
        return lax.fori_loop(1, problem.rounds, lambda _, x: divided(divided(x, 2), 1), first)


def sinkhorn(logits: Matrices, problem: SinkhornProblem, kernels: Kernels) -> Matrices:
    """For one rank's tokens. Differentiable."""
    kernel = kernels.pick(trial_for(problem), jnp.float32, problem, workload_for(problem, len(logits)))
    return _through(kernel, problem, logits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _through(kernel: Sinkhorn, problem: SinkhornProblem, logits: Matrices) -> Matrices:
    return kernel.balance(logits, problem)


@_through.defjvp
def _by_the_reference(kernel: Sinkhorn, problem: SinkhornProblem, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(functools.partial(Xla().balance, problem=problem), primals, tangents)


@functools.cache
def trial_for(problem: SinkhornProblem) -> Trial:
    def run(kernel: Sinkhorn, dtype: np.dtype) -> Array:
        logits = 3 * np.random.default_rng(0).normal(size=(37, problem.size, problem.size)).astype(dtype)
        return jax.jit(kernel.balance, static_argnums=1)(logits, problem)

    return Trial("sinkhorn", "{}-{}-{}".format(*problem), run, problem, "float32")


def workload_for(problem: SinkhornProblem, tokens: int) -> Workload:
    tokens = size_class(tokens)

    def inputs(seed: Array) -> Matrices:
        return normal(seed, jnp.float32, tokens, problem.size, problem.size)

    def run(kernel: Sinkhorn, _: tuple, logits: Matrices) -> Matrices:
        return kernel.balance(logits, problem)

    return Workload("sinkhorn", trial_for(problem).case, tokens, jnp.float32, problem, run, inputs)


TRIALS = {"4": trial_for(SinkhornProblem(4, 20, 1e-6)), "3": trial_for(SinkhornProblem(3, 2, 1e-2))}
