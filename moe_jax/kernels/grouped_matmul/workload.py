"""What the experts' kernels are timed on: one rank's experts at their real widths, under made-up routes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, GroupedProblem, Projection
from moe_jax.kernels.grouped_matmul.trial import OPERATION, case_of, random_matrix
from moe_jax.kernels.pairing import Tiles, plan_tiles, take
from moe_jax.kernels.timing import Workload, normal, size_class, small_numbers
from moe_jax.quant.quantize import quantize_rows

ROUTINGS = ("random", "balanced")
# The model may have filled the device, so a rank with more bytes of experts is timed with fewer of them. The gradients
# have work for the whole GPU even with few, and their results are as large as the weights.
_MOST_BYTES, _MOST_BYTES_FOR_GRADIENTS = 9 * 2**27, 2**28  # The first just holds a layer of Qwen3-30B-A3B.


def made_up_ids(seed: Array | int, problem: GroupedProblem, routing: str = "random") -> Int[Array, "tokens k"]:
    """Each token's `top_k` different slots, with -1 for those beyond the `held` ones."""
    if routing == "random":
        ids = jax.lax.top_k(normal(seed, jnp.float32, problem.tokens, problem.slots), problem.top_k)[1]
    else:
        ids = jnp.arange(problem.tokens * problem.top_k).reshape(-1, problem.top_k) % problem.slots
    # Few tokens may all miss this rank, so the slots are renumbered from one that the first token has chosen.
    ids = (ids - ids[0, 0] + seed % problem.held) % problem.slots
    return jnp.where(ids < problem.held, ids, -1)


def in_its_class(problem: GroupedProblem) -> GroupedProblem:
    return problem._replace(tokens=size_class(problem.tokens))


def forward_workload(problem: GroupedProblem, mlp: Callable[..., Array], routing: str = "random") -> Workload:
    """`mlp(kernel, x, ids, shares, projections)` is timed: the whole of it, since kernels differ in what they need."""
    fewer = _within(problem, _MOST_BYTES)

    def inputs(seed: Array) -> tuple[Any, Array, Array]:
        x, ids = small_numbers(seed, problem.dtype, problem.tokens, problem.inputs), made_up_ids(seed, fewer, routing)
        return quantize_rows(x) if problem.fp8_activations else x, ids, jnp.ones(ids.shape, jnp.float32)

    return _workload(problem, fewer, lambda kernel, projections, inputs: mlp(kernel, *inputs, projections), inputs)


def gradient_workload(problem: GroupedProblem) -> Workload:
    """Both gradients of one projection. The others' are the same kernels, on as many weights."""
    fewer = _within(problem, _MOST_BYTES_FOR_GRADIENTS)

    def inputs(seed: Array) -> tuple[Tiles, Array, Array]:
        assert problem.gradient_rows
        tiles = plan_tiles(made_up_ids(seed, fewer), fewer.held, problem.gradient_rows)
        x, grad = (normal(seed, problem.dtype, tiles.total_rows, size) for size in (problem.inputs, problem.outputs))
        return tiles, x, grad

    def run(kernel: GroupedMatmul, projections: list[Projection], inputs: tuple[Tiles, Array, Array]) -> list[Any]:
        (tiles, x, grad), gate = inputs, projections[0]
        of_rows = take(kernel.input_gradient([grad], [gate], tiles), tiles.pairing.row.max(1))
        return [of_rows, kernel.projection_gradient(x, grad, gate, tiles, gather=False)]

    return _workload(problem, fewer, run, inputs)


def _within(problem: GroupedProblem, most_bytes: int) -> GroupedProblem:
    each = problem.inputs * problem.outputs * sum(storage.bits for storage in problem.storages) / 8
    return problem._replace(held=min(problem.held, math.ceil(most_bytes / each)))


def _workload(
    problem: GroupedProblem, fewer: GroupedProblem, run: Callable[..., Any], inputs: Callable[[Array], Any]
) -> Workload:
    def weights(seed: Array) -> list[Projection]:
        shapes = [(fewer.held, problem.outputs, problem.inputs)] * 2 + [(fewer.held, problem.inputs, problem.outputs)]
        biases = [
            normal(i, problem.dtype, *shape[:2]) / 8 if problem.biased else None for i, shape in enumerate(shapes)
        ]
        matrices = [random_matrix(3 * seed + i, shape, problem.storages[i]) for i, shape in enumerate(shapes)]
        return list(map(Projection, matrices, biases))

    case = f"{case_of(problem)}-top{problem.top_k}-{problem.held}of{problem.slots}"
    precision = "float8_e4m3fn" if problem.fp8_activations else None
    return Workload(OPERATION, case, problem.tokens, problem.dtype, problem, run, inputs, weights, precision)
