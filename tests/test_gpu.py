"""What only a real GPU can show: its kernels' results, in whole models and at the published sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.gpu_check import models
from moe_jax.kernels import ranking, trust
from moe_jax.kernels.grouped_matmul import Projection, choose, expert_mlp, problem_of
from moe_jax.quant.packed import Packed, random_packed
from tests import oracle
from tests.helpers import (
    CHECKPOINTS,
    FIXTURES,
    assert_close,
    check_against_transformers,
    expected,
    kernels,
    storage_of,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("trial", "kernel"),
    [pytest.param(*case, id=f"{case[0].name}-{case[1].backend}") for case in kernels("auto").on_trial()],
)
def test_the_first_use_trials_pass(trial, kernel):
    assert trust.compare(trial, kernel) is None


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_and_greedy_tokens_match_transformers(name):
    check_against_transformers(moe_jax.load(FIXTURES / name, dtype="float32", kernels="triton"), name)


@pytest.mark.parametrize("name", ["granite", "gpt_oss_mxfp4", "glm_5"])
def test_bfloat16_is_close_to_transformers(name):
    wanted = expected(name)
    # Rounding would send a few tokens to other experts, so the routes are those of float32.
    _, aux = moe_jax.load(FIXTURES / name, dtype="float32")(wanted["input_ids"], return_aux=True)
    logits = moe_jax.load(FIXTURES / name, dtype="bfloat16")(wanted["input_ids"], routed_experts=aux.ids)
    assert trust.row_errors(logits, wanted["logits"]).max() < 0.05  # On a CPU, the worst token is off by 2.4%.


@pytest.mark.parametrize("name", models.SMALL_MODELS)
def test_every_candidate_passes_its_workload_and_the_chosen_ones_are_right(name, monkeypatch, tmp_path):
    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path))
    ranking.forget()
    jax.clear_caches()
    with ranking.without_a_limit():
        faults = [finding["fault"] for finding in models.compare_small(name, "auto")]
    choices = ranking.choices()
    ranking.forget()
    assert faults == [None] * 3
    assert choices
    assert [(choice.name, choice.faults) for choice in choices if len(choice.seconds) < len(choice.candidates)] == []


def values(weight):
    return oracle.unpack(weight) if isinstance(weight, Packed) else np.float64(weight)


@pytest.mark.parametrize("tokens", [1, 40, 700])
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(
    ("model", "format"),
    [
        ("qwen3-30b-a3b", None),
        ("deepseek-v3", "fp8"),
        ("kimi-k2.5", "int4"),
        ("gpt-oss-120b", "mxfp4"),
        ("glm-5", "nvfp4"),
        ("qwen3-30b-a3b", "Q4_K Q4_K Q6_K"),
    ],
)
def test_experts_of_the_published_sizes_match_the_oracle(model, format, backend, tokens):
    config, rng, experts = open_source(model).config.moe, np.random.default_rng(0), 3

    def draw(seed, *shape):
        key, shape = jax.random.key(seed), (experts, *shape)
        storage = format and storage_of((format.split() * 3)[seed])
        weight = random_packed(key, shape, storage) if format else jax.random.normal(key, shape, "bfloat16") / 64
        return Projection(weight, jax.random.normal(key, shape[:2], "bfloat16") if config.expert_bias else None)

    hidden, width = config.hidden_size, config.intermediate_size
    mlp = [draw(0, width, hidden), draw(1, width, hidden), draw(2, hidden, width)]
    x, shares = rng.normal(size=(tokens, hidden)).astype(jnp.bfloat16), rng.random((tokens, 2), np.float32)
    ids = rng.permuted(np.tile(np.int32([-1, 0, 2]), (tokens, 1)), axis=1)[:, :2]
    gate, *others = (projection.weight for projection in mlp)
    problem = problem_of(gate, tokens, 2, experts, x.dtype, None, config.expert_bias, config.activation, others)
    y = jax.jit(expert_mlp, static_argnums=0)(choose(problem, kernels(backend), "single"), x, ids, shares, mlp)

    wanted = np.zeros(x.shape)
    for expert in (0, 2):

        def project(rows, p, expert=expert):
            return rows @ values(p.weight[expert]).T + (0 if p.bias is None else np.float64(p.bias[expert]))

        inner = oracle.activate(config.activation, project(np.float64(x), mlp[0]), project(np.float64(x), mlp[1]))
        wanted += project(inner, mlp[2]) * (shares * (ids == expert)).sum(1, keepdims=True)
    assert_close(y, wanted, 2e-2)
