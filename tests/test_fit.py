"""`python -m moe_jax.fit`."""

import json

import jax
import optax
import pytest

import moe_jax
from moe_jax import MoEJaxError, fit, train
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
        ("deepseek-v2", 236, 0.5),
        ("glm-4.5", 355, 3),  # Its publisher counts the draft layer, and not the embeddings.
        ("glm-4.7-flash", 30, 0.5),
        ("glm-5.2", 744, 1),
        ("minimax-m2.5", 229, 0.5),
        ("qwen3-next-80b-a3b", 80, 0.5),
        ("qwen3.5-35b-a3b", 35, 0.5),
        ("qwen3.5-397b-a17b", 397, 1),
        ("qwen3.8-flash-next", 180 - 4, 1),  # Its publisher counts the draft layer too,
        ("glm-5.3-flash", 320 - 7.4, 1),  # and so does this one's.
        ("deepseek-v4-flash", 284, 0.5),
        ("deepseek-v4-pro", 1600, 32),
        ("gemma-4-26b-a4b", 25.2, 0.05),
        ("kimi-k3", 2800, 50),
        ("minimax-m3", 427, 1),
        ("nemotron-3-nano-30b-a3b", 31.6, 0.05),
        ("nemotron-3-super-120b-a12b", 120, 1),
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
    best = report("kimi-k2.5", "--request-tokens", "65536")
    assert (best["layout"], best["fits"]) == ("dep16", True)
    assert best["cache_bytes_per_device"] == best["cache_tokens"] * 61 * 576 * 2
    assert report("kimi-k2.5", "--num-gpus", "8", "--request-tokens", "65536")["layouts"] == []


def test_gathering_sends_every_token_to_every_other_rank(report):
    sent = report("granite-1b", "--layout", "dep4", "--exchange", "allgather")["steps"]["decode"]["bytes_sent"]
    assert sent["reduce-scatter of results"] == 24 * 3 * 64 * 1024 * 2


def test_each_step_reports_its_exchange_and_its_bytes_on_each_link(report):
    decode, lending = (
        report("kimi-k2.5", "--config", "kimi-k2.5-dep16")["steps"][name] for name in ("decode", "prefill")
    )
    prefill = report("kimi-k2.5", "--config", "kimi-k2.5-dep16", "--exchange", "all_to_all")["steps"]["prefill"]
    both_ways = 60 * (2 * 7168 * 2 + 8 * 8)  # A token's row, its route and its result, in every MoE layer.
    assert [step["exchange"] for step in (decode, lending, prefill)] == ["allgather", "balanced", "all_to_all"]
    assert (
        lending["bytes_sent"]["all-to-all of tokens"] == 60 * 2048 * 7 * 7168 * 2
    )  # A row for each other rank's expert.
    assert 1 < lending["bytes_sent"]["all-to-all of borrowed experts"] / (60 * 3 * 7168 * 2048 * 18 / 32) < 24
    assert (decode["network_bytes"], decode["nvlink_bytes"]) == (32 * both_ways, 14 * 32 * both_ways)
    assert lending["network_bytes"] == prefill["network_bytes"] == 2048 * both_ways
    assert prefill["nvlink_bytes"] == pytest.approx(14 * 2048 * both_ways * (1 - (15 / 16) ** 8), rel=0.02)


@pytest.mark.parametrize(
    ("flags", "machines"),
    [(["--gpu", "b200"], 8), (["--gpu", "gb200"], 1), (["--gpu", "gb200", "--ranks-per-machine", "4"], 16)],
)
def test_a_gb200_rack_is_one_machine(report, flags, machines):
    decode = report("deepseek-v3", "--layout", "dep64", "--exchange", "allgather", *flags)["steps"]["decode"]
    assert decode["network_bytes"] == (machines - 1) * 64 * 58 * (2 * 7168 * 2 + 8 * 8)


@pytest.mark.parametrize(
    ("flags", "name", "bandwidth"),
    [
        (["--gpu", "RTX 4090"], "NVIDIA GeForce RTX 4090", 1008),
        (["--gpu", "4090", "--gpu-memory", "24"], "NVIDIA GeForce RTX 4090", 1008),
        (["--gpu", "l4"], "NVIDIA L4", 300),
        (["--gpu", "rtx-pro-6000"], "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 1792),
        (["--gpu-memory", "24"], "GPU of 24 GB", None),
        (["--gpu-memory", "80"], "GPU of 80 GB", None),
        (["--gpu", "a100", "--gpu-memory", "40"], "GPU of 40 GB", None),
    ],
)
def test_a_card_has_its_own_name_and_speed_or_none(report, capsys, flags, name, bandwidth):
    found = report("granite-1b", "--layout", "single", *flags)
    assert found["gpu"] == name
    if bandwidth is None:
        fit.main(["--model", "granite-1b", *flags])
        assert found["tokens_per_second_upper_bound"] is None
        assert "speed is not known" in " ".join(capsys.readouterr().out.split())
    else:  # A step with a full cache reads nearly all the memory.
        steps = found["tokens_per_second_upper_bound"] / found["concurrent_requests"]
        assert steps == pytest.approx(1e9 * bandwidth / found["budget_bytes_per_device"], rel=0.15)


def test_a_smaller_card_needs_more_gpus(report):
    assert [report("qwen3-30b-a3b", *flags)["num_gpus"] for flags in ([], ["--gpu-memory", "48"])] == [1, 2]


@pytest.mark.parametrize("limit", [None, 4096])
def test_a_share_of_free_memory_sizes_the_cache(report, tmp_path, limit):
    cache = {"free_gpu_memory_fraction": 0.5} | ({"max_tokens": limit} if limit else {})
    (config := tmp_path / "config.yaml").write_text(json.dumps({"layout": "single", "kv_cache": cache}))
    found = report("qwen3-30b-a3b", "--config", str(config))
    half = (found["budget_bytes_per_device"] - found["weight_bytes_per_device"]) / 2
    assert found["cache_tokens"] == (limit or half // (48 * 2 * 4 * 128 * 2) // 32 * 32)


def test_an_adapter_takes_the_memory_that_it_has_when_loaded(report, tmp_path):
    model = moe_jax.load(FIXTURES / "granite", layout="dep2")
    train.add_lora(model, rank=4)
    with train.Checkpoints(tmp_path) as run:
        run.save(1, model)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(variables(model)))
    found = report(FIXTURES / "granite", "--layout", "dep2", "--adapter", str(tmp_path))
    assert found["weight_bytes_per_device"] == held


@pytest.mark.parametrize("recipe", [name for name in recipes() if name.count("-") and "ctx" not in name])
def test_each_models_recipe_fits(report, recipe):
    assert report(recipe.removesuffix("-fp8").rpartition("-")[0], "--config", recipe)["fits"]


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


def test_a_verdict_names_the_size_that_limits_a_request(capsys):
    fit.main(["--model=kimi-k2.5", "--config=kimi-k2.5-dep16", "--request-tokens=131072"])
    assert "It does not fit: these sizes allow a request of only 65,536 tokens" in " ".join(
        capsys.readouterr().out.split()
    )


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
        (["--config", "ctx2_gen1_dep4", "--num-gpus", "4"], "3 instances have 8 GPUs in all, not --num-gpus 4"),
        (["--gpu-memory", "nan"], "from 1 to 10,000 GB"),
        (["--ranks-per-machine", "0"], "GPUs in a machine must be a whole number"),
        (["--config", "dep9"], "Unknown recipe 'dep9'"),
        (["--seq-len", "64"], "Add --train"),
        (["--train", "--accumulate", "3"], "must divide --batch-size 4"),
        (["--train", "--num-gpus", "8"], "does not search"),
        (["--train", "--lora-rank", "-1"], "lora_rank"),
    ],
)
def test_bad_flags_are_refused(report, flags, message):
    with pytest.raises(MoEJaxError, match=message):
        report("granite-1b", *flags)


@pytest.mark.parametrize("flags", [["--lora-rank=0", "--shard-weights"], ["--lora-rank=2"]])
def test_training_counts_the_weights_and_the_state_that_a_trainer_holds(report, flags):
    model = moe_jax.load(FIXTURES / "granite", layout="dp2-dep2", dtype="float32")
    if "--lora-rank=2" in flags:
        train.add_lora(model, 2)
    trainer = train.Trainer(model, optax.adamw(1e-3), shard_weights="--shard-weights" in flags)
    found = report(FIXTURES / "granite", "--train", "--layout=dp2-dep2", "--dtype=float32", "--seq-len=16", *flags)
    for name, tree in {"weight": model, "optimizer": trainer.optimizer}.items():
        held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree) if leaf.ndim)
        assert found[f"{name}_bytes_per_device"] == held


def test_training_all_of_qwen3_needs_more_than_one_gpu(capsys):
    flags = ["--model=qwen3-30b-a3b", "--train", "--lora-rank=0", "--seq-len=4096", "--batch-size=16"]
    assert (fit.main(flags), fit.main([*flags, "--layout=dep16"])) == (3, 0)
    assert "It does not fit" in capsys.readouterr().out
