"""The experts' first-use trial: the settings that a problem gets, on a few experts that have the same blocks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels.activation import activation_named
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, GroupedProblem, Projection
from moe_jax.kernels.pairing import plan_tiles, take
from moe_jax.kernels.trust import Trial
from moe_jax.quant.packed import Matrix, Storage, random_packed
from moe_jax.quant.quantize import quantize_rows

OPERATION = "grouped_matmul"
_EXPERTS, _TOKENS = 4, 150
_EVERY_BLOCK = 768  # A multiple of every kernel's blocks.


def shortened(size: int) -> int:
    """A size that every block divides in the same way, and that still takes a pipeline round more than once."""
    return min(size, 2 * _EVERY_BLOCK + size % _EVERY_BLOCK)


def random_matrix(seed: Array | int, shape: tuple[int, ...], storage: Storage) -> Matrix:
    if storage.block is not None:
        return random_packed(jax.random.key(seed), shape, storage)
    return jax.random.normal(jax.random.key(seed), shape, storage.format) * shape[-1] ** -0.5


def trial_for(problem: GroupedProblem) -> Trial:
    inputs, outputs = shortened(problem.inputs), shortened(problem.outputs)
    few_experts = problem._replace(tokens=_TOKENS, top_k=2, held=_EXPERTS, slots=_EXPERTS)
    return _trial_of(few_experts._replace(inputs=inputs, outputs=outputs))


def case_of(problem: GroupedProblem) -> str:
    details = "-by-fp8" * problem.fp8_activations + "-biased" * problem.biased
    storages = "+".join(map(str, problem.storages)) if problem.up_and_down else problem.storage
    direction = f"backward{problem.gradient_rows}" if problem.gradient_rows else problem.activation
    return f"{storages}{details}-{problem.outputs}x{problem.inputs}-{direction}"


@functools.cache
def _trial_of(problem: GroupedProblem) -> Trial:
    return Trial(OPERATION, case_of(problem), functools.partial(_run, problem), problem, problem.dtype)


def _run(problem: GroupedProblem, kernel: GroupedMatmul, dtype: np.dtype) -> list[Any]:
    """Each matmul has inputs of its own, with NaN in the rows that hold no pair."""
    rng, hidden, width = np.random.default_rng(0), problem.inputs, problem.outputs
    # One expert gets more than the tallest tile, two get a few rows, and one gets none.
    ids = rng.permuted(np.repeat(np.array([[3, -1], [3, 0], [1, -1]], np.int32), [_TOKENS - 25, 20, 5], axis=0), axis=1)
    ids = rng.permutation(ids)
    kernel = kernel.with_few_programs()

    def draw(index: int, *shape: int) -> Projection:
        bias = jnp.asarray(rng.normal(0, 0.1, shape[:2]), dtype) if problem.biased else None
        return Projection(random_matrix(index, shape, problem.storages[index]), bias)

    @jax.jit
    def run(ids: Array, x: Array, inner: Array, gate: Projection, up: Projection, down: Projection) -> list[Any]:
        tiles = plan_tiles(ids, _EXPERTS, problem.gradient_rows or kernel.rows)
        wide, narrow = (take(tokens, tiles.pairing.token, np.nan) for tokens in (x, inner))
        first, gather = x if kernel.gathers else wide, kernel.gathers
        if problem.gradient_rows:
            rows = (
                kernel.input_gradient([narrow, narrow * 2], [gate, up], tiles),
                kernel.input_gradient([wide], [down], tiles),
            )
            return [
                [take(each, tiles.pairing.row) for each in rows],
                kernel.projection_gradient(first, narrow, gate, tiles, gather=gather),
                kernel.projection_gradient(narrow, wide, down, tiles, gather=False),
            ]

        def multiply(x: Array, *projections: Projection, **options: Any) -> Array:
            if problem.fp8_activations:
                return kernel.matmul_fp8(quantize_rows(x), projections, tiles, dtype=dtype, **options)
            return kernel.matmul(x, projections, tiles, **options)

        if kernel.joins([gate, up]):
            widened = multiply(first, gate, up, gather=gather, activation=problem.activation)
        else:
            parts = (multiply(first, one, gather=gather).astype(jnp.float32) for one in (gate, up))
            widened = activation_named(problem.activation)(*parts)
        return [take(each, tiles.pairing.row) for each in (widened, multiply(narrow, down, gather=False))]

    # FP8 holds these exactly, so no two kernels can round one differently.
    x, inner = ((rng.integers(-7, 8, (problem.tokens, size)) / 4).astype(dtype) for size in (hidden, width))
    gate, up = draw(0, _EXPERTS, width, hidden), draw(1, _EXPERTS, width, hidden)
    return run(ids, x, inner, gate, up, draw(2, _EXPERTS, hidden, width))


def _typical(storage: Storage, dtype: str = "bfloat16", down: Storage | None = None, **details: Any) -> Trial:
    others = (storage, down) if down else None
    return trial_for(GroupedProblem(1, 1, 1, 1, 640, 256, dtype, storage, up_and_down=others, **details))


# What GGUF's Q4_K and Q6_K become, and AWQ's integers.
Q4_K, Q6_K = Storage("int4", (1, 32), "float16", "float16"), Storage("int6", (1, 16), "float16")
AWQ = Storage("int4", (1, 128), "float16", "uint8")
_FP8 = Storage.usual("fp8")

# `down` has a kernel of its own anyway, so it tries a second storage for nothing.
TRIALS = {
    "plain": _typical(Storage("bfloat16")),
    "mixed": _typical(Storage("float32")),
    "float32": _typical(Storage("float32"), "float32", biased=True),
    "fp8": _typical(_FP8, down=Storage("fp8", (32, 32))),
    "mxfp4": _typical(Storage.usual("mxfp4"), down=Storage.usual("iq4"), biased=True),
    "nvfp4": _typical(Storage.usual("nvfp4"), down=Storage("fp8", (1, 32), "bfloat16")),
    "int4": _typical(Storage.usual("int4"), down=Storage.usual("int5")),
    "q4_k_m": _typical(Q4_K, down=Q6_K),
    "fp8-by-fp8": _typical(_FP8, down=Storage("fp8", (1, 256)), fp8_activations=True),
    "plain-backward": _typical(Storage("bfloat16"), biased=True, gradient_rows=128),
    "mixed-backward": _typical(Storage("float32"), gradient_rows=64),
    "packed-backward": _typical(Q4_K, down=Q6_K, gradient_rows=32),
}
