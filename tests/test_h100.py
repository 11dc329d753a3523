"""The GPU path, compiled for H100s that are not there. This shows what the programs hold, not that they run."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from moe_jax import MoE, MoEConfig
from moe_jax.catalog import recipes
from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.checkpoint.source import open_source
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.step import Bucket, lower_step
from moe_jax.files import read_yaml
from moe_jax.kernels import grouped_matmul, paged_attention, router
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.grouped_matmul import Projection, plan_tiles
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.moe.runtime import Runtime
from moe_jax.quant.packed import random_packed
from moe_jax.sizing.compiled import largest_steps, lower_for
from moe_jax.sizing.deployment import plan_deployment
from moe_jax.sizing.estimate import estimate
from moe_jax.sizing.gpus import GPUS
from tests.absent_gpu import compile_for, on_h100s

pytestmark = pytest.mark.h100

COLLECTIVES = ("all-to-all", "ragged-all-to-all", "all-gather", "reduce-scatter", "all-reduce", "collective-permute")
DECODE, PREFILL = Bucket(16, 16, True), Bucket(512, 64, False)


def compile_function(fn, *args, layout="single"):
    layout = on_h100s(layout)
    sharding = jax.NamedSharding(layout.mesh, jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    kernels = Kernels("pallas", layout.mesh.devices.flat[0])
    return compile_for(layout, lambda: jax.jit(functools.partial(fn, kernels)).lower(*args))


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_no_spills(program, *names):
    assert {kernel.name for kernel in program.kernels} == {f"moe_{name}" for name in names}
    assert [kernel.spilled_bytes for kernel in program.kernels] == [0] * len(program.kernels)


@pytest.mark.parametrize("bucket", [DECODE, PREFILL], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("layout", "exchange", "dtype", "layers", "collectives"),
    [
        ("single", "auto", "bfloat16", 24, {}),
        ("dep8", "all_to_all", "bfloat16", 24, {"all-to-all": 24, "ragged-all-to-all": 48}),
        ("dep8", "allgather", "bfloat16", 2, {"all-gather": 2, "reduce-scatter": 2}),
        ("tep8", "auto", "bfloat16", 2, {"all-reduce": 5, "all-gather": 1}),  # With the embedding's and the logits'.
        ("single", "auto", "float32", 2, {}),
    ],
)
def test_granites_steps_compile(bucket, layout, exchange, dtype, layers, collectives):
    layout, dtype = on_h100s(layout), jnp.dtype(dtype)
    config = dataclasses.replace(open_source("granite-1b").config, num_layers=layers)
    model = place(skeleton(config, Runtime(layout, dtype, dtype, "auto", exchange, 16_384)))
    program = compile_for(layout, lambda: lower_step(model, EngineConfig(), bucket))

    assert_no_spills(program, "router", "grouped_matmul", "paged_attention")
    assert program.text.count('custom_call_target="__gpu$xla.gpu.triton"') == 4 * layers
    assert {op: count for op in COLLECTIVES if (count := program.count(op))} == collectives
    for kernel in program.kernels:
        assert ("mma" in kernel.ptx) == (dtype == jnp.bfloat16 and kernel.name != "moe_router")
        assert "tf32" not in kernel.ptx

    def bytes_on_device(leaf):
        return leaf.dtype.itemsize * jnp.prod(jnp.array(leaf.sharding.shard_shape(leaf.shape))).item()

    # The weights are arguments, the cache is updated in place, and no constant is large enough to be a weight.
    memory = program.memory
    assert memory.argument_size_in_bytes - memory.alias_size_in_bytes >= sum(
        map(bytes_on_device, jax.tree.leaves(model))
    )
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 2**16
    assert not re.findall(r"\[[\d,]*\d{4}[\d,]*\]\S* constant\(", program.text)
    assert memory.temp_size_in_bytes < 2**28


@pytest.mark.parametrize(
    ("experts", "rule"),
    [
        (6, router.Rule(2)),
        (384, router.Rule(8, "sigmoid")),
        (256, router.Rule(8, "sigmoid", True, 8, 4)),
        (1023, router.Rule(16, "softmax", False, 33, 9)),
    ],
)
def test_the_router_compiles_for_any_expert_count(experts, rule):
    logits, bias = array(64, experts, dtype=jnp.float32), array(experts, dtype=jnp.float32)
    assert_no_spills(
        compile_function(lambda kernels, *args: router.route(*args, rule, kernels), logits, bias), "router"
    )


def experts_of(rows, activation, kernels, x, ids, up, down):
    tiles = plan_tiles(ids, len(up.weight), rows)
    inner = grouped_matmul.grouped_matmul(x, (up, up), tiles, kernels, gather=True, activation=activation)
    return grouped_matmul.grouped_matmul(inner, (down,), tiles, kernels)


@pytest.mark.parametrize("rows", [16, 32, 64, 128])
def test_the_grouped_matmul_compiles_at_a_width_of_2880(rows):
    weights = Projection(array(8, 2880, 2880), array(8, 2880))
    fn = functools.partial(experts_of, rows, "clamped_swiglu")
    program = compile_function(fn, array(256, 2880), array(256, 4, dtype=jnp.int32), weights, weights)
    assert_no_spills(program, "grouped_matmul")
    assert all("wgmma" in kernel.ptx for kernel in program.kernels)


def stack(format, *shape):
    return jax.eval_shape(lambda: random_packed(jax.random.key(0), shape, format)) if format else array(*shape)


@pytest.mark.parametrize(
    ("tokens", "experts", "format"),
    [(37_449, 8, None), (37_450, 8, None), (64, 384, None), (64, 256, "fp8"), (64, 384, "mxfp4")],
)
def test_offsets_are_widened_wherever_they_could_pass_2_to_the_31(tokens, experts, format, monkeypatch):
    from jax._src.pallas.triton import lowering

    widths, offsets_of = {}, lowering._compute_offsets_from_indices

    def record(block, indexer):
        result = offsets_of(block, indexer)
        offsets = result[0] if isinstance(result, tuple) else result
        widths[block.full_shape_dtype.size] = int(re.search(r"i(\d+)", str(offsets.type))[1])
        return result

    monkeypatch.setattr(lowering, "_compute_offsets_from_indices", record)
    up, down = Projection(stack(format, experts, 2048, 7168)), Projection(stack(format, experts, 7168, 2048))
    fn = functools.partial(experts_of, 128, "silu")
    compile_function(fn, array(tokens, 7168), array(tokens, 8, dtype=jnp.int32), up, down)
    assert max(widths) > (2**29 if format else 2**31)  # As single bytes, the packed ones would pass it too.
    assert all(size <= 2 ** (width - 1) for size, width in widths.items())


@pytest.mark.parametrize("decode_only", [True, False])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(64, 4, 128), (12, 4, 80)])
def test_paged_attention_compiles_for_other_heads(heads, kv_heads, dim, decode_only):
    lens, cache = array(32, dtype=jnp.int32), array(65_536, kv_heads, dim)
    batch = paged_attention.PagedBatch(array(32, 512, dtype=jnp.int32), lens, lens, 32, decode_only)
    q = array(32 if decode_only else 2048, heads, dim)
    program = compile_function(
        lambda k, *args: paged_attention.paged_attention(*args, variant=Variant(1.0), kernels=k),
        Queries(q),
        Pages(cache, cache),
        batch,
    )
    assert_no_spills(program, "paged_attention")


@pytest.mark.parametrize(
    ("trial", "dtype"),
    [
        (router.TRIAL, "float32"),
        (grouped_matmul.TRIALS[None], "float32"),
        (paged_attention.TRIALS["grouped"], "float32"),
        *[(trial, "bfloat16") for trial in (*grouped_matmul.TRIALS.values(), *paged_attention.TRIALS.values())],
    ],
)
def test_the_first_use_checks_compile(trial, dtype):
    layout = on_h100s("single")
    run = jax.jit(lambda: trial.run("pallas", jnp.dtype(dtype)), out_shardings=jax.NamedSharding(layout.mesh, jax.P()))
    assert compile_for(layout, run.lower).kernels


@pytest.mark.parametrize("step", ["decode", "prefill"])
@pytest.mark.parametrize(
    ("recipe", "layers"),
    [
        ("kimi-k2.5-dep16", 2),
        ("deepseek-v3-dep16", 4),
        ("glm-5-dep32", 4),
        ("gpt-oss-120b-single", 2),
        ("gpt-oss-120b-dep64", 2),
    ],
)
def test_the_large_models_first_layers_compile_as_estimated_and_stay_packed(recipe, layers, step):
    deployment = plan_deployment(recipe.rpartition("-")[0], read_yaml(recipes()[recipe]) | {"num_layers": layers})
    bucket, guess = largest_steps(deployment)[step], estimate(deployment)
    program = compile_for(on_h100s(deployment.runtime.layout), lambda: lower_for(deployment, GPUS["h100"], bucket))
    assert_no_spills(program, "router", "grouped_matmul", "paged_attention")
    moe = deployment.config.moe
    width, hidden, held = moe.intermediate_size, moe.hidden_size, moe.num_experts // deployment.runtime.layout.ep
    assert not re.search(rf"f\d+\[{held},({width},{hidden}|{hidden},{width})\]", program.text)
    if step == "prefill":
        total = program.memory.argument_size_in_bytes + program.memory.temp_size_in_bytes
        assert guess.total_bytes == pytest.approx(total, rel=0.1)


def test_the_layers_gradient_compiles_over_the_ragged_exchange():
    layout = on_h100s("dep8")
    layer = nnx.eval_shape(lambda: MoE(MoEConfig(512, 256, 32, 4), layout=layout, dtype="bfloat16", rngs=nnx.Rngs(0)))
    gradient = jax.grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1))
    program = compile_function(lambda _, *args: gradient(*args), layer, array(1024, 512), layout="dep8")
    assert_no_spills(program, "router", "grouped_matmul")
    assert program.count("ragged-all-to-all") == 4
