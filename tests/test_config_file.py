"""`--config`, the flags over it, and `--print-config`."""

import argparse

import pytest

import moe_jax
from moe_jax import MoEJaxError, generate
from moe_jax.catalog import recipes
from moe_jax.commands.common.config_file import add_engine_flags, engine_options
from moe_jax.engine.setup import prepare
from tests.helpers import FIXTURES, GRANITE


@pytest.fixture
def printed(capsys, tmp_path):
    def printed(text, *flags):
        (tmp_path / "config.yaml").write_text(text)
        generate.main(["--model", "kimi-k2.5", "--config", str(tmp_path / "config.yaml"), "--print-config", *flags])
        return capsys.readouterr().out

    return printed


def values(text):
    return [line.rpartition("  # ")[0] for line in text.splitlines()]


def test_print_config_names_each_values_source(printed):
    assert {
        'kv_cache.manager: "v2"  # model',
        "kv_cache.tokens_per_block: 32  # library",
        "kv_cache.max_tokens: 65536  # --config",
        "max_batch_size: 64  # flag",
    } <= set(printed(recipes()["kimi-k2.5-dep16"].read_text(), "--max-batch-size", "64").splitlines())


@pytest.mark.parametrize(
    "text",
    [
        "",
        "kv_cache: {manager: v1, free_gpu_memory_fraction: 0.5}\nlayout: {dp: 2, ep: 4}\nrandom_weights: yes",
        f"num_layers: 2\nload_balancer: {{num_slots: 384, initial_global_assignments: {{1: {list(range(384))}}}}}",
        recipes()["ctx2_gen1_dep16"].read_text(),
    ],
    ids=range(4),
)
def test_what_it_prints_reads_back_as_the_same_settings(printed, text):
    assert values(printed(first := printed(text))) == values(first)


def test_options_inside_a_section_have_flags_too(printed):
    flags = "--param-dtype float32 --replica-split even --kv-cache-tokens-per-block 16 --no-kv-cache-enable-block-reuse"
    flags += " --num-slots 400 --load-balancer-decay 0.5 --speculative-method ngram --speculative-prompt-lookup-max 6"
    assert {
        'param_dtype: "float32"  # flag',
        'replica_split: "even"  # flag',
        "kv_cache.tokens_per_block: 16  # flag",
        "kv_cache.enable_block_reuse: false  # flag",
        "load_balancer.decay: 0.5  # flag",
        "speculative.prompt_lookup_max: 6  # flag",
    } <= set(printed("layout: dep16", *flags.split()).splitlines())


def test_a_layouts_machines_are_printed_and_read_back(printed):
    assert '"ranks_per_machine": 4}' in printed(printed("layout: {ep: 16, ranks_per_machine: 4}"))


def test_sizes_have_units_and_paths_are_beside_the_file(printed, tmp_path):
    (tmp_path / "mine.yaml").write_text("num_slots: 0384")
    text = "load_balancer: mine.yaml\nkv_cache: {host_cache_size: 1e9, disk_cache_path: no}"
    assert {
        "load_balancer.num_slots: 384",
        "kv_cache.host_cache_size: 1000000000",
        f"kv_cache.disk_cache_size: {64 * 2**30}",
        'kv_cache.disk_cache_path: "no"',
    } <= set(values(printed(text, "--disk-cache-size", "64GiB")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_cache: {1: 2}", "Unknown option '1'"),
        ("layout: {1: 2}", "1"),
        ("adapter: 5", "put it in quotes"),
        ("kv_cache: {host_cache_size: lots}", "Invalid host_cache_size 'lots'"),
        ("kv_cache: 5\nkv_cache.manager: v1", "and so is kv_cache as a whole"),
        ("max_batch_size: 1000000000000", "less than or equal to 1048576"),
    ],
)
def test_a_bad_value_is_named(printed, text, message):
    with pytest.raises(MoEJaxError, match=message):
        printed(text)


def test_a_tier_that_holds_no_page_is_refused():
    with pytest.raises(MoEJaxError, match="host_cache_size = 64 bytes holds no page of [0-9,]+ bytes"):
        moe_jax.LLM(GRANITE, kv_cache={"host_cache_size": 64})


def test_a_pool_larger_than_the_device_is_refused(monkeypatch):
    monkeypatch.setattr("moe_jax.engine.sizes.device_memory", lambda: 10**9)
    with pytest.raises(MoEJaxError, match="takes 1.3 GB on a device, which has 1.0 GB"):
        moe_jax.LLM(GRANITE, dtype="float32", kv_cache={"max_tokens": 5 * 10**6})  # 2 layers of 2 x 16 floats.


def test_prefill_instances_inherit_cache_keys_and_flags_override_theirs(tmp_path):
    (tmp_path / "split.yaml").write_text(
        "kv_cache: {tokens_per_block: 8, host_cache_size: 1GiB}\n"
        "disaggregation: {prefill: [{layout: tep2, max_batch_size: 2, kv_cache: {max_tokens: 64, manager: v1}}]}"
    )
    add_engine_flags(parser := argparse.ArgumentParser())
    flags = f"--model m --config {tmp_path}/split.yaml --kv-cache-tokens 96 --max-batch-size 3 --layout dep4"
    (own,) = prepare(GRANITE, engine_options(parser.parse_args(flags.split()))).prefill
    assert (str(own.runtime.layout), own.config.max_batch_size) == ("tep2", 3)
    assert own.config.kv_cache.model_dump(exclude_unset=True) == {
        "tokens_per_block": 8,
        "max_tokens": 96,
        "manager": "v1",
    }


def test_the_config_is_printed_with_the_page_size_that_the_models_pools_need(capsys):
    generate.main(["--model", str(FIXTURES / "deepseek_v4"), "--print-config"])
    assert "kv_cache.tokens_per_block: 36  # model" in capsys.readouterr().out
