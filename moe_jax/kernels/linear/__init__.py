"""The product of rows with matrices, which may be packed: every matmul of a model but the routed experts'."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels import permute
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import project
from moe_jax.kernels.grouped_matmul.trial import AWQ, random_matrix, shortened
from moe_jax.kernels.permute import Permute
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.timing import Workload, size_class, small_numbers
from moe_jax.kernels.trust import Trial
from moe_jax.quant.packed import Matrix, Packed, Storage, expand, without_order
from moe_jax.quant.quantize import quantize_rows

_TRIAL_TOKENS = 3, 136  # Less than TMA's smallest box, and more than the tallest tile.
_MANY_TOKENS, _MOST_UNPACKED = 1024, 2**27
# A matrix with more weights, such as a head, is timed with fewer outputs. They still give the whole GPU work.
_MOST_TIMED_WEIGHTS, _MOST_TIMED_RESULTS = 2**28, 2**26


class DenseProblem(NamedTuple):
    """What a kernel is picked by: `tokens` rows meet matrices that are stored alike, and have these `widths`."""

    tokens: int
    inputs: int
    widths: tuple[int, ...]
    dtype: str
    storage: Storage
    fp8_activations: bool = False

    @property
    def repays_unpacking(self) -> bool:
        """Whether so many tokens meet packed weights that unpacking them once, for cuBLAS, is likely to be fastest."""
        fits = sum(self.widths) * self.inputs <= _MOST_UNPACKED
        return self.storage.block is not None and not self.fp8_activations and self.tokens > _MANY_TOKENS and fits


class DenseMatmul(Kernel):
    """The interface of multiplying rows by matrices."""

    differentiable: ClassVar[bool] = False  # Whether JAX can differentiate `multiply` itself.

    def multiply(self, x: Float[Array, "tokens in"], weight: Matrix, dtype: np.dtype) -> Float[Array, "tokens out"]:
        """`x @ weight.T`, summed in float32 and returned as `dtype`."""
        raise NotImplementedError

    def multiply_each(self, x: Float[Array, "tokens in"], weights: Sequence[Matrix], dtype: np.dtype) -> list[Array]:
        return [self.multiply(x, weight, dtype) for weight in weights]

    def multiply_fp8(self, x: Array, weights: Sequence[Matrix], dtype: np.dtype, rounder: Permute) -> list[Array]:
        """`multiply_each` of `x`, rounded to FP8, with FP8 weights. Without FP8 tensor cores, it is widened again."""
        return self.multiply_each(expand(quantize_rows(x), x.dtype), weights, dtype)


class Xla(DenseMatmul):
    """XLA's own matmul, after any unpacking."""

    differentiable = True

    def multiply(self, x: Array, weight: Matrix, dtype: np.dtype) -> Array:
        if isinstance(weight, Packed) and not self.target.is_cpu and len(x) > _MANY_TOKENS:
            # The first barrier keeps XLA from unpacking every layer's weights at once, at the step's start. The second
            # keeps it from unpacking them again for each tile of tokens.
            x, words = jax.lax.optimization_barrier((x, weight.words))
            values = jax.lax.optimization_barrier(expand(dataclasses.replace(weight, words=words), x.dtype))
        else:
            values = expand(weight, x.dtype)
        return project(x, values, matvec=self.target.is_cpu and len(x) == 1).astype(dtype)


def linear(
    x: Float[Array, "tokens in"],
    weight: Matrix,
    kernels: Kernels,
    dtype: DTypeLike = jnp.float32,
    activations: str | None = None,
) -> Float[Array, "tokens out"]:
    """`x @ weight.T`, summed in float32 and returned as `dtype`. With `activations`, FP8 weights meet `x` in FP8."""
    return linears(x, [weight], kernels, dtype, activations)[0]


def linears(
    x: Float[Array, "tokens in"],
    weights: Sequence[Matrix],
    kernels: Kernels,
    dtype: DTypeLike = jnp.float32,
    activations: str | None = None,
) -> list[Float[Array, "tokens out"]]:
    """`linear` with each of several matrices. Those that are stored alike can share one launch."""
    results: dict[int, Array] = {}
    for storage in dict.fromkeys(map(Storage.of, weights)):
        alike = {i: weight for i, weight in enumerate(weights) if Storage.of(weight) == storage}
        if storage.reordered:
            for i, (weight, order) in zip(alike, map(without_order, alike.values()), strict=True):
                results[i] = linear(x.at[:, order].get(mode="clip", unique_indices=True), weight, kernels, dtype)
            continue
        widths, fp8 = tuple(weight.shape[0] for weight in alike.values()), activations == storage.format == "fp8"
        problem = DenseProblem(len(x), x.shape[1], widths, x.dtype.name, storage, fp8)
        kernel = kernels.pick(trial_for(problem), x.dtype, problem, workload_for(problem))
        rounder = permute.choose(kernels, x.dtype, "fp8") if fp8 else None
        results.update(zip(alike, multiply_each(kernel, jnp.dtype(dtype), x, [*alike.values()], rounder), strict=True))
    return [results[i] for i in range(len(weights))]


def multiply_each(
    kernel: DenseMatmul, dtype: np.dtype, x: Array, weights: list[Matrix], rounder: Permute | None = None
) -> list[Array]:
    """With a `rounder`, `x` is rounded to FP8."""
    if kernel.differentiable and not rounder:
        return kernel.multiply_each(x, weights, dtype)
    return _multiply(kernel, dtype, rounder, x, weights)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _multiply(kernel: DenseMatmul, dtype: np.dtype, rounder: Permute | None, x: Array, weights: list) -> list[Array]:
    return kernel.multiply_fp8(x, weights, dtype, rounder) if rounder else kernel.multiply_each(x, weights, dtype)


def _multiply_jvp(kernel: DenseMatmul, dtype: np.dtype, rounder: Any, primals: tuple, tangents: tuple) -> tuple:
    """XLA's own products, which JAX can transpose. Packed weights have no gradient, and rounding `x` changes none."""
    (x, weights), (x_change, weight_changes) = primals, tangents

    def change(y: Array, weight: Matrix, weight_change: Any) -> Array:
        terms = []
        if not isinstance(x_change, SymbolicZero):
            terms.append(project(x_change, expand(weight, x.dtype)))
        if not isinstance(weight_change, SymbolicZero | Packed):
            terms.append(project(x, weight_change))
        return functools.reduce(jnp.add, terms).astype(y.dtype) if terms else jnp.zeros_like(y)

    ys = _multiply(kernel, dtype, rounder, x, weights)
    return ys, list(map(change, ys, weights, weight_changes))


_multiply.defjvp(_multiply_jvp, symbolic_zeros=True)


def trial_for(problem: DenseProblem) -> Trial:
    widths = tuple(map(shortened, problem.widths))
    return _trial_of(problem._replace(tokens=64, inputs=shortened(problem.inputs), widths=widths))


@functools.cache
def _trial_of(problem: DenseProblem) -> Trial:
    return Trial("linear", _case_of(problem), functools.partial(_run_trial, problem), problem)


def _case_of(problem: DenseProblem) -> str:
    widths = "+".join(map(str, problem.widths))
    return f"{problem.storage}{'-by-fp8' * problem.fp8_activations}-{widths}x{problem.inputs}"


def workload_for(problem: DenseProblem) -> Workload:
    timed, case = size_class(problem.tokens), _case_of(problem)
    widths = tuple(min(width, _MOST_TIMED_WEIGHTS // problem.inputs // 128 * 128) for width in problem.widths)
    problem = problem._replace(tokens=min(timed, max(1, _MOST_TIMED_RESULTS // sum(widths))), widths=widths)
    rounder = permute.Xla() if problem.fp8_activations else None

    def weights(seed: Array) -> list[Matrix]:
        return [random_matrix(seed + width, (width, problem.inputs), problem.storage) for width in problem.widths]

    def inputs(seed: Array) -> Array:
        return small_numbers(seed, problem.dtype, problem.tokens, problem.inputs)

    def run(kernel: DenseMatmul, weights: list[Matrix], x: Array) -> list[Array]:
        return multiply_each(kernel, x.dtype, x, weights, rounder)

    return Workload("linear", case, timed, problem.dtype, problem, run, inputs, weights)


def _run_trial(problem: DenseProblem, kernel: DenseMatmul, dtype: np.dtype) -> list[Any]:
    weights = [random_matrix(width, (width, problem.inputs), problem.storage) for width in problem.widths]
    kernel, rounder = kernel.with_few_programs(), permute.Xla() if problem.fp8_activations else None

    @jax.jit
    def run(x: Array, weights: list[Matrix]) -> list[Any]:
        return [multiply_each(kernel, dtype, x[:tokens], weights, rounder) for tokens in _TRIAL_TOKENS]

    # FP8 holds these exactly, so no two kernels can round one differently.
    x = np.random.default_rng(0).integers(-7, 8, (max(_TRIAL_TOKENS), problem.inputs)) / 4
    return run(x.astype(dtype), weights)


def _typical(storage: Storage, fp8_activations: bool = False) -> Trial:
    return trial_for(DenseProblem(1, 1152, (256, 64), "bfloat16", storage, fp8_activations))


TRIALS = {
    "plain": _typical(Storage("bfloat16")),
    **{format: _typical(Storage.usual(format)) for format in ("fp8", "nvfp4", "int8")},
    "awq": _typical(AWQ),
    "fp8-by-fp8": _typical(Storage.usual("fp8"), fp8_activations=True),
}
