"""Every family and storage format against transformers, and the published sizes."""

import dataclasses

import numpy as np
import pytest

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.catalog import presets
from moe_jax.checkpoint.source import open_source
from moe_jax.kernels.cache_write import Heads, finish
from moe_jax.models import families
from tests.helpers import FIXTURES, assert_close, check_against_transformers, copy_checkpoint, expected, greedy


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
    with pytest.raises(MoEJaxError, match="already registered"):
        families.register("mixtral", base)


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]),
        lambda llm: llm.generate({"prompt": "Hi", "multi_modal_data": {"image": b""}}),
        lambda llm: llm.generate([5, 0, 5]),
    ],
)
def test_kimi_k25_refuses_an_image(call):
    with pytest.raises(MoEJaxError, match="Only text is supported"):
        call(moe_jax.LLM(FIXTURES / "kimi_k25_int4"))


def test_every_preset_reads():
    assert len(presets()) == 11
    assert {open_source(name).format for name in presets()} == {None, "fp8", "int4", "mxfp4"}
    assert open_source("kimi_k2").config == open_source("Kimi-K2").config


@pytest.mark.slow
def test_a_preset_runs_with_random_weights_and_says_so_without():
    with pytest.raises(MoEJaxError, match="has no weights.*ibm-granite/granite-3.1"):
        moe_jax.load("granite-1b")
    llm = moe_jax.LLM("granite-1b", random_weights=True, num_layers=1, quantize="int4", kv_cache={"max_tokens": 32})
    assert len(llm.model.layers) == 1
    assert len(llm.generate([1, 2, 3], greedy(1))[0].token_ids) == 1
