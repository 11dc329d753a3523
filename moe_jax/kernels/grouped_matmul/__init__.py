"""Multiply each row by its own expert's weights, doing work only for the rows that exist."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.errors import MoEJaxError
from moe_jax.kernels import tuned
from moe_jax.kernels.backend import Backend, Kernels
from moe_jax.kernels.dense import project
from moe_jax.kernels.grouped_matmul.choice import Choice, Problem, default_choice, mosaic_obstacle, with_rows
from moe_jax.kernels.grouped_matmul.dispatch import Mode, gated_mlp, matmul
from moe_jax.kernels.grouped_matmul.tiles import Projection, one_expert_tiles
from moe_jax.kernels.trust import Trial
from moe_jax.quant.packed import FORMATS, Matrix, Packed, expand, random_packed

__all__ = ["Choice", "Mode", "Problem", "Projection", "choose", "gated_mlp", "linear", "problem_of"]


def problem_of(weight: Matrix, tokens: int, top_k: int, slots: int, dtype: DTypeLike) -> Problem:
    held, outputs, inputs = weight.shape
    storage = "{} {}x{}".format(weight.format, *weight.block) if isinstance(weight, Packed) else weight.dtype.name
    return Problem(tokens, top_k, held, slots, inputs, outputs, jnp.dtype(dtype).name, storage)


def trial_for(problem: Problem) -> Trial:
    return TRIALS[problem.storage.split()[0] if problem.packed else None]


def backend_for(problem: Problem, kernels: Kernels) -> Backend:
    if kernels.choice == "mosaic" and (obstacle := mosaic_obstacle(problem)):
        raise MoEJaxError(f"kernels='mosaic' cannot run: {obstacle}. Use 'auto' or 'pallas'.")
    return kernels.backend(trial_for(problem), problem.dtype, "mosaic")


def tuning_key(problem: Problem, kernels: Kernels, layout: str) -> dict[str, Any]:
    """Token counts share a key from one power of two up to the next."""
    bucket = problem._replace(tokens=1 << problem.tokens.bit_length() - 1)
    return bucket._asdict() | {"device": kernels.device.device_kind, "kernels": kernels.choice, "layout": layout}


def choose(problem: Problem, kernels: Kernels, layout: str) -> Choice:
    """The tuned choice, if there is one and its backend is still trusted, or else the default."""
    backend = backend_for(problem, kernels)
    if found := tuned.find(tuning_key(problem, kernels, layout)):
        choice = Choice(**found)
        if choice.backend in ("xla", backend) or not kernels.fault(choice.backend, trial_for(problem), problem.dtype):
            return choice
    return default_choice(problem, backend, kernels)


def linear(x: Float[Array, "tokens in"], weight: Matrix, kernels: Kernels) -> Float[Array, "tokens out"]:
    """`x @ weight.T` for one matrix, as float32. On a GPU a packed matrix is run as a single expert."""
    if isinstance(weight, Packed):
        problem = problem_of(weight[None], len(x), 1, 1, x.dtype)
        problem = problem._replace(inputs=problem.outputs)  # There is no second matmul, whose outputs would be fewer.
        if (choice := default_choice(problem, backend_for(problem, kernels), kernels)).backend != "xla":
            out = matmul(
                Mode(choice, False, gather=True), x, (Projection(weight[None]),), one_expert_tiles(len(x), choice.rows)
            )
            return out[: len(x)].astype(jnp.float32)
    return project(x, expand(weight, x.dtype), matvec=kernels.on_cpu and len(x) == 1)


def _trial(format: str | None, backend: Backend, dtype: np.dtype) -> list[Any]:
    """The short tiles with a split, and the tall ones with their gradients."""
    rng = np.random.default_rng(0)
    experts, hidden, width = 4, 1088, 192  # Several steps of the pipeline, and a ragged edge on both sides.
    x, shares = rng.normal(size=(150, hidden)).astype(dtype), rng.random((150, 2), np.float32)
    ids = rng.permuted(np.tile(np.array([-1, 0, 1, 3], np.int32), (len(x), 1)), axis=1)[:, :2]

    def draw(outputs: int, inputs: int) -> Projection:
        weight, bias = (jnp.asarray(rng.normal(0, 0.03, (experts, outputs, *rest)), dtype) for rest in ([inputs], []))
        return Projection(random_packed(jax.random.key(outputs), weight.shape, format) if format else weight, bias)

    @jax.jit
    def run(x: Array, ids: Array, shares: Array, mlp: list[Projection]) -> list[Any]:
        problem = problem_of(mlp[0].weight, len(x), 2, experts, dtype)
        short, tall = (
            Mode(with_rows(problem, backend, rows), False, True, "silu")
            for rows in (16, 32 if dtype == jnp.float32 else 128)
        )
        y, pull_back = jax.vjp(lambda x, mlp: gated_mlp(tall, x, ids, shares, mlp), x, mlp)
        grad_x, grads = pull_back(x)
        return [gated_mlp(short, x, ids, shares, mlp), y, grad_x, [p.bias if format else p for p in grads]]

    return run(x, ids, shares, [draw(width, hidden), draw(width, hidden), draw(hidden, width)])


TRIALS = {
    format: Trial(f"grouped_matmul_{format or 'plain'}", functools.partial(_trial, format))
    for format in (None, *FORMATS)
}
