"""The experts' first-use trial: the settings that a problem gets, on a few experts that have the same blocks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels.dense import ACTIVATIONS
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, Problem
from moe_jax.kernels.grouped_matmul.mlp import expert_mlp
from moe_jax.kernels.grouped_matmul.tiles import Projection
from moe_jax.kernels.pairing import take
from moe_jax.kernels.trust import Trial
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.packed import FORMATS, Matrix, Storage, expand, random_packed

OPERATION = "grouped_matmul"
_EXPERTS, _TOKENS = 4, 300  # Three of the experts get more than the tallest tile.
_EVERY_BLOCK = 768  # A multiple of every kernel's blocks.


def shortened(size: int) -> int:
    """A size that every block divides in the same way, and that still takes a pipeline round more than once."""
    return min(size, 2 * _EVERY_BLOCK + size % _EVERY_BLOCK)


def random_matrix(seed: int, shape: tuple[int, ...], storage: Storage) -> Matrix:
    if storage.block is not None:
        return random_packed(jax.random.key(seed), shape, storage.format, storage.block)
    return jax.random.normal(jax.random.key(seed), shape, storage.format) * shape[-1] ** -0.5


def trial_for(problem: Problem) -> Trial:
    sizes = {"inputs": shortened(problem.inputs), "outputs": shortened(problem.outputs)}
    return _trial_of(problem._replace(tokens=_TOKENS, top_k=2, held=_EXPERTS, slots=_EXPERTS, **sizes))


@functools.cache
def _trial_of(problem: Problem) -> Trial:
    details = "-by-fp8" * problem.fp8_activations + "-biased" * problem.biased
    case = f"{problem.storage}{details}-{problem.outputs}x{problem.inputs}"
    return Trial(OPERATION, case, functools.partial(_run, problem), problem, problem.dtype)


def _run(problem: Problem, kernel: GroupedMatmul, dtype: np.dtype, device: jax.Device) -> list[Any]:
    rng, hidden, width = np.random.default_rng(0), problem.inputs, problem.outputs
    # FP8 holds these exactly, so no two kernels can round one differently.
    x, shares = (rng.integers(-7, 8, (_TOKENS, hidden)) / 4).astype(dtype), rng.random((_TOKENS, 2), np.float32)
    ids = rng.permuted(np.tile(np.int32([-1, 0, 1, 3]), (_TOKENS, 1)), axis=1)[:, :2]
    mlp = [
        Projection(
            random_matrix(seed, shape, problem.storage),
            rng.normal(0, 0.1, shape[:2]).astype(dtype) if problem.biased else None,
        )
        for seed, shape in enumerate([(_EXPERTS, width, hidden)] * 2 + [(_EXPERTS, hidden, width)])
    ]

    def forward(x: Array, shares: Array, mlp: list[Projection]) -> Array:
        return expert_mlp(kernel, ACTIVATIONS["silu"], x, jnp.asarray(ids), shares, mlp)

    def with_gradients(x: Array, shares: Array, mlp: list[Projection]) -> list[Any]:
        grad_x, grad_shares, grads = jax.vjp(forward, x, shares, mlp)[1](x)
        return [forward(x, shares, mlp), grad_x, grad_shares, [p.bias if problem.packed else p for p in grads]]

    def in_fp8(x: Array, shares: Array, mlp: list[Projection]) -> list[Any]:
        tiles = kernel.sort(jnp.asarray(ids), _EXPERTS)
        multiply = functools.partial(kernel.matmul_fp8, tiles=tiles, dtype=dtype)
        inner = multiply(quantize_rows(x), mlp[:2], gather=True, activation=ACTIVATIONS["silu"])
        rounded = kernel.quantize(take(jnp.resize(x, (_TOKENS, width)), tiles.pairing.token), tiles)
        results = inner, expand(rounded, dtype), multiply(rounded, mlp[2:], gather=False)
        return [take(rows, tiles.pairing.row) for rows in results]

    return jax.jit(in_fp8 if problem.fp8_activations else with_gradients)(x, shares, mlp)


def _typical(storage: Storage, dtype: str = "bfloat16", **details: bool) -> Trial:
    return trial_for(Problem(1, 1, 1, 1, 1152, 384, dtype, storage, **details))


TRIALS = {
    "plain": _typical(Storage("bfloat16")),
    "mixed": _typical(Storage("float32")),
    "float32": _typical(Storage("float32"), "float32", biased=True),
    **{name: _typical(Storage(name, format.block), biased=name == "mxfp4") for name, format in FORMATS.items()},
    "fp8-by-fp8": _typical(Storage("fp8", FORMATS["fp8"].block), fp8_activations=True),
}
