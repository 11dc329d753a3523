"""Adapters in PEFT's format. `test_transformers.py` also has PEFT itself read ours."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import MoEJaxError, fit, train
from tests.helpers import FIXTURES, arrays, assert_close, assign, copy_checkpoint, expected, extra, variables

BASE, ADAPTER = FIXTURES / "qwen3", FIXTURES / "peft/qwen3"
WEIGHTS, LAYER = "adapter_model.safetensors", "base_model.model.model.layers.0."


def changed(folder, tensors=None, **settings):
    shutil.copytree(ADAPTER, folder, dirs_exist_ok=True)
    (path := folder / "adapter_config.json").write_text(json.dumps(json.loads(path.read_text()) | settings))
    if tensors is not None:
        save_file({LAYER + name: np.float32(value) for name, value in tensors.items()}, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {}),
        ("gpt_oss", {}),
        ("deepseek_v2", {}),
        extra("deepseek_v2", {"layout": "tep2"}),
        extra("qwen3", {"layout": "ttp2ep2", "num_slots": 10}),
    ],
)
def test_one_of_pefts_gives_pefts_logits(name, options):
    model = moe_jax.load(FIXTURES / name, dtype="float32", adapter=FIXTURES / "peft" / name, **options)
    wanted = np.load(FIXTURES / "peft" / name / "outputs.npz")["logits"]
    assert_close(model(expected(name)["input_ids"])[:, ::4], wanted, 1e-4)
    assert np.abs(wanted - expected(name)["logits"][:, ::4]).max() > 0.1


@pytest.mark.parametrize("name", ["granite", "gpt_oss_mxfp4", "kimi_k25_int4", "qwen3_next", "llama"])
def test_ours_comes_back_as_it_was(name, tmp_path):
    model, rng = moe_jax.load(FIXTURES / name), np.random.default_rng(0)
    train.add_lora(model, 3, alpha=5)
    ours = {path: variable for path, variable in variables(model).items() if ".lora." in path}
    for variable in ours.values():
        assign(variable, rng.normal(size=variable.shape))
    train.export_adapter(model, tmp_path / "out")
    back = moe_jax.load(FIXTURES / name, adapter=tmp_path / "out")
    assert back.lora[:2] == pytest.approx((3, 5))
    for path, variable in ours.items():
        assert_close(variables(back)[path][...], variable[...], 1e-7)


def test_adapters_from_before_the_experts_were_fused_load_too(tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(8, 3, 32)), rng.normal(size=(8, 16, 3))
    tensors = {f"mlp.experts.{e}.up_proj.lora_{x}.weight": y[e] for e in range(8) for x, y in (("A", a), ("B", b))}
    folder = changed(tmp_path / "adapter", tensors, peft_version=None, use_rslora=False)
    train.export(moe_jax.load(BASE, dtype="float32", adapter=folder), tmp_path / "merged")
    merged, base = (arrays(moe_jax.load(one))["layers.0.moe.experts.up"] for one in (tmp_path / "merged", BASE))
    assert_close(merged - base, 4 / 3 * b @ a)


@pytest.mark.slow
def test_an_adapter_on_mlps_and_shared_experts_has_the_logits_of_its_merged_weights(tmp_path):
    base, rng, factors = FIXTURES / "deepseek_v2", np.random.default_rng(0), {}
    merged = {name: np.float32(x) for name, x in load_file(base / "model.safetensors").items()}
    for name, weight in merged.items():
        if re.search(r"(mlp|shared_experts)\.\w+_proj|kv_b_proj|lm_head", name):
            a, b = (np.float32(rng.normal(0, 0.1, shape)) for shape in ((4, weight.shape[1]), (len(weight), 4)))
            module = "base_model.model." + name.removesuffix(".weight")
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weight += 8 / 4 * b @ a
    save_file(merged, copy_checkpoint(base, tmp_path / "merged") / "model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    save_file(factors, tmp_path / WEIGHTS)
    model, ids = moe_jax.load(base, dtype="float32", adapter=tmp_path), expected("deepseek_v2")["input_ids"]
    assert {"mlp", "shared_experts", "kv_b_proj"} <= set(model.lora[2])
    assert_close(model(ids), moe_jax.load(tmp_path / "merged", dtype="float32")(ids), 1e-4)


@pytest.mark.parametrize(("base", "quantize"), [(BASE, None), extra(FIXTURES / "granite", "int8")])
def test_a_copy_of_the_bases_table_is_kept_only_if_it_differs(tmp_path, base, quantize):
    table = np.float32(load_file(base / "model.safetensors")["model.embed_tokens.weight"])
    start, folder = "base_model.model.model.embed_tokens.", changed(tmp_path)
    factors = {
        f"{start}lora_embedding_A": np.ones((3, len(table)), np.float32),
        f"{start}lora_embedding_B": table[:3].T.copy(),
    }

    def loaded(values):
        save_file(factors | {f"{start}base_layer.weight": values}, folder / WEIGHTS)
        return moe_jax.load(base, num_layers=1, adapter=folder, quantize=quantize).embedding

    assert loaded(table).lora is not None
    other = np.concatenate([table[:-1], table[:1]])
    assert_close(loaded(other).weight[...], other + 4 / 3**0.5 * table[:3].sum(0))
    with pytest.raises(MoEJaxError, match="resized"):
        loaded(table[:-1])


def test_layers_may_adapt_different_matrices_of_their_experts(tmp_path):
    rng, targets = np.random.default_rng(0), ["layers.0.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"]
    folder = changed(
        tmp_path / "adapter", {}, target_parameters=targets, rank_pattern={}, alpha_pattern={}, use_rslora=False
    )
    shapes = {(0, "A"): (24, 32), (0, "B"): (32, 24), (1, "A"): (24, 16), (1, "B"): (32, 24)}
    factors = {key: np.float32(rng.normal(size=shape)) for key, shape in shapes.items()}
    save_file({f"{LAYER[:-2]}{i}.mlp.experts.lora_{x}.weight": y for (i, x), y in factors.items()}, folder / WEIGHTS)
    found = arrays(moe_jax.load(BASE, adapter=folder))
    for layer, name in ((0, "gate"), (0, "up"), (1, "down")):
        assert_close(found[f"layers.{layer}.moe.experts.lora.{name}.a"].ravel(), factors[layer, "A"].ravel())
    assert not found["layers.0.moe.experts.lora.down.b"].any()


def test_an_export_names_its_base_and_qwen3_5s_layers_as_both_of_transformers_classes_do(tmp_path):
    text = json.loads((FIXTURES / "qwen3_5/config.json").read_text())
    base = copy_checkpoint(FIXTURES / "qwen3_5", tmp_path / "base", model_type="qwen3_5_moe", text_config=text)
    train.add_lora(model := moe_jax.load(base, num_layers=1), 1, targets="attention")
    train.export_adapter(model, tmp_path / "out")
    starts = {name.partition("layers.")[0] for name in load_file(tmp_path / "out" / WEIGHTS)}
    assert starts == {"base_model.model.model.", "base_model.model.model.language_model."}
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    assert moe_jax.load(base, num_layers=1, adapter=tmp_path / "out").lora == model.lora


def test_fit_counts_one(capsys):
    sizes = []
    for flags in ([], ["--adapter", str(ADAPTER)]):
        fit.main(["--model", str(BASE), "--layout", "single", "--json", *flags])
        sizes.append(json.loads(capsys.readouterr().out)["weight_bytes_per_device"])
    held = variables(moe_jax.load(BASE, adapter=ADAPTER))
    assert sizes[1] - sizes[0] == sum(variable[...].nbytes for path, variable in held.items() if ".lora." in path)


def pair(module, inputs, outputs, rank=3):
    return {f"{module}.lora_A.weight": np.ones((rank, inputs)), f"{module}.lora_B.weight": np.ones((outputs, rank))}


ROUTER = pair("mlp.gate", 32, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"modules_to_save": "lm_head"}, "modules_to_save must be a list of names"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices is not supported"),
        ({"a_later_option": 1}, "a_later_option is not supported"),
        ({"bias": "all"}, "bias = 'all' is not supported"),
        ({"peft_type": "IA3"}, "peft_type = 'IA3' is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa' is not supported"),
        ({"peft_version": "0.18.1"}, "peft_version is before 0.19.1"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
        ({"lora_alpha": "high"}, "lora_alpha must be a number"),
        ({"r": 5}, "of rank 5"),
        ({"tensors": {}}, "is empty"),
        ({"tensors": pair("mlp.up_proj", 32, 8)}, "has layers.0.mlp.up_proj, which has no place"),
        ({"tensors": ROUTER | {"input_layernorm.weight": np.ones(32)}}, "input_layernorm.weight, which has no place"),
        (
            {"tensors": ROUTER | {"input_layernorm.weight": np.ones(3)}, "modules_to_save": ["input_layernorm"]},
            r"input_layernorm.weight has shape \(3,\), and the model's is \(32,\)",
        ),
        (
            {"tensors": ROUTER | {"mlp.gate.weight": np.ones((8, 32))}, "modules_to_save": ["gate"]},
            "modules_to_save too",
        ),
        ({"tensors": pair("self_attn.q_proj", 32, 8)}, r"shape \(8, 32\), and the model's is \(64, 32\)"),
        ({"tensors": {"self_attn.q_proj.lora_A.weight": np.ones((3, 32))}}, "needs a lora_A and a lora_B"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.load(BASE, adapter=changed(tmp_path, **changes))


def test_a_vision_towers_adapter_is_not_taken_for_the_decoders(tmp_path):
    tensors = {name.replace(".layers.", ".vision_tower.layers."): x for name, x in load_file(ADAPTER / WEIGHTS).items()}
    save_file(tensors, changed(tmp_path) / WEIGHTS)
    with pytest.raises(MoEJaxError, match="vision_tower.*no place"):
        moe_jax.load(BASE, adapter=tmp_path)


def test_an_adapter_for_a_deeper_model_is_refused_unless_the_model_was_cut_short(tmp_path):
    assert len(moe_jax.load(BASE, adapter=ADAPTER, num_layers=1).layers) == 1
    tensors = {name.replace("layers.1", "layers.2"): value for name, value in load_file(ADAPTER / WEIGHTS).items()}
    save_file(tensors, changed(tmp_path) / WEIGHTS)
    with pytest.raises(MoEJaxError, match="has layer 2, and the checkpoint only 2 layers"):
        moe_jax.load(BASE, adapter=tmp_path)


def test_a_model_with_no_adapters_has_none_to_export(tmp_path):
    with pytest.raises(MoEJaxError, match="add_lora"):
        train.export_adapter(moe_jax.load(BASE), tmp_path / "out")
