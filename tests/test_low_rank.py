"""The experts' LoRA adapters in the grouped matmul, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.grouped_matmul import LowRank, Projection, choose, expert_mlp, problem_of
from moe_jax.kernels.pairing import plan_tiles, take
from tests import oracle
from tests.helpers import assert_close, backends_of, extra, kernels, kernels_of

every_kernel = pytest.mark.parametrize("kernel", kernels_of("low_rank"))
EXPERTS = 4


def routes(tokens):
    """Expert 2 gets no token, and some tokens have no expert."""
    return np.random.default_rng(0).permuted(np.tile(np.int32([-1, -1, 0, 1, 3]), (tokens, 1)), axis=1)[:, :2]


@every_kernel
@pytest.mark.parametrize(
    ("tokens", "rows", "rank", "dtype"),
    [(21, 8, 3, "float32"), extra(5, 1, 40, "float32"), extra(300, 96, 8, "bfloat16")],
)
def test_each_row_meets_its_own_experts_factors(kernel, tokens, rows, rank, dtype):
    rng, ids, kernel = np.random.default_rng(1), routes(tokens), kernel.with_few_programs()
    x, a = (rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in ((tokens, 40), (EXPERTS, rank, 40)))

    @jax.jit
    def run(x, a):
        tiles = plan_tiles(ids, EXPERTS, rows)
        narrow, spread = kernel.matmul(x, a, tiles, gather=True), take(x, tiles.pairing.token, np.nan)
        by_row = narrow, kernel.matmul(narrow, a.mT, tiles, onto=spread)
        sums = kernel.factor_gradient(x, narrow, EXPERTS, tiles, gather=True)
        return *(take(each, tiles.pairing.row) for each in by_row), sums

    chosen, wide_x, wide_a = np.float64(ids[..., None] == np.arange(EXPERTS)), np.float64(x), np.float64(a)
    narrow = np.einsum("tke,eri,ti->tkr", chosen, wide_a, wide_x)
    wide = np.einsum("tke,eri,tkr->tki", chosen, wide_a, narrow) + np.einsum("tke,ti->tki", chosen, wide_x)
    wanted = narrow, wide, np.einsum("tke,tkr,ti->eri", chosen, narrow, wide_x)
    for found, values in zip(run(x, a), wanted, strict=True):
        assert_close(found, values, 1e-5 if dtype == "float32" else 1e-2)


@every_kernel
def test_only_occupied_tiles_are_computed(kernel):
    """The later tiles are given pairs too, so a kernel that ran them would add their products."""
    tiles = dataclasses.replace(plan_tiles(jnp.full((100, 1), 3), EXPERTS, 16), occupied=jnp.int32(3))
    ones, kernel = jnp.ones((tiles.total_rows, 8)), kernel.with_few_programs()
    out = kernel.matmul(ones, jnp.ones((EXPERTS, 8, 8)), tiles, onto=ones)
    np.testing.assert_array_equal(out[:, 0], np.where(np.arange(len(out)) < 48, 9, 1))
    np.testing.assert_array_equal(kernel.factor_gradient(ones, ones, EXPERTS, tiles)[:, 0, 0], [0, 0, 0, 48])


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends_of("low_rank"))
@pytest.mark.parametrize("activation", ["silu", extra("relu2")])
def test_the_mlp_and_its_gradients_are_those_of_the_merged_weights(backend, activation):
    rng, ids, names = np.random.default_rng(1), routes(21), ("gate", "up", "down")[activation == "relu2" :]
    shapes = {"x": (21, 20), "shares": ids.shape}
    for name in names:
        outputs, inputs = (20, 24) if name == "down" else (24, 20)
        shapes |= {
            name: (EXPERTS, outputs, inputs),
            f"{name}.a": (EXPERTS, 3, inputs),
            f"{name}.b": (EXPERTS, outputs, 3),
        }
    values, pull = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}, rng.normal(size=(21, 20))

    def ours(v):
        problem = problem_of(v["up"], *ids.shape, EXPERTS, np.float32, activation=activation)
        mlp = [None, *(Projection(v[name]) for name in names)][-3:]
        adapters = [None, *(LowRank(v[f"{name}.a"], v[f"{name}.b"], 1.5) for name in names)][-3:]
        return (
            expert_mlp(choose(problem, kernels(backend), "single"), v["x"], ids, v["shares"], mlp, adapters) * pull
        ).sum()

    def wanted(v):
        *first, down = ((v[name] + 1.5 * v[f"{name}.b"] @ v[f"{name}.a"])[ids] for name in names)
        gate, up = (np.einsum("tkoi,ti->tko", first[i], v["x"]) for i in (0, -1))
        inner = np.maximum(up, 0) ** 2 if activation == "relu2" else oracle.activate(activation, gate, up)
        return np.einsum("tkoi,tki,tk,to->", down, inner, v["shares"] * (ids >= 0), pull)

    total, gradients = jax.jit(jax.value_and_grad(ours))(jax.tree.map(np.float32, values))
    assert_close(total, wanted(values), 1e-4)
    oracle.check_gradients(wanted, values, gradients)
