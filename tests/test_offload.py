"""The expert cache in an engine. The oracles are transformers' tokens, and the resident model's bits."""

import asyncio
import json
import os
import re
import shutil

import jax
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import moe_jax
from moe_jax import LLM, AsyncLLM, MoEJaxError
from moe_jax.checkpoint import memory
from moe_jax.commands import generate
from moe_jax.kernels.grouped_matmul import GroupedMatmul, Xla
from moe_jax.moe.offload import tiers
from moe_jax.server.metrics import Metrics
from tests import quantised_files
from tests.helpers import (
    FIXTURES,
    GRANITE,
    TRITON,
    copy_checkpoint,
    engine_of,
    expected,
    extra,
    greedy,
    keep_largest_steps,
    tokens_of,
    with_draft_layer,
)

SMALL = {"max_batch_size": 2, "max_num_tokens": 32, "kv_cache": {"max_tokens": 128, "tokens_per_block": 4}}
PROMPTS = expected("granite")["input_ids"].tolist()
# The tiny Granite has 2 layers of 8 experts, and each expert is three matrices of 64 x 32.
LAYERS, EXPERTS, EXPERT_BYTES = 2, 8, 3 * 64 * 32 * 4


def start(source=GRANITE, **options):
    return keep_largest_steps(LLM(source, **SMALL | options))


def results(source, prompts, **options):
    """Tokens and log-probabilities, and the statistics."""
    with start(source, **options) as llm:
        outputs = llm.generate(prompts, greedy(6, logprobs=3))
        return [(one.token_ids, one.outputs[0].logprobs) for one in outputs], llm.stats()


def check_equals_resident(source, cache, prompts=([5, 6, 7, 8, 9, 10, 11, 50, 60, 17, 33, 21], [9, 1, 4]), **options):
    ours, stats = results(source, prompts, expert_cache=cache, **options)
    assert ours == results(source, prompts, **options)[0]
    assert stats.expert_cache_misses
    return stats


def test_a_model_that_does_not_fit_gets_a_cache_and_stops_when_its_file_changes(tmp_path, monkeypatch, caplog):
    folder = copy_checkpoint(GRANITE, tmp_path / "model")
    # Beside the other weights, this leaves room for about a third of the experts.
    monkeypatch.setattr("moe_jax.engine.sizes._PROGRAM_BYTES", 0)
    monkeypatch.setattr("moe_jax.engine.sizes.STAGING_BYTES", 0)
    monkeypatch.setattr("moe_jax.engine.sizes._CACHE_UNIT", 128)
    monkeypatch.setattr("moe_jax.engine.memory._temporary_bytes", lambda *_: 0)
    kv_bytes, weights = 128 * LAYERS * 2 * 2 * 8 * 4, 2 * (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "free_host_memory", lambda: weights + kv_bytes - 10 * EXPERT_BYTES)
    with pytest.raises(MoEJaxError, match="Leave out expert_cache=False"):
        start(folder, dtype="float32", expert_cache=False)
    with pytest.raises(MoEJaxError, match="An expert cache cannot be used with autotune"):
        start(folder, dtype="float32", autotune=True)

    llm = start(folder, dtype="float32")
    (line,) = caplog.messages
    assert "does not fit in memory, so it gets an expert cache" in line
    assert 4 * EXPERT_BYTES < llm.config.expert_cache.size < 7 * EXPERT_BYTES
    assert tokens_of(llm.generate(PROMPTS, greedy())) == expected("granite")["greedy"].tolist()

    runner = engine_of(llm).runner
    pool_shape = rf"f32\[{len(runner.experts.buffers[0].pools[0].gate.weight)},(32,64|64,32)\]\S* "
    for text in (runner.programs.step(bucket).as_text() for bucket in runner.buckets):
        assert re.search(pool_shape + r"parameter\(", text)
        assert not re.search(pool_shape + r"copy\(", text)  # The slots are written in place.

    # A prompt of one step reads each of its experts once, in waves, and then has some of them.
    llm.release_cache()
    llm.stats(reset=True)
    routes = llm.generate(PROMPTS[0], greedy(1, routed_experts=True))[0].outputs[0].routed_experts
    used, stats = sum(len(np.unique(routes[:, layer])) for layer in range(LAYERS)), llm.stats()
    assert (stats.expert_cache_hits, stats.expert_cache_misses, stats.expert_cache_hit_rate) == (0, used, 0)
    assert stats.expert_bytes_read == used * EXPERT_BYTES
    llm.generate(PROMPTS[0], greedy(1))
    again = llm.generate(PROMPTS[0], greedy())[0]
    assert (again.token_ids, again.num_cached_tokens) == (expected("granite")["greedy"][0].tolist(), 20)
    families = text_string_to_metric_families(Metrics(llm.stats, "tiny").text().decode())
    shown = {sample.name: sample.value for family in families for sample in family.samples}
    assert 0 < shown["moe_jax:expert_cache_hit_rate"] == llm.stats().expert_cache_hit_rate < 1
    assert shown["moe_jax:expert_bytes_read_total"] == llm.stats().expert_bytes_read

    for use in (lambda model: model(PROMPTS), lambda model: moe_jax.train.export(model, tmp_path / "out"), LLM):
        with pytest.raises(MoEJaxError, match="expert_cache"):
            use(llm.model)

    stream = llm.stream(PROMPTS[1], greedy(40))
    next(stream)
    os.truncate(folder / "model.safetensors", 4096)
    with pytest.raises(MoEJaxError, match=r"model\.safetensors was changed while the model was running"):
        list(stream)
    shutil.copy(GRANITE / "model.safetensors", folder)  # The slots and the pages are not trusted again.
    with pytest.raises(MoEJaxError, match="Load the model again"):
        llm.generate(PROMPTS[1], greedy())
    llm.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "dtp2"}, "cannot be used with layout dtp2, which cuts each expert"),
        ({"layout": "fsdp2"}, "cannot be used with layout fsdp2"),
        ({"layout": "dep2", "num_slots": 10}, "cannot be used with num_slots"),
        ({"layout": "dep2", "load_balancer": {"num_slots": 10}}, "cannot be used with load_balancer"),
        ({"disaggregation": {"prefill": [{}]}}, "cannot be used with disaggregation"),
        ({"kernels": "unsorted"}, "cannot be used with kernels='unsorted'"),
        ({"model": FIXTURES / "llama"}, "cannot be used with a model that has no experts"),
        ({"expert_cache": {"size": 2}}, "size is 2 bytes, and this model needs 12,288 at least"),
        ({"expert_cache": {"size": "1000TB"}, "num_layers": 1}, None),
        ({"expert_cache": "2GiB"}, "Invalid expert_cache '2GiB'"),
        ({"expert_cache": {"tier": "tape"}}, "Invalid tier 'tape'"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_weight_is_read(options, message, monkeypatch):
    def read(*arguments):
        raise MoEJaxError("It was accepted.")

    monkeypatch.setattr("moe_jax.checkpoint.load.Loader.read", read)
    with pytest.raises(MoEJaxError, match=message or "It was accepted"):
        LLM(**{"model": GRANITE, "expert_cache": True} | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cache", "options"),
    [
        # With biases and interleaved rows, and in chunks.
        ("gpt_oss_mxfp4", {"size": "12KB"}, {"layout": "dep2", "moe_max_num_tokens": 16}),
        ("gpt_oss_mxfp4", {"size": "20KB", "tier": "host"}, {}),
        extra("granite", {"size": 12_288}, {}),  # One slot.
        extra("granite", {"size": "40KB"}, {"layout": "dep4", "exchange": "all_to_all"}),
        extra("granite", {"size": "40KB"}, {"layout": "dp2-tep2"}),
        extra("granite", {"size": "40KB", "tier": "host"}, {"layout": "tep2"}),
        extra("granite", {"size": "40KB"}, {"kernels": "xla", "dtype": "float16"}),
        extra("granite", {"size": "40KB"}, {"kernels": f"xla,grouped_matmul=triton,permute=triton,{TRITON}"}),
        extra("granite", {"size": "20KB"}, {"quantize": "int4", "calibration": ["The sea is wide. " * 20]}),
        extra("granite", {"size": "40KB"}, {"random_weights": True, "quantize": "int8", "seed": 3}),
        extra("gpt_oss", {"size": "30KB", "tier": "host"}, {"random_weights": True}),
        extra("deepseek_v3_fp8", {"size": "60KB"}, {"activations": "fp8"}),
        extra("qwen3_next", {"size": "8KB"}, {}),  # With a gated shared expert.
        extra("kimi_k25_int4", {"size": "12KB"}, {"layout": "tep2"}),
    ],
)
def test_it_gives_the_resident_models_bits(name, cache, options):
    check_equals_resident(FIXTURES / name, cache, **options)


@pytest.mark.slow
@pytest.mark.parametrize("case", [extra(case) for case in quantised_files.CASES])
def test_so_does_every_format(case, tmp_path):
    folder = quantised_files.write_packed(tmp_path, case)
    experts = memory.total_bytes(moe_jax.load(folder).layers[0].moe.experts)
    check_equals_resident(folder, {"size": experts // 2}, [[1, 2, 3, 4, 5]])


@pytest.mark.matrix
def test_so_does_a_gpus_way_to_the_disk_with_a_kernel_that_wants_its_tiles_in_order(monkeypatch):
    def matmul(kernel, x, projections, tiles, *, whole=Xla.matmul, **options):
        live = np.arange(1, len(tiles.expert)) < tiles.occupied
        is_sorted = (~live | (tiles.expert[1:] >= tiles.expert[:-1])).all()
        return jax.numpy.where(is_sorted, whole(kernel, x, projections, tiles, **options), np.nan)

    monkeypatch.setattr(tiers, "DiskOnCpu", tiers.Disk)
    monkeypatch.setattr(GroupedMatmul, "any_order", False)
    monkeypatch.setattr(Xla, "matmul", matmul)
    jax.clear_caches()
    check_equals_resident(GRANITE, {"size": "70KB"}, kernels="xla")
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", extra("ngram")])
def test_drafts_and_preemption_leave_transformers_tokens(method, tmp_path):
    wanted, cache = expected("glm_5"), {"max_tokens": 56, "tokens_per_block": 4}
    options = {"dtype": "float32", "speculative": {"method": method}, "kv_cache": cache}
    with start(with_draft_layer("glm_5", tmp_path), expert_cache={"size": "20KB"}, **options) as llm:
        assert tokens_of(llm.generate(wanted["input_ids"], greedy())) == wanted["greedy"].tolist()
        stats = llm.stats()
    assert stats.expert_cache_misses
    assert stats.preemptions
    assert stats.draft_tokens or method == "ngram"


@pytest.mark.slow
def test_a_server_whose_file_vanishes_fails_its_requests_with_the_cause(tmp_path):
    async def answer(llm):
        return (await llm.generate(PROMPTS[0], greedy()))[0].token_ids

    options = SMALL | {"dtype": "float32", "expert_cache": {"size": "1GB"}}
    with keep_largest_steps(AsyncLLM(copy_checkpoint(GRANITE, tmp_path), **options)) as llm:
        assert asyncio.run(answer(llm)) == expected("granite")["greedy"][0].tolist()
        (pool,), _ = engine_of(llm).runner.experts.buffers[0]
        assert len(pool.gate.weight) == LAYERS * EXPERTS
        (tmp_path / "model.safetensors").unlink()
        with pytest.raises(MoEJaxError, match=r"model\.safetensors was removed"):
            asyncio.run(answer(llm))


@pytest.mark.matrix
def test_a_job_takes_the_flags(tmp_path):
    (tmp_path / "in").write_text(json.dumps({"id": 1, "token_ids": PROMPTS[0]}))
    flags = f"--model {GRANITE} --dtype float32 --input {tmp_path}/in --output {tmp_path}/out --temperature 0"
    generate.main([*flags.split(), "--max-tokens=8", "--ignore-eos", "--expert-cache-size=100KB"])
    assert str(expected("granite")["greedy"][0].tolist()) in (tmp_path / "out").read_text()
