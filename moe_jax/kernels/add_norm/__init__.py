"""Adding an update to the residual stream, and the RMSNorm that follows it, in one pass over memory."""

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
from moe_jax.sharding import Partition


class NormProblem(NamedTuple):
    """The width and the type of the residual stream."""

    hidden: int
    dtype: np.dtype


class AddNorm(Kernel):
    """The interface of the sum and its norm."""

    def apply(
        self,
        stream: Float[Array, "tokens hidden"],
        update: Float[Array, "tokens hidden"],
        weight: Float[Array, " hidden"],
        *,
        scale: float,
        eps: float,
    ) -> tuple[Float[Array, "tokens hidden"], Float[Array, "tokens hidden"]]:
        """`stream + scale * update`, rounded to the stream's type, and the RMSNorm of that."""
        raise NotImplementedError


def add(stream: Array, update: Array, scale: float) -> Array:
    # A bfloat16 product would round the scale.
    return (stream + update.astype(jnp.float32) * scale).astype(stream.dtype)


def rms_norm(x: Float[Array, "... size"], weight: Float[Array, " size"], eps: float) -> Float[Array, "... size"]:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)
    return (wide * weight.astype(jnp.float32)).astype(x.dtype)


class Xla(AddNorm):
    """The reference. On a GPU it is two launches, since a fusion with a reduction has only one result."""

    def apply(self, stream: Array, update: Array, weight: Array, *, scale: float, eps: float) -> tuple[Array, Array]:
        total = add(stream, update, scale)
        return total, rms_norm(total, weight, eps)


def add_and_norm(
    stream: Float[Array, "tokens hidden"],
    update: Float[Array, "tokens hidden"],
    weight: Float[Array, " hidden"],
    *,
    scale: float,
    eps: float,
    kernels: Kernels,
    partition: Partition,
) -> tuple[Float[Array, "tokens hidden"], Float[Array, "tokens hidden"]]:
    """`stream + scale * update`, and its norm. Differentiable. For use under `partition.automatic`."""
    problem = NormProblem(stream.shape[1], stream.dtype)
    workload = workload_for(problem, len(stream) // partition.size("tokens"))
    kernel = kernels.pick(trial_for(problem), stream.dtype, problem, workload)
    if isinstance(kernel, Xla):  # JAX can partition and differentiate this one itself.
        return kernel.apply(stream, update, weight, scale=scale, eps=eps)
    return through_kernel(kernel, partition, scale, eps, stream, update.astype(stream.dtype), weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def through_kernel(
    kernel: AddNorm, partition: Partition, scale: float, eps: float, stream: Array, update: Array, weight: Array
) -> tuple[Array, Array]:
    tokens, apply = partition.spec("tokens"), functools.partial(kernel.apply, scale=scale, eps=eps)
    return partition.per_rank(apply, (tokens, tokens, partition.spec()), (tokens, tokens))(stream, update, weight)


def _forward(
    kernel: AddNorm, partition: Partition, scale: float, eps: float, stream: Array, update: Array, weight: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    total, normed = through_kernel(kernel, partition, scale, eps, stream, update, weight)
    return (total, normed), (total, weight)


def _backward(
    kernel: AddNorm,
    partition: Partition,
    scale: float,
    eps: float,
    saved: tuple[Array, Array],
    cotangents: tuple[Array, Array],
) -> tuple[Array, Array, Array]:
    d_total, d_normed = cotangents
    through_norm, d_weight = jax.vjp(functools.partial(rms_norm, eps=eps), *saved)[1](d_normed)
    d_stream = d_total + through_norm
    return d_stream, (d_stream.astype(jnp.float32) * scale).astype(d_stream.dtype), d_weight


through_kernel.defvjp(_forward, _backward)


def _trial(hidden: int, kernel: AddNorm, dtype: np.dtype) -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    # Rows differ in size, so that one row's factor cannot pass for another's.
    stream, update = rng.normal(size=(2, 5, hidden)) * np.arange(1, 6)[:, None]
    apply = functools.partial(kernel.apply, scale=0.3, eps=1e-6)
    return jax.jit(apply)(*(jnp.asarray(x, dtype) for x in (stream, update, rng.normal(size=hidden))))


@functools.cache
def trial_for(problem: NormProblem) -> Trial:
    """A kernel's code depends on the width, so each has a trial of its own."""
    run = functools.partial(_trial, problem.hidden)
    return Trial("add_norm", str(problem.hidden), run, problem, problem.dtype.name)


def workload_for(problem: NormProblem, tokens: int) -> Workload:
    (hidden, dtype), tokens = problem, size_class(tokens)

    def inputs(seed: Array) -> tuple[Array, ...]:
        return *normal(seed, dtype, 2, tokens, hidden), normal(seed, dtype, hidden)

    def run(kernel: AddNorm, _: tuple, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        return kernel.apply(*inputs, scale=1.0, eps=1e-6)

    return Workload("add_norm", str(hidden), tokens, dtype, problem, run, inputs)


TRIALS = {str(hidden): trial_for(NormProblem(hidden, jnp.dtype("bfloat16"))) for hidden in (2880, 7168)}
