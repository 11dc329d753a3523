"""The GPU path, compiled for H100s that are not there. This shows what the programs hold, not that they run."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from benchmarks.layer_costs import glue_bytes
from moe_jax import MoE, MoEConfig
from moe_jax.catalog import recipes
from moe_jax.checkpoint.packing import FormatMap
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.step import Bucket, hidden_shape, lower_step
from moe_jax.engine.sampling.logprobs import lower_scorer
from moe_jax.engine.sampling.sampler import lower_sampler, table_bytes
from moe_jax.engine.speculation.draft_layer import lower_drafting
from moe_jax.files import read_yaml
from moe_jax.kernels import router
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.table import OPERATIONS
from moe_jax.models.draft import DraftLayer
from moe_jax.moe.replicas import first_placement, levelled, make_tables, whole_slots
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import ShapesOnly, WeightMaker
from moe_jax.sizing.compiled import costs_on, largest_steps, lower_for, parse
from moe_jax.sizing.gpus import GPUS
from moe_jax.sizing.report import as_served, estimate_on, plan_deployment, step_traffic
from moe_jax.sizing.training import Training, estimate_training, lower_training
from tests.absent_gpu import array, assert_no_spills, compile_for, compile_function, on_h100s
from tests.helpers import STORAGES, extra

pytestmark = pytest.mark.h100

COLLECTIVES = ("all-to-all", "ragged-all-to-all", "all-gather", "reduce-scatter", "all-reduce", "collective-permute")
DECODE, PREFILL = Bucket(16, 16, True), Bucket(512, 64, False)
STEPS = ("decode", "prefill")
# Each with enough layers to have one of every kind.
LATER_RECIPES = {
    "qwen3.5-397b-a17b-dep32": 4,
    "qwen3-next-80b-a3b-dep4": 4,
    "glm-5.2-dep64": 4,
    "glm-4.5-tep16": 4,
    "glm-4.7-flash-single": 2,
    "minimax-m2.5-dep8": 1,
    "deepseek-v2-dep16": 2,
}
NEWER_RECIPES = {
    "deepseek-v4-flash-dep4": 4,
    "glm-5.3-flash-dep8": 4,
    "kimi-k3-tep32": 4,
    "qwen3.8-flash-next-dep8": 4,
    "minimax-m3-dep32": 4,
    "nemotron-3-super-120b-a12b-dep8": 8,
    "gemma-4-26b-a4b-single": 6,
}


def exchanges(layers):
    """The one all-reduce adds up every layer's rank loads."""
    return {"all-to-all": layers, "ragged-all-to-all": 2 * layers, "all-reduce": 1}


def compile_recipe(recipe, step, **changes):
    deployment = plan_deployment(recipe.rpartition("-")[0], read_yaml(recipes()[recipe]) | changes)
    bucket, layout = largest_steps(deployment)[step], on_h100s(deployment.runtime.layout)
    return deployment, compile_for(layout, lambda: lower_for(deployment, GPUS["h100"], bucket))


def both_steps(*values, routine=None):
    """CI takes the `routine` one. With none, these are whole models."""
    left_out = pytest.mark.matrix if routine else pytest.mark.full_size
    return [pytest.param(step, *values, marks=[] if step == routine else left_out) for step in (DECODE, PREFILL)]


@pytest.mark.parametrize(
    ("bucket", "layout", "exchange", "dtype", "layers", "collectives"),
    [
        *both_steps("single", "auto", "bfloat16", 24, {}),
        *both_steps("dep8", "all_to_all", "bfloat16", 24, exchanges(24)),
        *both_steps("dep8", "all_to_all", "bfloat16", 2, exchanges(2), routine=PREFILL),
        *both_steps(
            "dep8", "allgather", "bfloat16", 2, {"all-gather": 2, "reduce-scatter": 2, "all-reduce": 1}, routine=DECODE
        ),
        # With the embedding's and the logits'.
        *both_steps("tep8", "auto", "bfloat16", 2, {"all-reduce": 5, "all-gather": 1}, routine=DECODE),
        *both_steps("single", "auto", "float32", 1, {}, routine=PREFILL),
    ],
)
def test_granites_steps_compile(bucket, layout, exchange, dtype, layers, collectives):
    layout, dtype = on_h100s(layout), jnp.dtype(dtype)
    config = dataclasses.replace(open_source("granite-1b").config, num_layers=layers)
    model = place(skeleton(config, Runtime(layout, dtype, dtype, "auto", exchange, 16_384)))
    program = compile_for(layout, lambda: lower_step(model, EngineConfig(), bucket))

    matmul = "mosaic_matmul" if dtype == jnp.bfloat16 else "grouped_matmul"
    assert_no_spills(program, "router", matmul, "paged_attention")
    assert {op: count for op in COLLECTIVES if (count := program.count(op))} == collectives
    for kernel in program.kernels:
        multiplies = kernel.name.endswith(("matmul", "linear", "attention"))
        assert ("mma" in kernel.ptx) == (dtype == jnp.bfloat16 and multiplies), kernel.name
        assert "tf32" not in kernel.ptx

    def bytes_on_device(leaf):
        return leaf.dtype.itemsize * jnp.prod(jnp.array(leaf.sharding.shard_shape(leaf.shape))).item()

    # The weights are arguments, the cache is updated in place, and no constant is large enough to be a weight.
    memory = program.memory
    assert memory.argument_size_in_bytes - memory.alias_size_in_bytes >= sum(
        map(bytes_on_device, jax.tree.leaves(model))
    )
    logits_and_hidden = 4 * (bucket.sequences * config.vocab_size + bucket.tokens * config.hidden_size)
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < logits_and_hidden + 2**18
    assert not re.findall(r"\[[\d,]*\d{4}[\d,]*\]\S* constant\(", program.text)
    assert memory.temp_size_in_bytes < 2**28


@pytest.mark.parametrize(
    ("step", "layers"),
    [("decode", 2), extra("prefill", 2), *(pytest.param(step, 36, marks=pytest.mark.full_size) for step in STEPS)],
)
def test_gpt_oss_120b_fits_24_gb_with_its_experts_on_the_host(step, layers):
    gpu, size = GPUS["l4"], None if layers == 36 else "1GB"
    options = {"num_layers": layers, "expert_cache": {"enabled": True, "size": size}}
    found = as_served(plan_deployment("gpt-oss-120b", options, EngineConfig()), gpu)
    memory = lower_for(found.deployment, gpu, largest_steps(found.deployment)[step]).compile().memory_analysis()
    # By the model card, an expert is three matrices of 2,880 x 2,880 in 4.25 bits, and their biases.
    assert memory.host_argument_size_in_bytes == layers * 128 * 3 * (2880 * 2880 * 17 // 32 + 2880 * 2)
    assert memory.alias_size_in_bytes > 0.98 * found.deployment.engine.expert_cache.size + found.cache_bytes
    assert memory.temp_size_in_bytes < 2 * found.temporary_bytes  # So neither the cache nor a layer is copied.
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert kept + memory.temp_size_in_bytes < gpu.budget


@pytest.mark.parametrize(("name", "layout"), [("deepseek-v3", "dep8"), extra("glm-5", "tep8")])
def test_the_programs_that_sample_score_and_draft_compile(name, layout):
    layout, dtype, bucket = on_h100s(layout), jnp.dtype("bfloat16"), Bucket(4, 4, False)
    config = dataclasses.replace(open_source(name).config, num_layers=1, dense_layers=(0,))
    engine = EngineConfig(speculative={"method": "mtp", "num_speculative_tokens": 2}, kv_cache={"max_tokens": 2**18})
    model = place(skeleton(config, runtime := Runtime(layout, dtype, dtype, "auto", "auto", 16_384)))
    layer = place(DraftLayer(config, WeightMaker(runtime, ShapesOnly())))
    sizes = engine.slots, bucket.rows(engine), config.vocab_size, engine.max_drafts

    sampler = compile_for(layout, lambda: lower_sampler(runtime.partition, *sizes))
    assert not any(map(sampler.count, COLLECTIVES))
    assert sampler.memory.temp_size_in_bytes < table_bytes(engine, config.vocab_size)  # It is updated in place.
    scorer = compile_for(layout, lambda: lower_scorer(model, hidden_shape(model, Bucket(2048, 64, False))))
    assert scorer.memory.temp_size_in_bytes < 2048 * config.vocab_size
    # The host launches the turns of a loop of known length without waiting for any.
    assert scorer.control_outside_graphs in ([], ["kWhile"])
    assert scorer.count("while") == scorer.text.count("known_trip_count") == 1
    drafting = compile_for(layout, lambda: lower_drafting(model, layer, engine, bucket, 2))
    assert drafting.memory.temp_size_in_bytes < 2**18 * 576  # So is the cache.
    assert not drafting.control_outside_graphs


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


@pytest.mark.matrix
@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_first_use_checks_compile(operation):
    layout = on_h100s("single")
    kernels, everywhere = Kernels("auto", layout.mesh.devices.flat[0]), jax.NamedSharding(layout.mesh, jax.P())
    cases = [(trial, kernel) for trial, kernel in kernels.on_trial() if trial.operation == operation]
    assert cases
    for trial, kernel in cases:
        run = jax.jit(functools.partial(trial.run, kernel, jnp.dtype(trial.dtype)), out_shardings=everywhere)
        assert (program := compile_for(layout, run.lower)).kernels, (trial.name, kernel)
        assert_no_spills(program)


@pytest.mark.parametrize("step", [pytest.param("decode", marks=pytest.mark.matrix), "prefill"])
@pytest.mark.parametrize(
    ("recipe", "layers"),
    [
        ("kimi-k2.5-dep16", 2),
        extra("deepseek-v3-dep16", 4),
        extra("glm-5-dep32", 4),
        extra("gpt-oss-120b-single", 2),
        extra("gpt-oss-120b-dep64", 2),
    ],
)
def test_the_large_models_first_layers_compile_as_estimated_and_stay_packed(recipe, layers, step):
    deployment, program = compile_recipe(recipe, step, num_layers=layers)
    bucket, guess = largest_steps(deployment)[step], estimate_on(deployment, GPUS["h100"])
    assert_no_spills(program, "router", "mosaic_matmul", "cache_write")
    assert program.count("while") == program.text.count("known_trip_count")
    moe = deployment.config.moe
    width, hidden, held = moe.intermediate_size, moe.hidden_size, moe.num_experts // deployment.runtime.layout.ep
    assert not re.search(rf"f\d+\[{held},({width},{hidden}|{hidden},{width})\]", program.text)
    costs = costs_on(program.text, deployment.runtime.layout, GPUS["h100"])
    assert all(one.machines == 1 for one in costs.collectives if "all-to-all" in one.kind)
    # Each token crosses once to each other machine, and its result comes back.
    crossings = 2 * bucket.tokens * (-(-deployment.runtime.layout.ep // 8) - 1) * len(deployment.config.moe_layer_ids)
    assert costs.totals()["network_bytes"] == pytest.approx(crossings * hidden * 2, rel=0.01)
    assert costs.totals()["network_bytes"] == pytest.approx(step_traffic(guess, *bucket[:2]).total.network, rel=0.001)
    if step == "prefill":
        total = program.memory.argument_size_in_bytes + program.memory.temp_size_in_bytes
        assert guess.total_bytes - guess.weight_bytes["vision"] == pytest.approx(total, rel=0.1)  # No step has it.


@pytest.mark.parametrize(
    ("recipe", "layers", "step"),
    [
        ("qwen3.5-35b-a3b-dep2", 4, "decode"),
        extra("qwen3.5-35b-a3b-dep2", 4, "prefill"),
        *(extra(recipe, layers, step) for recipe, layers in LATER_RECIPES.items() for step in ("decode", "prefill")),
    ],
)
def test_the_later_families_first_layers_compile_as_estimated(recipe, layers, step):
    deployment, program = compile_recipe(recipe, step, num_layers=layers)
    guess = estimate_on(deployment, GPUS["h100"])
    assert_no_spills(program, "router", "mosaic_matmul", "cache_write", *["gated_delta"] * bool(guess.slot_bytes))
    assert program.count("while") == program.text.count("known_trip_count")
    if step == "prefill":
        total = program.memory.argument_size_in_bytes + program.memory.temp_size_in_bytes
        assert guess.total_bytes == pytest.approx(total, rel=0.1)
    elif guess.slot_bytes:  # No layer's states are copied.
        assert not re.search(r"f32\[\d+,\d+,128,128\]\S* (copy|fusion)\(", program.text)
    if recipe.startswith("glm-5.2"):  # Of its first four layers, the last has no indexer of its own.
        launches = costs_on(program.text, deployment.runtime.layout, GPUS["h100"]).launches
        assert sum("moe_score_keys" in one.instruction.scope for one in launches) == (3 if step == "decode" else 6)


@pytest.mark.parametrize(
    ("recipe", "layers", "step"),
    [
        *(
            pytest.param(
                recipe, layers, step, marks=[] if (recipe[9:11], step) == ("v4", "decode") else pytest.mark.matrix
            )
            for recipe, layers in NEWER_RECIPES.items()
            for step in STEPS
        ),
        *(
            pytest.param(recipe, None, step, marks=pytest.mark.full_size)
            for recipe in [*NEWER_RECIPES][:3]
            for step in STEPS
        ),
    ],
)
def test_the_newer_families_fit_as_estimated_and_update_their_states_in_place(recipe, layers, step):
    deployment, program = compile_recipe(recipe, step, num_layers=layers)
    memory, guess = program.memory, estimate_on(deployment, GPUS["h100"])
    total = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    launches = len(costs_on(program.text, deployment.runtime.layout, GPUS["h100"]).launches)
    print(f"{total / 1e9:.1f} GB, estimated at {guess.total_bytes / 1e9:.1f}, in {launches} launches")
    assert_no_spills(program, "router", "cache_write")
    assert program.count("while") == program.text.count("known_trip_count")
    assert program.count("conditional") == 0
    assert total < GPUS["h100"].budget
    if step == "prefill":
        assert guess.total_bytes == pytest.approx(total, rel=0.1)
    elif guess.slot_bytes:
        plan = plan_cache(deployment.config, deployment.engine)
        assert not re.search(rf"f32\[{plan.num_slots + plan.num_snapshots},[\d,]+\]\S* copy\(", program.text)


@pytest.mark.matrix
@pytest.mark.parametrize("recipe", [*NEWER_RECIPES][:3])
def test_a_newer_familys_temporaries_grow_no_faster_than_the_context(recipe):
    caches = [{"max_tokens": tokens} for tokens in (2**16, 2**18)]
    short, long = (compile_recipe(recipe, "prefill", num_layers=4, kv_cache=cache)[1].memory for cache in caches)
    print(f"{short.temp_size_in_bytes / 1e9:.2f} and {long.temp_size_in_bytes / 1e9:.2f} GB")
    assert long.temp_size_in_bytes < 2 * short.temp_size_in_bytes


Q4_K_M = dict.fromkeys(["attention.v.weight", "moe.experts.down", "head.weight"], STORAGES["Q6_K"])


@pytest.mark.usefixtures("unpoisoned")
@pytest.mark.parametrize(
    ("usual", "special", "most_launches"),
    [
        pytest.param(STORAGES["Q4_K"], Q4_K_M | {"embedding.weight": STORAGES["Q4_K"]}, 35, id="Q4_K_M"),
        pytest.param(STORAGES["awq"]._replace(reordered=True), {}, 42, id="reordered", marks=pytest.mark.matrix),
    ],
)
def test_a_decode_step_of_a_published_mix_stays_packed_and_in_its_graph(usual, special, most_launches):
    """One layer, whose matrices are stored in the `usual` way, but for the `special` paths."""
    paths = [f"attention.{name}.weight" for name in ("q", "k", "v", "out")]
    paths += [f"moe.experts.{name}" for name in ("gate", "up", "down")]
    in_the_layer, layout = frozenset((dict.fromkeys(paths, usual) | special).items()), on_h100s("single")
    packing = FormatMap("mixed", (in_the_layer,), frozenset(special.items()))
    deployment = plan_deployment("qwen3-30b-a3b", {"num_layers": 1})._replace(format=packing)
    program = compile_for(layout, lambda: lower_for(deployment, GPUS["h100"], largest_steps(deployment)["decode"]))
    assert_no_spills(program, "mosaic_matmul", "mosaic_linear")
    assert not program.control_outside_graphs
    assert program.count("while") == program.text.count("known_trip_count")
    assert not re.search(r"f\d+\[(128,768,2048|128,2048,768|4096,2048)\]", program.text)
    launches = costs_on(program.text, layout, GPUS["h100"]).launches
    print(f"{len(launches)} launches")
    assert len(launches) <= most_launches
    assert max(map(glue_bytes, launches)) < (2**25 if usual.reordered else 2**22)  # No scales or tables are copied.


def test_levelling_compiles_for_kimis_416_slots():
    tables = make_tables(first_placement(384, 16, 416), 384, 16)
    program = compile_function(lambda kernels, *args: levelled(*args, kernels), array(384, dtype=jnp.int32), tables)
    assert_no_spills(program, "split")


@pytest.mark.matrix
def test_kimi_compiles_with_416_slots():
    deployment = plan_deployment("kimi-k2.5", {"layout": "dep16", "num_layers": 2, "load_balancer": {"num_slots": 416}})
    bucket = largest_steps(deployment)["prefill"]
    assert_no_spills(compile_for(on_h100s("dep16"), lambda: lower_for(deployment, GPUS["h100"], bucket)), "split")


@pytest.mark.parametrize(("slots", "ep"), [(416, 16), pytest.param(512, 64, marks=pytest.mark.matrix)])
def test_whole_replicas_are_picked_by_one_kernel_and_no_loop(slots, ep):
    tables = make_tables(first_placement(384, ep, slots), 384, ep)
    program = compile_function(
        lambda kernels, *args: whole_slots(*args, kernels), array(64, 8, dtype=jnp.int32), tables
    )
    assert_no_spills(program, "split_whole")
    assert (len(program.kernels), program.count("while")) == (1, 0)


@pytest.mark.usefixtures("unpoisoned")
@pytest.mark.parametrize("bias", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_the_layers_gradient_touches_only_live_rows_and_makes_gate_and_up_once(bias):
    tokens = 8192
    config = MoEConfig(512, 256, 32, 4, expert_bias=bias, activation="clamped_swiglu" if bias else "silu")
    options = {"layout": on_h100s("dep8"), "dtype": "bfloat16", "exchange": "all_to_all"}
    layer = nnx.eval_shape(lambda: MoE(config, **options, rngs=nnx.Rngs(0)))
    gradient = jax.grad(lambda layer, x: (layer(x) ** 2).sum(), (0, 1))
    program = compile_function(lambda _, *args: gradient(*args), layer, array(tokens, 512), layout="dep8")
    assert_no_spills(
        program,
        "router",
        "mosaic_matmul",
        "mosaic_input_gradient",
        "mosaic_weight_gradient",
    )
    assert program.count("ragged-all-to-all") == 4
    launches = costs_on(program.text, options["layout"], GPUS["h100"]).launches
    assert sum("moe_mosaic_matmul" in one.instruction.scope for one in launches) == 3  # Gate, up and down.
    # A rank's receive buffer has a row for each token, and the tiles have four.
    assert max(map(glue_bytes, launches)) < tokens * 512 * 2


def compile_training_step(model, layers, lora=None, gpus=16, **options):
    """With 4,096 tokens a GPU. It must fit, and be within a tenth of the estimate."""
    deployment = plan_deployment(model, {"layout": f"dep{gpus}", "num_layers": layers} | options)
    training = Training(deployment._replace(lora=lora), 4096, gpus)
    program = compile_for(on_h100s(f"dep{gpus}"), lambda: lower_training(training, GPUS["h100"]))
    memory, guess = program.memory, sum(estimate_training(training).values())
    made = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    total = memory.argument_size_in_bytes + made
    print(f"{total / 1e9:.1f} GB, estimated at {guess / 1e9:.1f}")
    assert total < 78e9
    assert guess == pytest.approx(total, rel=0.1)
    return program


@pytest.mark.parametrize("layers", [2, pytest.param(48, marks=pytest.mark.full_size)])
def test_a_training_step_of_qwen3_compiles_through_our_gradient_kernels(layers):
    program = compile_training_step("qwen3-30b-a3b", layers, param_dtype="float32")
    assert_no_spills(program, "mosaic_matmul", "mosaic_input_gradient", "mosaic_weight_gradient")
    collectives = costs_on(program.text, on_h100s("dep16"), GPUS["h100"]).collectives
    # The two tables of embeddings are no layer's. A GPU sends an eighth of what is summed, and a sixteenth of what is
    # gathered. Each table's gradient is summed once.
    tables = 151_936 * 2048 * 2 * (4 / 8 + 4 / 16)
    each_layer = (sum(one.network_bytes for one in collectives) - tables) / layers
    print(f"{each_layer / 1e6:.0f} network MB a layer")
    assert 4 * 4096 * 2048 * 2 < each_layer < 200e6  # Tokens, results and their gradients must cross.


@pytest.mark.full_size
def test_qwen3_trains_in_full_on_one_machine_with_one_copy_of_its_block():
    program = compile_training_step("qwen3-30b-a3b", 48, gpus=8, param_dtype="float32")
    every = [one for body in parse(program.text).computations.values() for one in body.values()]
    assert sum(one.opcode == "custom-call" and "mosaic_attention_dq" in one.scope for one in every) == 1


@pytest.mark.parametrize("layers", [extra(3), pytest.param(61, marks=pytest.mark.full_size)])
def test_a_training_step_of_kimis_adapters_computes_no_gradient_of_its_packed_experts(layers):
    lora = {"rank": 8, "alpha": 16.0, "targets": ["attention", "experts"]}
    program = compile_training_step("kimi-k2.5", layers, lora)
    assert_no_spills(program, "mosaic_matmul")
    assert not re.search(r"(bf16|f32)\[24,(7168,2048|2048,7168|7168,4096)\]", program.text)
