"""`python -m moe_jax.fit`."""

import json

import jax
import pytest

import moe_jax
from moe_jax import MoEJaxError, fit
from moe_jax.catalog import recipes
from tests.helpers import FIXTURES, variables


@pytest.fixture
def report(capsys):
    def report(model, *flags):
        fit.main(["--model", str(model), "--json", *flags])
        return json.loads(capsys.readouterr().out)

    return report


@pytest.mark.parametrize(
    ("preset", "billions", "within"),
    [
        ("kimi-k2", 1030, 5),
        ("deepseek-v3", 671, 0.5),
        ("glm-5", 744, 0.5),
        ("gpt-oss-120b", 117, 0.5),
        ("gpt-oss-20b", 21, 0.5),
        ("qwen3-235b-a22b", 235, 0.5),
        ("qwen3-30b-a3b", 30.5, 0.05),
        ("mixtral-8x7b", 46.7, 0.05),
    ],
)
def test_parameter_counts_are_the_publishers(report, preset, billions, within):
    assert report(preset, "--layout", "single")["parameters"] / 1e9 == pytest.approx(billions, abs=within)


@pytest.mark.parametrize(
    ("name", "layout"), [("kimi_k25_int4", "dep4"), ("deepseek_v3_fp8", "ttp2"), ("glm_5", "tep2")]
)
def test_weight_bytes_are_those_of_the_loaded_model(report, name, layout):
    leaves = jax.tree.leaves(variables(moe_jax.load(FIXTURES / name, layout=layout)))
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
    assert report(FIXTURES / name / "config.json", "--layout", layout)["weight_bytes_per_device"] == held


def test_kimi_needs_two_machines(report):
    assert not report("kimi-k2.5", "--layout", "dep8")["fits"]
    best = report("kimi-k2.5")
    assert (best["layout"], best["fits"]) == ("dep16", True)
    assert best["cache_bytes_per_device"] == 65_536 * 61 * 576 * 2
    assert report("kimi-k2.5", "--num-gpus", "8")["layouts"] == []


def test_gathering_sends_every_token_to_every_other_rank(report):
    sent = report("granite-1b", "--layout", "dep4", "--exchange", "allgather")["steps"]["decode"]["bytes_sent"]
    assert sent["reduce-scatter of results"] == 24 * 3 * 32 * 1024 * 2


@pytest.mark.parametrize("recipe", [name for name in recipes() if name.count("-") and "ctx" not in name])
def test_each_models_recipe_fits(report, recipe):
    assert report(recipe.rpartition("-")[0], "--config", recipe)["fits"]


def test_spare_slots_take_memory_but_are_not_parameters(report):
    plain, spare = (report("kimi-k2.5", "--layout", "dep16", "--num-slots", slots) for slots in ("384", "416"))
    assert spare["parameters"] == plain["parameters"]
    assert spare["weight_bytes_per_device"] - plain["weight_bytes_per_device"] == 2 * 60 * 3 * 7168 * 2048 * 18 // 32


def test_each_instance_of_a_disaggregated_recipe_is_reported(report):
    instances = report("kimi-k2.5", "--config", "ctx2_gen1_dep16")["instances"]
    assert [(one["instance"], one["num_slots"], one["fits"]) for one in instances] == [
        ("decode", 416, True),
        ("prefill 0", 384, True),
        ("prefill 1", 384, True),
    ]


def test_the_tables_label_the_bound(capsys):
    fit.main(["--model", "gpt-oss-120b", "--num-gpus", "2"])
    text = " ".join(capsys.readouterr().out.split())
    assert "Layouts that fit on 2 x NVIDIA H100" in text
    assert "It is not a measurement" in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "h101"], "Unknown GPU 'h101'"),
        (["--layout", "dep8", "--num-gpus", "4"], "Give only one"),
        (["--num-gpus", "99999"], "At most 1024"),
        (["--config", "dep9"], "Unknown recipe 'dep9'"),
    ],
)
def test_bad_flags_are_refused(report, flags, message):
    with pytest.raises(MoEJaxError, match=message):
        report("granite-1b", *flags)
