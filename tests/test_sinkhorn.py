"""Sinkhorn's iteration, against NumPy."""

import jax
import numpy as np
import pytest

from moe_jax.kernels.sinkhorn import SinkhornProblem
from tests.helpers import assert_close, kernels_of


@pytest.mark.parametrize("kernel", kernels_of("sinkhorn"))
@pytest.mark.parametrize("problem", [SinkhornProblem(4, 20, 1e-6), SinkhornProblem(3, 2, 1e-2)], ids=str)
def test_it_divides_columns_and_rows_in_turn(kernel, problem):
    logits = np.float32(3 * np.random.default_rng(0).normal(size=(37, problem.size, problem.size)))
    wanted = np.exp(np.float64(logits))
    wanted = wanted / wanted.sum(2, keepdims=True) + problem.eps
    for axis in [1, *[2, 1] * (problem.rounds - 1)]:
        wanted /= wanted.sum(axis, keepdims=True) + problem.eps
    assert_close(jax.jit(kernel.balance, static_argnums=1)(logits, problem), wanted)
