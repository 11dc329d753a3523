"""Multiply each row by its own expert's weights, doing work only for the rows that exist."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.kernels import tuned
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import ACTIVATIONS
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, Problem
from moe_jax.kernels.grouped_matmul.mlp import expert_mlp
from moe_jax.kernels.grouped_matmul.tiles import Projection
from moe_jax.kernels.table import kernel_class
from moe_jax.kernels.trust import Trial
from moe_jax.quant.packed import FORMATS, Matrix, Storage, random_packed

__all__ = ["GroupedMatmul", "Problem", "Projection", "choose", "expert_mlp", "problem_of"]

OPERATION = "grouped_matmul"


def problem_of(weight: Matrix, tokens: int, top_k: int, slots: int, dtype: DTypeLike) -> Problem:
    held, outputs, inputs = weight.shape
    return Problem(tokens, top_k, held, slots, inputs, outputs, jnp.dtype(dtype).name, Storage.of(weight))


def trial_for(problem: Problem) -> Trial:
    return TRIALS[problem.storage.packed_format]


def choose(problem: Problem, kernels: Kernels, layout: str) -> GroupedMatmul:
    """The tuned kernel, if there is one and it may still be used, or else the default."""
    default = kernels.pick(trial_for(problem), problem.dtype, problem)
    found = find_tuned(problem, kernels, layout)
    return default if not found or kernels.fault(found.backend, trial_for(problem), problem.dtype, problem) else found


def tuning_key(problem: Problem, kernels: Kernels, layout: str) -> dict[str, Any]:
    """Token counts share a key from one power of two up to the next."""
    bucket = problem._replace(tokens=1 << problem.tokens.bit_length() - 1)
    machine = {"device": kernels.device.device_kind, "choice": kernels.choice, "kernels": str(kernels)}
    return bucket._asdict() | machine | {"layout": layout}


def find_tuned(problem: Problem, kernels: Kernels, layout: str) -> GroupedMatmul | None:
    found = tuned.find(tuning_key(problem, kernels, layout), kernels.spans_hosts)
    return kernel_class(OPERATION, found["backend"])(**found["settings"]) if found else None


def store_tuned(problem: Problem, kernels: Kernels, layout: str, kernel: GroupedMatmul) -> None:
    entry = {"backend": kernel.backend, "settings": dataclasses.asdict(kernel)}
    tuned.store(tuning_key(problem, kernels, layout), entry, kernels.spans_hosts)


def _trial(format: str | None, kernel: type[GroupedMatmul], dtype: np.dtype, device: jax.Device) -> list[Any]:
    """The settings for a decoding step, and those for a long prompt with their gradients."""
    rng = np.random.default_rng(0)
    experts, hidden, width = 4, 1088, 192  # Several steps of the pipeline, and a ragged edge on both sides.
    x, shares = rng.normal(size=(150, hidden)).astype(dtype), rng.random((150, 2), np.float32)
    ids = rng.permuted(np.tile(np.array([-1, 0, 1, 3], np.int32), (len(x), 1)), axis=1)[:, :2]

    def draw(outputs: int, inputs: int) -> Projection:
        weight, bias = (jnp.asarray(rng.normal(0, 0.03, (experts, outputs, *rest)), dtype) for rest in ([inputs], []))
        return Projection(random_packed(jax.random.key(outputs), weight.shape, format) if format else weight, bias)

    @jax.jit
    def run(x: Array, ids: Array, shares: Array, mlp: list[Projection]) -> list[Any]:
        def with_settings_for(tokens: int, x: Array, mlp: list[Projection]) -> Array:
            settings = kernel.default(problem_of(mlp[0].weight, tokens, 2, experts, dtype), device)
            return expert_mlp(settings, ACTIVATIONS["silu"], x, ids, shares, mlp)

        y, pull_back = jax.vjp(functools.partial(with_settings_for, len(x)), x, mlp)
        grad_x, grads = pull_back(x)
        return [with_settings_for(8, x, mlp), y, grad_x, [p.bias if format else p for p in grads]]

    return run(x, ids, shares, [draw(width, hidden), draw(width, hidden), draw(hidden, width)])


TRIALS = {format: Trial(OPERATION, format or "plain", functools.partial(_trial, format)) for format in (None, *FORMATS)}
