"""Every default kernel configuration at the published shapes, compiled for GPUs that are not there."""

import functools

import jax.numpy as jnp
import pytest

from moe_jax.checkpoint.source import open_source
from moe_jax.kernels import router
from moe_jax.kernels.dense import ACTIVATIONS
from moe_jax.kernels.grouped_matmul import Projection, choose, expert_mlp, problem_of
from moe_jax.kernels.paged_attention import PagedBatch, Pages, Queries, Variant, paged_attention
from moe_jax.models.config import AttentionConfig
from moe_jax.moe.config import routing_rule
from tests.absent_gpu import array, assert_no_spills, compile_function, stack

pytestmark = pytest.mark.h100

MODELS, TOKENS = ["kimi-k2", "glm-5", "gpt-oss-120b", "qwen3-30b-a3b"], [1, 64, 8192]


def cases(*settings):
    """The routine run takes one setting of each model and size in turn. `make test-gpu-matrix` takes them all."""
    return [
        pytest.param(model, tokens, *setting, marks=[pytest.mark.matrix] * bool((i + j - k) % max(4, len(settings))))
        for i, model in enumerate(MODELS)
        for j, tokens in enumerate(TOKENS)
        for k, setting in enumerate(settings)
    ]


def layer(config, kernels, x, logits, mlp):
    ids, weights = router.route(logits, logits[0] if config.selection_bias else None, routing_rule(config), kernels)
    problem = problem_of(mlp[0].weight, len(x), config.top_k, config.num_experts, x.dtype)
    return expert_mlp(choose(problem, kernels, "single"), ACTIVATIONS[config.activation], x, ids, weights, mlp)


@pytest.mark.parametrize(
    ("model", "tokens", "backend", "gpu", "packed"),
    cases(
        *(("pallas", gpu, packed) for gpu in ("h100", "a100") for packed in (True, False)), ("mosaic", "h100", False)
    ),
)
def test_the_router_and_experts(model, tokens, backend, gpu, packed):
    source = open_source(model)
    config, format = source.config.moe, (source.format or "int4") if packed else None
    experts, sizes = config.num_experts, [(config.intermediate_size, config.hidden_size)] * 2
    mlp = [
        Projection(stack(format, experts, *s), array(experts, s[0]) if config.expert_bias else None)
        for s in [*sizes, sizes[0][::-1]]
    ]
    inputs = array(tokens, config.hidden_size), array(tokens, experts, dtype=jnp.float32), mlp
    program = compile_function(functools.partial(layer, config), *inputs, backend=backend, gpu=gpu)
    matmul = "mosaic_matmul" if backend == "mosaic" else "grouped_matmul"
    assert_no_spills(program, "router", matmul, "combine")
    for ptx in (kernel.ptx for kernel in program.kernels if matmul in kernel.name):
        assert ("wgmma.mma_async" if gpu == "h100" else "mma.sync") in ptx
        assert ("cp.async.bulk.tensor" in ptx) == (backend == "mosaic")


@pytest.mark.parametrize(("model", "tokens", "gpu"), cases(("h100",), ("a100",)))
def test_attention(model, tokens, gpu):
    config = open_source(model).config
    own, sequences = config.attention, min(tokens, 64)
    if isinstance(own, AttentionConfig):
        keys = array(65_536, own.num_kv_heads, own.head_dim)
        pages, variant = Pages(keys, keys), Variant(own.scale, config.window)
    else:
        pages = Pages(array(65_536, 1, own.kv_rank + own.rope_dim), None, array(65_536, 1, 128))
        variant = Variant(own.scale, None, own.kv_rank, own.indexer and own.indexer.top_k)
    queries = Queries(array(tokens, own.num_heads, pages.keys.shape[2]), array(tokens, 32, 128), array(tokens, 32))
    lens = array(sequences, dtype=jnp.int32)
    batch = PagedBatch(array(sequences, 512, dtype=jnp.int32), lens, lens, 32, tokens == sequences)
    sinks = array(own.num_heads) if getattr(own, "sinks", False) else None
    program = compile_function(
        lambda kernels, *args: paged_attention(*args, variant=variant, kernels=kernels),
        queries,
        pages,
        batch,
        sinks,
        gpu=gpu,
    )
    assert_no_spills(program, "paged_attention")
    assert "mma" in program.kernels[0].ptx
