"""LoRA on every target, with `modules_to_save`: against merged weights, and through all that copies a model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoEConfig, MoEJaxError, train
from moe_jax.models.lora import lora_settings, without_adapters
from moe_jax.models.lora_targets import weights_of
from tests import oracle
from tests.helpers import (
    FIXTURES,
    GRANITE,
    arrays,
    assert_close,
    check_engine,
    expected,
    extra,
    greedy,
    make_layer,
    perturb_adapters,
    variables,
)

EVERYTHING = {"targets": ["all-linear", "embedding", "head"]}
WITH_SAVED = {"targets": ["all-linear", "embedding"], "modules_to_save": ["norms", "head", "layers.1.moe"]}
IDS = np.random.default_rng(0).integers(5, 37, (2, 12))


def adapted(source, settings, **options):
    train.add_lora(model := moe_jax.load(source, **{"dtype": "float32"} | options), 3, alpha=5, **settings)
    return perturb_adapters(model)


def sampled(llm):
    """A prompt with the four tokens that the engine gives after it, and the log-probability that it gives each."""
    (sample,) = llm.generate(IDS[0].tolist(), greedy(4, logprobs=0))[0].outputs
    return [[*IDS[0], *sample.token_ids]], [
        own[i].logprob for own, i in zip(sample.logprobs, sample.token_ids, strict=True)
    ]


def with_merged_weights(model, plain):
    """A function from the adapted model's `LoRAParam`s, on the host, to the plain model that they stand for."""

    def merged(trained):
        copy = nnx.clone(plain)
        for path, variable in variables(copy).items():
            module, _, name = path.rpartition(".")
            start, value = f"{module}.lora." + f"{name}." * (name != "weight"), variable[...]
            if f"{start}a" in trained:
                value += 5 / 3 * (trained[f"{start}b"] @ trained[f"{start}a"])[: len(value)]
            variable.set_value(trained[path][: len(value)] if path in trained else value)
        return copy

    own = {path: np.asarray(one[...]) for path, one in variables(model).items() if isinstance(one, nnx.LoRAParam)}
    return merged, own


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "settings"),
    [
        ("deepseek_v2", "tep2", EVERYTHING),
        extra("deepseek_v2", "fsdp2-dep2", WITH_SAVED),
        extra("qwen2_moe", "ttp2ep2", EVERYTHING),
        extra("nemotron_h", "tep2", EVERYTHING),
    ],
)
def test_the_loss_and_its_gradients_are_those_of_the_merged_weights(name, layout, settings):
    model, plain = adapted(FIXTURES / name, settings, layout=layout), moe_jax.load(FIXTURES / name, dtype="float32")
    if plain.head is None:
        plain.head = nnx.data(nnx.clone(plain.embedding))
    merged, trained = with_merged_weights(model, plain)
    loss, wanted = jax.jit(jax.value_and_grad(lambda own: merged(own).log_probs(IDS).mean()))(trained)
    gradient = nnx.value_and_grad(lambda own: own.log_probs(IDS).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    found, gradients = nnx.jit(gradient)(model)
    assert_close(found, loss, 1e-5)
    for path, values in arrays(gradients).items():
        assert values.any(), path
        assert_close(values, wanted[path], 1e-3)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "options"),
    [("deepseek_v2", {}), ("deepseek_v2", {"layout": "tep2"}), ("deepseek_v32", {"layout": "dep2"})],
)
def test_the_engine_follows_the_merged_export_in_both_forms_of_latent_attention(name, options, tmp_path):
    model, ids = adapted(FIXTURES / name, EVERYTHING, **options), expected(name)["input_ids"]
    train.export(model, tmp_path / "merged")
    outputs = moe_jax.LLM(tmp_path / "merged", kv_cache={"max_tokens": 128}).generate(ids, greedy())
    wanted = [output.token_ids for output in outputs]
    assert wanted != expected(name)["greedy"].tolist()
    check_engine(model, ids.tolist(), wanted)


@pytest.mark.slow
def test_decoding_through_the_absorbed_kv_b_proj_has_the_log_probabilities_of_the_expanded_one():
    model = adapted(FIXTURES / "deepseek_v2", {"targets": "kv_b_proj"}, num_layers=1)
    llm = moe_jax.LLM(
        model, kv_cache={"max_tokens": 64}, max_num_tokens=8, max_batch_size=1
    )  # The prompt is two chunks.
    text, found = sampled(llm)
    assert_close(found, model.log_probs(text)[0, -4:], 1e-5)
    assert np.abs(without_adapters(model).log_probs(text)[0, -4:] - np.array(found)).max() > 1e-2


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("settings", "quantize"),
    [(EVERYTHING, None), (EVERYTHING | {"ensure_weight_tying": True}, "int8"), (WITH_SAVED, "int8")],
)
def test_a_run_on_a_tied_model_goes_through_checkpoints_exports_and_the_engine(settings, quantize, tmp_path):
    def load(**options):
        return moe_jax.load(GRANITE, dtype="float32", quantize=quantize, **options)

    model = load(layout="tep2", num_slots=10)  # The vocabulary is padded, and two experts have replicas.
    before = model(IDS)
    train.add_lora(model, 3, **settings)
    assert_close(model(IDS), before)
    trainer = train.Trainer(model, optax.adam(1e-2), remat=False, rebalance_every=2)
    losses = [trainer.step(IDS)["loss"] for _ in range(3)]
    assert losses[-1] < losses[0]
    assert_close(jax.jit(lambda model: without_adapters(model)(IDS))(model), before)
    with train.Checkpoints(tmp_path / "run") as checkpoints:
        checkpoints.save(3, model, trainer.optimizer)
        train.add_lora(resumed := load(layout="dep2"), 3, **settings)
        other = train.Trainer(resumed, optax.adam(1e-2), remat=False)
        checkpoints.restore(resumed, other.optimizer)
    train.export(model, tmp_path / "merged")
    train.export_adapter(model, tmp_path / "peft")
    logits, copies = model(IDS), [load(adapter=tmp_path / "run"), load(adapter=tmp_path / "peft")]
    for copy in (*copies, moe_jax.load(tmp_path / "merged")):
        assert_close(copy(IDS), logits, 1e-4)
        assert (copy.head is None) == ("ensure_weight_tying" in settings)
    assert lora_settings(copies[0]) == lora_settings(model)

    llm = moe_jax.LLM(
        GRANITE, dtype="float32", quantize=quantize, adapter=tmp_path / "run", kv_cache={"max_tokens": 64}
    )
    for _ in range(2):
        assert other.step(IDS)["loss"] == pytest.approx(trainer.step(IDS)["loss"], rel=1e-3)
    llm.update_weights(model)
    text, found = sampled(llm)
    assert_close(found, model.log_probs(text)[0, -4:], 1e-4)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["deepseek_v3_fp8", "kimi_k25_int4", "gpt_oss_mxfp4", "qwen3_next"])
def test_a_16_bit_model_runs_with_float32_modules_over_packed_weights(name, tmp_path):
    model = adapted(FIXTURES / name, WITH_SAVED, dtype="bfloat16")
    train.export(model, tmp_path / "merged", dtype="float32")
    wanted = moe_jax.load(tmp_path / "merged").log_probs(IDS)

    def error(one):
        return np.median(np.abs(one.log_probs(IDS) - wanted))

    assert (
        error(model) < 3 * error(moe_jax.load(tmp_path / "merged", dtype="bfloat16")) < error(without_adapters(model))
    )
    assert np.isfinite(train.Trainer(model, optax.adam(1e-3)).step(IDS)["loss"])
    assert len(moe_jax.LLM(model, kv_cache={"max_tokens": 256}).generate(IDS[0].tolist(), greedy(2))[0].token_ids) == 2


@pytest.mark.matrix
@pytest.mark.parametrize("settings", [EVERYTHING, WITH_SAVED])
def test_pruning_keeps_them(settings):
    model, kept = adapted(GRANITE, settings, quantize="int8"), [1, 2, 4, 7]
    pruned = moe_jax.surgery.prune(model, [kept] * len(model.layers))
    for block in model.layers:
        block.moe.router.disable_experts(set(range(8)) - set(kept))
    assert_close(pruned(IDS), model(IDS), 1e-4)
    assert_close(without_adapters(pruned)(IDS), without_adapters(model)(IDS), 1e-4)


@pytest.mark.matrix
@pytest.mark.parametrize("saved", ["head", "layers.1.moe.experts"])
def test_a_packed_export_has_the_modules_that_were_trained_in_full(saved, tmp_path):
    model = adapted(GRANITE, {"targets": "router", "modules_to_save": saved}, quantize="int8")
    train.export(model, tmp_path / "out", packed=True)
    assert_close(moe_jax.load(tmp_path / "out")(IDS), model(IDS), 1e-4)


@pytest.mark.matrix
def test_lending_experts_leaves_the_adapters_gradients_as_they_are():
    gradient = nnx.jit(nnx.grad(lambda own: own.log_probs(IDS).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam)))
    wanted, found = (
        arrays(gradient(adapted(FIXTURES / "qwen2_moe", EVERYTHING, **options)))
        for options in ({}, {"layout": "dep2", "exchange": "balanced"})
    )
    for path, values in wanted.items():
        assert_close(found[path], values, 1e-3)


@pytest.mark.parametrize(("name", "is_adapted"), [("deepseek_v4", True), ("glm5_next", False)])
def test_pooling_gates_take_adapters_where_transformers_has_them_as_linear_modules(name, is_adapted):
    weights = weights_of(moe_jax.load(FIXTURES / name))
    assert {one.group is not None for one in weights if one.path.endswith("pooler.gate.weight")} == {is_adapted}


def test_a_layer_of_ones_own_takes_adapters_on_its_router_and_shared_experts():
    config, x = (
        MoEConfig(8, 8, 4, 2, shared_intermediate_size=8),
        np.float32(np.random.default_rng(0).normal(size=(5, 8))),
    )
    train.add_lora(layer := make_layer(config), 3, alpha=5, targets=["router", "shared_experts"])
    rng = np.random.default_rng(0)
    for path, variable in variables(layer).items():
        if path.endswith(".b"):
            variable.set_value(jnp.float32(rng.normal(size=variable.shape)))
    w = arrays(layer)
    for start, path in [("router.lora", "router.weight")] + [
        (f"shared_experts.lora.{n}", f"shared_experts.{n}") for n in config.projections
    ]:
        w[path] += 5 / 3 * w[f"{start}.b"] @ w[f"{start}.a"]
    assert_close(layer(x), oracle.moe(config, w, x)[0])


def test_the_settings_name_what_the_model_has_and_a_checkpoint_needs_the_same(tmp_path):
    model = moe_jax.load(FIXTURES / "llama")
    train.add_lora(model, 1, targets="all-linear", modules_to_save=["attention", "layers.0.mlp_norm"])
    saved = [f"attention.{name}.weight" for name in ("k", "out", "q", "v")] + ["layers.0.mlp_norm.weight"]
    assert lora_settings(model) == {"rank": 1, "alpha": 2, "targets": ["attention", "mlp"], "modules_to_save": saved}
    train.add_lora(other := moe_jax.load(FIXTURES / "llama"), 1, targets="all-linear")
    with train.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, model)
        with pytest.raises(MoEJaxError, match="has LoRA's modules_to_save = .*but the model has None"):
            checkpoints.restore(other)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": "q_proj"}, "LoRA target 'q_proj'"),
        ({"targets": "kv_b_proj"}, "leave nothing to take an adapter. This model has attention, experts, router"),
        ({"targets": "head", "modules_to_save": "head"}, "nothing to take an adapter beside modules_to_save"),
        ({"modules_to_save": ["head", "lm_head"]}, "'lm_head', which names no weight"),
        ({"modules_to_save": 3}, "must be a list of names"),
    ],
)
def test_bad_settings_are_refused_and_change_nothing(settings, message):
    model = moe_jax.load(GRANITE, num_layers=1)
    paths = set(variables(model))
    with pytest.raises(MoEJaxError, match=message):
        train.add_lora(model, **settings)
    assert (model.lora, set(variables(model))) == (None, paths)
