"""The families with several residual streams, pooled keys, KDA, Mamba-2, latent experts or n-gram tables."""

import json

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import LLM, MoEJaxError, train
from tests import quantised_files as files
from tests.helpers import (
    FIXTURES,
    NEWER,
    arrays,
    assert_close,
    assign,
    check_engine,
    copy_checkpoint,
    expected,
    extra,
    greedy,
    keep_largest_steps,
    tokens_of,
    variables,
)
from tests.quantised_files import by_module, using

LAYOUTS = ["dep2", "tep2", "single"]


def some(*names, rest=NEWER):
    return [name if name in names else extra(name) for name in rest]


def load(name, **options):
    return moe_jax.load(FIXTURES / name, dtype="float32", **options)


def tensors_in(folder):
    return {key: x for path in folder.glob("*.safetensors") for key, x in load_file(path).items()}


@pytest.mark.parametrize("name", NEWER)
def test_the_logits_are_the_oracles_where_segments_interleave_with_padding_inside_them(name):
    wanted, owner = expected(name), np.random.default_rng(0).permutation(np.repeat([0, 1, -1], [24, 24, 9]))[None]
    if name in ("deepseek_v4", "gemma4"):  # A window is counted in the row's places, so their segments stay whole.
        owner = np.repeat([-1, 1, -1, 0], [4, 24, 5, 24])[None]
    ids, positions = np.zeros((2, *owner.shape), int)
    for sequence in (0, 1):
        ids[owner == sequence], positions[owner == sequence] = wanted["input_ids"][sequence], np.arange(24)
    logits = np.asarray(load(name)(ids, segment_ids=owner, positions=positions))
    assert_close([logits[owner == sequence] for sequence in (0, 1)], wanted["logits"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "kernels"),
    [
        *((name, LAYOUTS[i % 3], "auto") for i, name in enumerate(NEWER)),
        *(extra(name, LAYOUTS[(i + j) % 3], "auto") for i, name in enumerate(NEWER) for j in (1, 2)),
        *(extra(name, "ttp2", "xla") for name in NEWER),
        *(extra(name, "single", "interpret") for name in NEWER),
    ],
)
def test_the_engine_has_the_oracles_tokens(name, layout, kernels):
    wanted = expected(name)
    check_engine(load(name, layout=layout, kernels=kernels), wanted["input_ids"], wanted["greedy"].tolist())


@pytest.mark.slow
@pytest.mark.parametrize("name", some("gemma4"))  # Its layers share pages, in rows of different shapes.
def test_a_request_is_handed_over_between_layouts(name):
    wanted, split = expected(name), {"prefill": [{"layout": "tep2", "kv_cache": {"tokens_per_block": 5}}]}
    llm = LLM(FIXTURES / name, dtype="float32", max_batch_size=2, max_num_tokens=32, disaggregation=split)
    assert tokens_of(keep_largest_steps(llm).generate(wanted["input_ids"], greedy())) == wanted["greedy"].tolist()
    assert (llm.stats().handoffs, llm.stats().failed_handoffs) == (2, 0)


@pytest.mark.matrix
@pytest.mark.parametrize("name", NEWER)
@pytest.mark.parametrize(
    "options",
    [
        {"expert_cache": {"size": "14KB"}},
        {"layout": "dep2", "load_balancer": {"num_slots": 14, "layer_updates_per_iter": 1}},
        {"kv_cache": {"manager": "v2", "max_tokens": 48, "tokens_per_block": 4, "host_cache_size": "1MB"}},
    ],
    ids=["expert_cache", "balancer", "host_cache"],
)
def test_offloading_and_balancing_leave_the_tokens(name, options):
    wanted = expected(name)
    llm = keep_largest_steps(LLM(FIXTURES / name, dtype="float32", max_batch_size=2, max_num_tokens=16, **options))
    for _ in range(2):
        assert tokens_of(llm.generate(wanted["input_ids"], greedy())) == wanted["greedy"].tolist()


@pytest.mark.parametrize("name", NEWER)
def test_an_export_has_the_tensors_that_were_read(name, tmp_path):
    train.export(moe_jax.load(FIXTURES / name, dtype="bfloat16"), tmp_path / "out")
    ours, theirs = tensors_in(tmp_path / "out"), tensors_in(FIXTURES / name)
    np.testing.assert_equal(*({key: np.float64(x) for key, x in tensors.items()} for tensors in (ours, theirs)))


@pytest.mark.slow
@pytest.mark.parametrize("name", some("kimi_linear"))
def test_training_follows_the_slope_of_the_loss(name):
    """A small step down the gradient lowers the loss by the step's squared length over the rate."""
    model, ids, rate = load(name), expected(name)["input_ids"], 1e-5
    before, trainer = arrays(model), train.Trainer(model, optax.sgd(rate))
    first = float(trainer.step(ids)["loss"])
    squared = sum(np.square(value - before[path]).sum() for path, value in arrays(model).items())
    assert first - float(trainer.step(ids)["loss"]) == pytest.approx(squared / rate, rel=0.05)


@pytest.mark.matrix
@pytest.mark.parametrize("name", NEWER)
def test_an_adapter_gives_the_same_logits_merged_exported_and_from_a_checkpoint(name, tmp_path):
    model, ids, rng = load(name), expected(name)["input_ids"], np.random.default_rng(0)
    train.add_lora(model, 2)
    for path, variable in variables(model).items():
        if ".lora." in path and path.endswith(".b"):
            assign(variable, rng.normal(0, 0.1, variable.shape))
    logits = model(ids)
    assert np.abs(logits - expected(name)["logits"]).max() > 0.01
    train.export(model, tmp_path / "merged")
    train.export_adapter(model, tmp_path / "peft")
    with train.Checkpoints(tmp_path / "run") as run:
        run.save(1, model)
    for again in (moe_jax.load(tmp_path / "merged"), *(load(name, adapter=tmp_path / one) for one in ("peft", "run"))):
        assert_close(again(ids), logits, 1e-4)


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
IN_BLOCKS = using(files.fp8, block=(128, 128), name="weight_scale_inv")
NVFP4 = using(files.nvfp4, modelopt=True)
# As each is published: its quantization_config, and how the modules with each word in their names are packed.
PUBLISHED = {
    "deepseek_v4": (
        FP8 | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"},
        {".experts.": using(files.mxfp4, names=("weight", "scale"), dtypes=(np.int8, files.E8M0))}
        | dict.fromkeys(
            ["wq_", "attn.wkv", "wo_", "shared_"], using(files.fp8, block=(128, 128), name="scale", dtype=files.E8M0)
        ),
    ),
    "qwen4": (FP8, dict.fromkeys([".experts.", "self_attn.q_proj", "in_proj_qkv", "out_proj"], IN_BLOCKS)),
    "glm5_next": (FP8, dict.fromkeys(["experts.", "q_a_proj", "q_b_proj", "kv_a_proj", "mlp.up_proj"], IN_BLOCKS)),
    "kimi_k3": (files.CASES["ct-mxfp4"].settings, {".experts.": files.mxfp4}),
    "gemma4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {".experts.": NVFP4}),
    "nemotron_h": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        dict.fromkeys(["experts.", "in_proj", "out_proj", "latent_proj"], files.fp8_by_tensor),
    ),
    "minimax_m3": (
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        dict.fromkeys(["experts.", "_proj"], using(files.mxfp8, name="weight_scale_inv")),
    ),
}
WIDTHS = "lora_rank", "intermediate_size", "latent_size", "expert_hidden_size"


@pytest.mark.slow
@pytest.mark.parametrize("name", some("deepseek_v4", rest=PUBLISHED))
def test_a_published_quantisation_stays_packed_and_has_the_values_that_were_packed(name, tmp_path):
    config, (settings, packers) = json.loads((FIXTURES / name / "config.json").read_text()), PUBLISHED[name]
    text, rng = config.get("text_config", config), np.random.default_rng(0)
    text |= {key: 32 for key, value in text.items() if key.endswith(WIDTHS) and value}
    text |= {"head_dim": 16} if name == "minimax_m3" else {}
    train.export(moe_jax.create(config), tmp_path / "plain")
    tensors, packed = tensors_in(tmp_path / "plain"), {}
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        module, _, names = key.removesuffix("_proj").rpartition(".")
        for expert, matrix in enumerate(tensors.pop(key)):
            parts = zip(names.split("_"), np.split(matrix, names.count("_") + 1), strict=True)
            tensors |= {f"{module}.{expert}.{part}_proj.weight": x for part, x in parts}
    for key, value in tensors.items():
        if value.ndim == 2 and key.endswith(".weight") and any(word in key for word in packers):
            parts, tensors[key] = by_module(**packers)(rng, key, value.shape)
            packed |= {key.removesuffix("weight") + ending: x for ending, x in parts.items()}
        else:
            packed[key] = value
    plain = {key: np.float32(x) if x.dtype == np.float64 else x for key, x in tensors.items()}
    models = []
    for folder, stored, changes in (("values", plain, {}), ("packed", packed, {"quantization_config": settings})):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(json.dumps(config | changes))
        bare = {key.removeprefix("model." * (name == "deepseek_v4")): x.copy(order="C") for key, x in stored.items()}
        save_file(bare, tmp_path / folder / "model.safetensors")
        models.append(moe_jax.load(tmp_path / folder, dtype="float32"))
    assert models[1].layers[models[1].moe_layer_ids[0]].moe.experts.up.get_value().format
    ids = expected(name)["input_ids"][:, :6]
    assert_close(models[1](ids), models[0](ids), 1e-4)


def test_routes_by_token_id_are_the_tables_and_are_counted():
    ids, table = expected("deepseek_v4")["input_ids"], tensors_in(FIXTURES / "deepseek_v4")
    wanted = table["model.layers.0.ffn.gate.tid2eid"][ids]
    _, aux = load("deepseek_v4", num_layers=1)(ids, return_aux=True)
    np.testing.assert_array_equal(aux.ids[:, :, 0], wanted)
    np.testing.assert_array_equal(aux.counts[0], np.bincount(wanted.ravel(), minlength=12))


def test_an_ngram_table_stays_in_its_file_and_a_change_to_that_is_an_error(tmp_path):
    model = moe_jax.load(copy_checkpoint(FIXTURES / "qwen4", tmp_path), num_layers=1)
    assert not [path for path in variables(model) if "table" in path]
    table, path = model.layers[0].ngrams.table, tmp_path / "model.safetensors"
    assert table.read(np.arange(3)).any()
    path.write_bytes(b"cut short")
    with pytest.raises(MoEJaxError, match="model.safetensors has changed"):
        table.read(np.arange(3))
