"""The product of rows with one matrix, which may be packed: every matmul of a model but the routed experts'."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import project
from moe_jax.kernels.linear.interface import Linear, Problem
from moe_jax.kernels.trust import Trial
from moe_jax.quant.packed import FORMATS, Matrix, Packed, Storage, expand, random_packed

__all__ = ["linear"]


def linear(
    x: Float[Array, "tokens in"], weight: Matrix, kernels: Kernels, dtype: DTypeLike = jnp.float32
) -> Float[Array, "tokens out"]:
    """`x @ weight.T`, summed in float32 and returned as `dtype`."""
    problem = _problem(x, weight)
    kernel = kernels.pick(TRIALS[problem.storage.packed_format], x.dtype, problem)
    return multiply(kernel, jnp.dtype(dtype), x, weight)


def _problem(x: Array, weight: Matrix) -> Problem:
    return Problem(len(x), x.shape[1], weight.shape[0], x.dtype.name, Storage.of(weight))


def multiply(kernel: Linear, dtype: np.dtype, x: Array, weight: Matrix) -> Array:
    return kernel.multiply(x, weight, dtype) if kernel.differentiable else _multiply(kernel, dtype, x, weight)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _multiply(kernel: Linear, dtype: np.dtype, x: Array, weight: Matrix) -> Array:
    return kernel.multiply(x, weight, dtype)


def _multiply_jvp(kernel: Linear, dtype: np.dtype, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """XLA's own products, which JAX can transpose. Packed weights have no gradient."""
    (x, weight), (x_change, weight_change) = primals, tangents
    y = _multiply(kernel, dtype, x, weight)
    terms = []
    if not isinstance(x_change, SymbolicZero):
        terms.append(project(x_change, expand(weight, x.dtype)))
    if not isinstance(weight_change, SymbolicZero | Packed):
        terms.append(project(x, weight_change))
    return y, functools.reduce(jnp.add, terms).astype(dtype) if terms else jnp.zeros_like(y)


_multiply.defjvp(_multiply_jvp, symbolic_zeros=True)


def _trial(format: str | None, kernel: type[Linear], dtype: np.dtype, device: jax.Device) -> list[Any]:
    """One row, and a tall tile with a ragged edge."""
    key, shape = jax.random.key(0), (192, 1088)
    weight = random_packed(key, shape, format) if format else jax.random.normal(key, shape, dtype)

    @jax.jit
    def run(x: Array, weight: Matrix) -> list[Array]:
        return [kernel.default(_problem(rows, weight), device).multiply(rows, weight, dtype) for rows in (x[:1], x)]

    return run(np.random.default_rng(0).normal(size=(150, shape[1])).astype(dtype), weight)


TRIALS = {format: Trial("linear", format or "plain", functools.partial(_trial, format)) for format in (None, *FORMATS)}
