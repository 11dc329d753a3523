"""Every family and storage format against transformers, and the published sizes."""

import dataclasses
import json

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import MoEJaxError, train
from moe_jax.catalog import presets
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.kernels.cache_write import Heads, finish
from moe_jax.models import families
from tests.helpers import (
    FIXTURES,
    LATER,
    arrays,
    assert_close,
    check_against_transformers,
    copy_checkpoint,
    expected,
    extra,
    greedy,
    keep_largest_steps,
    rounding_of,
    tokens_of,
)


@pytest.mark.parametrize(
    ("name", "layout", "kernels"),
    [
        ("mixtral", "dep4", "auto"),
        ("qwen3", "single", "auto"),
        ("gpt_oss", "dep4", "auto"),
        ("gpt_oss_mxfp4", "ttp2ep2", "interpret"),
        ("kimi_k2", "tep4", "auto"),
        ("kimi_k25_int4", "dtp2ep2", "auto"),
        ("deepseek_v3_fp8", "ttp2ep2", "auto"),
        ("deepseek_v32", "tep2", "auto"),
        ("glm_5", "single", "interpret"),
    ],
)
@pytest.mark.slow
def test_logits_and_greedy_tokens_match_transformers(name, layout, kernels):
    check_against_transformers(moe_jax.load(FIXTURES / name, layout=layout, dtype="float32", kernels=kernels), name)


LAYOUTS = ["single", "dep2", "tep2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "kernels"),
    [
        *((name, LAYOUTS[i % 3], "auto") for i, name in enumerate(LATER)),
        *(extra(name, LAYOUTS[(i + j) % 3], "auto") for i, name in enumerate(LATER) for j in (1, 2)),
        *(extra(name, "single", "interpret") for name in LATER),
    ],
)
def test_a_later_family_matches_in_small_chunks_and_from_the_cache(name, layout, kernels):
    model, wanted = moe_jax.load(FIXTURES / name, layout=layout, dtype="float32", kernels=kernels), expected(name)
    assert_close(model(wanted["input_ids"]), wanted["logits"], 1e-4)
    cache = {"tokens_per_block": 4, "max_tokens": 128}
    llm = keep_largest_steps(moe_jax.LLM(model, kv_cache=cache, max_num_tokens=7, max_batch_size=2))
    for cached in (0, 20):
        outputs = llm.generate(wanted["input_ids"], greedy())
        assert tokens_of(outputs) == wanted["greedy"].tolist()
        assert [output.num_cached_tokens for output in outputs] == [cached] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name in ("qwen3_next", "llama") else extra(name) for name in LATER])
def test_a_later_familys_training_step_follows_transformers_gradient(name, tmp_path):
    model = moe_jax.load(FIXTURES / name, dtype="float32", layout="tep2")
    before = load_file(FIXTURES / name / "model.safetensors")
    train.Trainer(model, optax.sgd(100.0)).step(expected(name)["input_ids"])
    train.export(model, tmp_path / "after")
    after, gradients = exported_tensors(tmp_path / "after"), load_file(FIXTURES / name / "gradients.safetensors")
    for key in (key for key in before if "correction_bias" not in key):
        gradient, largest = (np.float32(before[key]) - after[key]) / 100, max(1, np.abs(gradients[key]).max())
        np.testing.assert_allclose(gradient, gradients[key], atol=2e-5 * rounding_of(name) * largest, err_msg=key)


def exported_tensors(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


@pytest.mark.parametrize("name", LATER)
def test_a_later_familys_export_has_the_tensors_that_transformers_wrote(name, tmp_path):
    train.export(moe_jax.load(FIXTURES / name), tmp_path / "out")
    ours, theirs = exported_tensors(tmp_path / "out"), load_file(FIXTURES / name / "model.safetensors")
    np.testing.assert_equal(*({key: np.float32(x) for key, x in tensors.items()} for tensors in (ours, theirs)))


def test_qwen3_5_loads_as_published_and_its_export_keeps_what_was_not_read(tmp_path):
    text = json.loads((FIXTURES / "qwen3_5/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text}))
    tensors = load_file(FIXTURES / "qwen3_5/model.safetensors")
    tensors = {key.replace("model.", "model.language_model."): value for key, value in tensors.items()}
    tensors |= {"model.visual.pos_embed.weight": np.ones(2), "mtp.fc.weight": np.ones(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_equal(arrays(model := moe_jax.load(tmp_path)), arrays(moe_jax.load(FIXTURES / "qwen3_5")))
    train.export(model, tmp_path / "out")
    assert exported_tensors(tmp_path / "out").keys() == tensors.keys()
    assert len(moe_jax.load(tmp_path, num_layers=2).layers) == 2


def test_what_needs_experts_is_refused_for_a_dense_model():
    model = moe_jax.load(FIXTURES / "llama")
    for call in (
        lambda: model([[1]], return_aux=True),
        lambda: moe_jax.LLM(model, load_balancer={"num_slots": 2}),
        lambda: train.Trainer(model, optax.sgd(1.0), balance_loss=0.1),
        lambda: moe_jax.balance.placement_of(model),
    ):
        with pytest.raises(MoEJaxError, match="MoE layer"):
            call()


def test_an_unknown_type_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(MoEJaxError, match="Unknown model_type 'jamba'.*deepseek_v2, .*olmoe, .*qwen3_next"):
        moe_jax.load(copy_checkpoint(FIXTURES / "llama", tmp_path, model_type="jamba"))


def test_a_built_in_family_is_replaced_only_on_request(monkeypatch):
    monkeypatch.setattr(families, "_FAMILIES", dict(families._FAMILIES))
    with pytest.raises(MoEJaxError, match="already registered"):
        families.register("olmoe", own := families.get("mixtral"))
    families.register("olmoe", own, replace=True)
    assert families.get("olmoe") is own


def test_a_registered_family_reads_text_config_only_if_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_FAMILIES", dict(families._FAMILIES))
    text = json.loads((FIXTURES / "mixtral/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mine", "text_config": text}))
    families.register("mine", base := families.get("mixtral"))
    with pytest.raises(MoEJaxError, match="needs text_types"):
        open_source(tmp_path)
    families.register("mine", dataclasses.replace(base, text_types=("mixtral",)), replace=True)
    assert open_source(tmp_path).config == open_source(FIXTURES / "mixtral").config


def test_the_indexers_pairing_of_rotary_lanes_matters(tmp_path):
    wanted = expected("glm_5")
    model = moe_jax.load(copy_checkpoint(FIXTURES / "glm_5", tmp_path, indexer_rope_interleave=False), dtype="float32")
    error = np.abs(model(wanted["input_ids"]) - wanted["logits"]).max((0, 2))
    assert error[:4].max() < 1e-4  # Every key is chosen so far.
    assert error[4:].max() > 0.1


def test_yarn_scales_scores_by_mscale_all_dim_and_rotations_by_the_ratio(tmp_path):
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "mscale": 0.707, "mscale_all_dim": 1}
    folder = copy_checkpoint(
        FIXTURES / "kimi_k2", tmp_path, rope_scaling=yarn, qk_nope_head_dim=128, qk_rope_head_dim=64
    )
    attention = open_source(folder).config.attention
    assert attention.scale == pytest.approx(0.135234, abs=1e-6)
    rotated = finish(Heads(np.eye(64, dtype=np.float32)[:1, None], rotation=attention.rope.rotation(64)), np.array([3]))
    assert np.linalg.norm(rotated) == pytest.approx(0.921042, abs=1e-6)


@pytest.mark.parametrize(("extra", "limits"), [({"truncate": False}, (8.09278, 17.39802)), ({}, (8, 18))])
def test_yarns_ramp_is_rounded_unless_the_config_says_not(tmp_path, extra, limits):
    yarn = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096} | extra
    rope = open_source(copy_checkpoint(FIXTURES / "gpt_oss", tmp_path, rope_scaling=yarn)).config.attention.rope
    assert rope.yarn.ramp_limits(64, 150_000) == pytest.approx(limits, abs=1e-5)


def test_a_family_can_be_registered_from_outside(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_FAMILIES", dict(families._FAMILIES))
    folder, base = copy_checkpoint(FIXTURES / "mixtral", tmp_path, model_type="mine", gain=3), families.get("mixtral")

    def read_config(fields):
        return dataclasses.replace(base.read_config(fields), logit_scale=fields.number("gain"))

    families.register("mine", families.Family(read_config, base.tensors))
    wanted = expected("mixtral")
    assert_close(moe_jax.load(folder, dtype="float32")(wanted["input_ids"]), 3 * wanted["logits"], 1e-4)


def test_an_export_whose_config_would_name_other_layers_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_FAMILIES", dict(families._FAMILIES))
    folder = copy_checkpoint(FIXTURES / "mixtral", tmp_path / "in", model_type="mine", n_layers=2)
    base = families.get("mixtral")

    def read_config(fields):
        return dataclasses.replace(base.read_config(fields), num_layers=fields.count("n_layers"))

    families.register("mine", families.Family(read_config, base.tensors))
    with pytest.raises(MoEJaxError, match="must read num_hidden_layers"):
        moe_jax.train.export(moe_jax.load(folder, num_layers=1), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.model([[5]], pixel_values=np.zeros((4, 3, 14, 14)), image_grid_thw=[[1, 2, 2]]),
        lambda llm: llm.generate({"prompt_token_ids": [5], "multi_modal_data": {"image": b""}}),
        lambda llm: llm.generate([5, 0, 5]),
    ],
)
def test_kimi_k25_with_no_tower_refuses_an_image(call):
    with pytest.raises(MoEJaxError, match="Only text is supported"):
        call(moe_jax.LLM(FIXTURES / "kimi_k25_int4"))


def test_every_preset_reads():
    assert len(presets()) == 29
    formats = [open_source(name).format for name in presets()]
    assert {getattr(one, "name", one) for one in formats} == {None, "fp8", "int4", "mxfp4", "fp8+mxfp4"}
    assert open_source("kimi_k2").config == open_source("Kimi-K2").config


@pytest.mark.slow
def test_a_preset_runs_with_random_weights_and_says_so_without():
    with pytest.raises(MoEJaxError, match="has no weights.*ibm-granite/granite-3.1"):
        moe_jax.load("granite-1b")
    llm = moe_jax.LLM("granite-1b", random_weights=True, num_layers=1, quantize="int4", kv_cache={"max_tokens": 32})
    assert len(llm.model.layers) == 1
    assert len(llm.generate([1, 2, 3], greedy(1))[0].token_ids) == 1
