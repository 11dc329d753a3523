"""The grouped matmul and the steps around it, on every backend."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moe_jax.kernels.grouped_matmul import Projection, expert_mlp, problem_of
from moe_jax.kernels.grouped_matmul.trial import random_matrix
from moe_jax.kernels.pairing import plan_tiles, take
from moe_jax.quant.packed import Packed, Storage
from tests import oracle
from tests.helpers import STORAGES, assert_close, extra, gathered_matmul, kernel_of, kernels_of, with_its_backend
from tests.kernel_checks import matmul_example, matmul_reference

every_kernel = pytest.mark.parametrize("kernel", kernels_of("grouped_matmul"))


def run(values, ids, rows, activation, kernel):
    tiles = plan_tiles(ids, 4, rows)
    projections = [Projection(values[f"w{i}"], values[f"b{i}"]) for i in range(2 if activation else 1)]
    out = gathered_matmul(values["x"], projections, tiles, kernel, activation)
    return take(out, tiles.pairing.row)


@every_kernel
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "rows", "activation", "dtype"),
    [
        (1, 8, 8, 1, None, "float32"),
        (45, 50, 70, 16, "silu", "float32"),
        (45, 50, 70, 32, "gelu_tanh", "float32"),
        (9, 2880, 90, 16, "clamped_swiglu", "bfloat16"),
        (150, 90, 2880, 64, None, "bfloat16"),
        (300, 130, 70, 128, "silu", "float16"),
        (5, 33, 1, 16, "silu", "bfloat16"),
        (450, 1, 33, 32, None, "float32"),
        (70, 384, 128, 64, "silu", "bfloat16"),
    ],
)
def test_each_row_meets_its_own_expert(kernel, tokens, inputs, outputs, rows, activation, dtype):
    values, ids = matmul_example(tokens, inputs, outputs, jnp.dtype(dtype))
    out = jax.jit(run, static_argnums=(2, 3, 4))(values, ids, rows, activation, kernel)
    assert out.dtype == dtype
    wanted = matmul_reference(jax.tree.map(np.float64, values), ids, activation)
    assert_close(out, wanted, 1e-5 if dtype == "float32" else 5e-3)


@every_kernel
@pytest.mark.parametrize("activation", [None, "clamped_swiglu", extra("gelu_tanh")])
def test_gradients_match_the_oracle(kernel, activation):
    values, ids = matmul_example(37, 20, 24, np.float32)
    pull = np.random.default_rng(1).normal(size=(37, 2, 24))
    gradients = jax.jit(jax.grad(lambda v: (run(v, ids, 16, activation, kernel) * pull).sum()))(values)
    wide = jax.tree.map(np.float64, values)
    oracle.check_gradients(lambda v: (matmul_reference(v, ids, activation) * pull).sum(), wide, gradients)


@pytest.mark.parametrize(
    ("gate", "up"),
    [
        (STORAGES["Q5_K"], STORAGES["awq"]),
        (Storage("int6", (1, 48), "float16"), Storage("fp8", (8, 200))),
        extra(STORAGES["IQ4_XS"], Storage("float32")),
        extra(STORAGES["int8-channel"], STORAGES["fp8-32x32"]),
    ],
    ids=str,
)
def test_triton_takes_the_gradient_through_a_gate_and_an_up_that_are_stored_differently(gate, up):
    weights, rng = [random_matrix(i, (2, 40, 160), one) for i, one in enumerate((gate, up))], np.random.default_rng(0)
    x, ids = rng.normal(size=(5, 160)).astype(np.float32), np.int32([[0], [1], [1], [0], [1]])
    values = [(oracle.unpack(one) if isinstance(one, Packed) else np.float64(one))[ids[:, 0]] for one in weights]

    def loss(x):
        tiles, kernel = plan_tiles(ids, 2, 16), kernel_of("grouped_matmul", "triton")
        return take(gathered_matmul(x, list(map(Projection, weights)), tiles, kernel, "silu"), tiles.pairing.row).sum()

    def wanted(inputs):
        return oracle.activate("silu", *(np.einsum("toi,ti->to", one, inputs["x"]) for one in values)).sum()

    total, gradient = jax.jit(jax.value_and_grad(loss))(x)
    assert_close(total, wanted({"x": x}), 1e-4)
    oracle.check_gradients(wanted, {"x": np.float64(x)}, {"x": gradient})


@every_kernel
def test_unwritten_rows_stay_out_of_the_gradients(kernel):
    tiles = plan_tiles(jnp.array([0] * 5 + [2] * 3 + [-1] * 8)[:, None], 4, 16)
    x = jnp.where(tiles.pairing.pair[:, None] >= 0, jnp.ones((1, 6)), jnp.nan)
    _, pull_back = jax.vjp(
        lambda x, w: gathered_matmul(x, [Projection(w)], tiles, kernel, gather=False), x, jnp.ones((4, 6, 6))
    )
    grad_x, grad_w = pull_back(x)
    np.testing.assert_array_equal(grad_w, np.broadcast_to(np.array([5, 0, 3, 0])[:, None, None], (4, 6, 6)))
    np.testing.assert_array_equal(grad_x[tiles.pairing.pair >= 0], np.full((8, 6), 6))


@every_kernel
def test_only_occupied_tiles_are_computed(kernel):
    """The later tiles are given pairs too, so a kernel that ran them would leave their products."""
    tiles = dataclasses.replace(plan_tiles(jnp.full((100, 1), 3), 4, 16), occupied=jnp.int32(2))
    value = float(np.random.default_rng().integers(1, 2**20))  # No earlier buffer holds this.
    out = gathered_matmul(jnp.full((100, 8), value), [Projection(jnp.ones((4, 8, 8)))], tiles, kernel)
    assert (out[:32] == 8 * value).all()
    assert not (out[32:100] == 8 * value).any()


@every_kernel
@pytest.mark.parametrize("routed", [True, False])
def test_the_mlp_sums_each_tokens_experts_and_gives_zeros_for_none(kernel, routed):
    values, ids = matmul_example(21, 37, 19, np.float32)
    ids, rng = ids if routed else np.full_like(ids, -1), np.random.default_rng(1)
    down, shares = rng.normal(size=(4, 37, 19)).astype(np.float32), rng.random(ids.shape, np.float32)
    chosen, first = with_its_backend(kernel, problem_of(down, 21, 2, 4, np.float32)), [values["w0"], values["w1"]]
    projections = [Projection(weight) for weight in (*first, down)]
    out = jax.jit(expert_mlp, static_argnums=0)(chosen, values["x"], ids, shares, projections)
    inner = oracle.activate("silu", *(np.einsum("tkoi,ti->tko", np.float64(one[ids]), values["x"]) for one in first))
    assert_close(out, np.einsum("tkio,tko,tk->ti", down[ids], inner, shares * (ids >= 0)))


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_the_buffer_holds_every_routing_of_five_tokens(rows):
    choices = [(0, 1), (2, 0), (1, 2), (1, -1), (-1, -1)]
    ids = np.array(list(itertools.product(choices, repeat=5)), np.int32)
    tiles = jax.device_get(jax.jit(jax.vmap(lambda ids: plan_tiles(ids, 3, rows)))(ids))
    case, token, choice = np.nonzero(ids >= 0)
    row = tiles.pairing.row[case, token, choice]
    np.testing.assert_array_equal(tiles.pairing.pair[case, row], token * 2 + choice)
    np.testing.assert_array_equal(tiles.expert[case, row // rows], ids[ids >= 0])
    assert (row // rows < tiles.occupied[case]).all()
    assert (tiles.pairing.pair >= 0).sum() == len(row)


@pytest.mark.parametrize(
    ("backend", "tokens", "rows", "blocks"),
    [
        ("triton", 20, 16, {"split": 4}),
        ("xla", 45, 4, {"run": 3}),
        ("xla", 200, 32, {"run": 8}),
        ("xla", 45, 4, {"run": 3, "widen": True}),
        ("xla", 1, 1, {"run": 0}),
    ],
)
def test_splits_and_runs_change_nothing(backend, tokens, rows, blocks):
    values, ids = matmul_example(tokens, 1600, 24, np.float32)
    kernel = kernel_of("grouped_matmul", backend, **blocks)
    out = jax.jit(lambda values: run(values, ids, rows, "silu", kernel))(values)
    assert_close(out, matmul_reference(jax.tree.map(np.float64, values), ids, "silu"))


@pytest.mark.parametrize("kernel", kernels_of("permute"))
@pytest.mark.parametrize(("tokens", "experts", "share"), [(1, 5, 1), (90, 5, 0.7), (40, 70, 1), (9, 3, 0)])
def test_the_sort_is_stable(kernel, tokens, experts, share):
    rng = np.random.default_rng(0)
    ids = np.where(rng.random((tokens, 3)) < share, rng.random((tokens, experts)).argsort(1)[:, :3], -1).astype(
        np.int32
    )
    tiles = jax.jit(kernel.sort, static_argnums=(1, 2))(ids, experts, 16)
    groups = [np.flatnonzero(ids == expert) for expert in range(experts)]
    pairs = np.concatenate([np.pad(group, (0, -len(group) % 16), constant_values=-1) for group in groups])
    assert tiles.pairing.pair.tolist() == pairs.tolist() + [-1] * (tiles.total_rows - len(pairs))
    assert tiles.expert[: tiles.occupied].tolist() == ids.ravel()[pairs[::16]].tolist()
    assert tiles.pairing.row.ravel().tolist() == [
        pairs.tolist().index(i) if e >= 0 else -1 for i, e in enumerate(ids.flat)
    ]


ACTIVATIONS = {name: functools.partial(oracle.activate, name) for name in ("silu", "gelu_tanh", "clamped_swiglu")} | {
    "silu:1.5": lambda gate, up: oracle.activate("silu", np.minimum(gate, 1.5), up.clip(-1.5, 1.5)),
    "situ:4": lambda gate, up: 4 * np.tanh(gate / 4) * oracle.sigmoid(gate) * up,
    "situ:4:2.5": lambda gate, up: 4 * np.tanh(gate / 4) * oracle.sigmoid(gate) * 2.5 * np.tanh(up / 2.5),
    "relu2": lambda gate, up: np.maximum(gate, 0) * up,
}


@pytest.mark.parametrize("kernel", [one for one in kernels_of("permute") if not one.id.startswith("triton")])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 4e-3), ("float16", 5e-4)])
def test_activations_have_the_slopes_of_their_formulas(kernel, dtype, tolerance):
    """Some inputs are at a limit, where a central difference gives half the slope, as JAX does."""
    tiles = plan_tiles(np.int32([[0], [-1], [1], [1]]), 2, 8)
    given = np.random.default_rng(0).integers(-17, 18, (3, tiles.total_rows, 75)) / 2
    gate, up, grad = given[:, np.asarray(tiles.pairing.pair) >= 0]

    def run(name, gate, up, grad):
        return kernel.activate(name, gate, up, tiles), *kernel.activate_gradient(name, gate, up, tiles, grad)

    found = jax.jit(lambda *arrays: {name: run(name, *arrays) for name in ACTIVATIONS})(*jnp.asarray(given, dtype))
    for name, formula in ACTIVATIONS.items():
        slopes = [(formula(gate + a, up + b) - formula(gate - a, up - b)) / 2e-6 for a, b in np.eye(2) * 1e-6]
        if name == "relu2":
            slopes[0][gate == 0] = 0
        for rows, wanted in zip(found[name], [formula(gate, up), *grad * slopes], strict=True):
            assert rows.dtype == dtype
            assert_close(rows[tiles.pairing.pair >= 0], wanted, tolerance)
