"""The cache's size where nobody gave one, and the scales of its FP8 pages."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import MoEJaxError, generate
from moe_jax.checkpoint.memory import free_host_memory
from moe_jax.engine.config import EngineConfig, KVCacheConfig
from tests.helpers import FIXTURES, GRANITE, copy_checkpoint, engine_of, expected, extra, greedy, tokens_of

SMALL = {"dtype": "float32", "num_layers": 1, "max_batch_size": 2, "kv_cache": {"tokens_per_block": 4}}


@pytest.fixture
def long_model(tmp_path):
    return copy_checkpoint(GRANITE, tmp_path, max_position_embeddings=2**17)


def pool_tokens(llm):
    plan = engine_of(llm).runner.cache.plan
    return plan.num_pages * plan.page_size


def free_for(monkeypatch, llm, tokens):
    """So much is free that a growing pool may hold this many tokens, counting what it holds now."""
    token_bytes = sum(x.nbytes for x in jax.tree.leaves(engine_of(llm).runner.cache.buffers)) // pool_tokens(llm)
    monkeypatch.setattr("moe_jax.engine.cache.pages.free_host_memory", lambda: int(tokens * token_bytes / 0.8) + 1)


def test_a_reply_runs_past_the_first_pool_which_grows_only_then(monkeypatch):
    """The first pool is made tiny here, so that transformers' tokens can be the oracle."""
    monkeypatch.setattr("moe_jax.engine.engine._HEADROOM", 3)
    monkeypatch.setattr("moe_jax.engine.setup.resolve", lambda *_: (tiny_first_pool(), {}))
    wanted = expected("qwen3")
    llm = moe_jax.LLM(FIXTURES / "qwen3", dtype="float32")
    engine_of(llm).runner.buckets = engine_of(llm).runner.buckets[-1:]
    stream = llm.stream(wanted["input_ids"][0], greedy())
    tokens, sizes = zip(*((delta.token_id, pool_tokens(llm)) for delta in stream), strict=True)
    assert (list(tokens), sizes[0], sizes[-1]) == (wanted["greedy"][0].tolist(), 30, 60)


def test_prompts_that_fit_only_one_at_a_time_give_the_pool_its_whole_limit(monkeypatch):
    monkeypatch.setattr("moe_jax.engine.setup.resolve", lambda *_: (tiny_first_pool(max_batch_size=2), {}))
    wanted = expected("qwen3")
    llm = moe_jax.LLM(FIXTURES / "qwen3", dtype="float32")
    engine_of(llm).runner.buckets = engine_of(llm).runner.buckets[-1:]
    assert pool_tokens(llm) == 30
    outputs = llm.generate(wanted["input_ids"], greedy(4))  # Each has 24 tokens.
    assert tokens_of(outputs) == wanted["greedy"][:, :4].tolist()
    assert pool_tokens(llm) == llm.model.config.max_positions


def tiny_first_pool(max_batch_size=1):
    cache = KVCacheConfig.model_construct({"tokens_per_block"}, tokens_per_block=2, max_tokens=30)
    return EngineConfig(max_batch_size=max_batch_size, max_num_tokens=32, kv_cache=cache)


def test_by_default_the_limit_is_the_context_or_what_memory_holds(long_model, monkeypatch):
    llm = moe_jax.LLM(long_model, **SMALL)
    assert (llm.reader.max_seq_len, pool_tokens(llm)) == (2**17, 8192)
    assert pool_tokens(moe_jax.LLM(long_model, max_seq_len=16384, **SMALL)) == 16384
    free_for(monkeypatch, llm, 20_000)
    with pytest.raises(MoEJaxError, match="at most 19999 leave room"):
        moe_jax.LLM(long_model, **SMALL).generate([5] * 20_000)
    with pytest.raises(MoEJaxError, match="max_seq_len = 30000 is more than the free memory can cache"):
        moe_jax.LLM(long_model, max_seq_len=30_000, **SMALL)
    with pytest.raises(MoEJaxError, match="the free memory holds a cache of only 20,000 tokens"):
        llm.generate([5] * 30_000)  # Something else has taken the memory since it started.


@pytest.mark.slow
def test_a_long_prompt_is_answered_beside_a_short_one_as_by_a_cache_that_was_given(long_model):
    prompts, params = [[5, 6, 7], np.random.default_rng(0).integers(3, 259, 9000)], greedy(20)
    given = moe_jax.LLM(long_model, **SMALL | {"kv_cache": {"max_tokens": 16384}})
    assert tokens_of(moe_jax.LLM(long_model, **SMALL).generate(prompts, params)) == tokens_of(
        given.generate(prompts, params)
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", extra("max_seq_len: 16384"), extra("disaggregation.prefill: [{}]")])
def test_generate_answers_a_long_prompt_on_a_cpu(long_model, capsys, options):
    (config := long_model / "options.yaml").write_text(options)
    given = ["--num-layers=1", "--prompt-ids", "5," * 9000, "--max-tokens=4", "--ignore-eos", "--json"]
    generate.main([f"--model={long_model}", f"--config={config}", *given])
    assert len(json.loads(capsys.readouterr().out)["token_ids"]) == 4


def test_the_page_cache_counts_as_free_within_any_control_groups_limit(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("proc/meminfo", "MemTotal: 900 kB\nMemFree: 10 kB\nMemAvailable: 800 kB\n")
    assert free_host_memory(tmp_path) == 800 * 1024
    write("proc/self/cgroup", "0::/job/task\n")
    write("sys/fs/cgroup/job/task/memory.max", "max\n")
    write("sys/fs/cgroup/job/memory.max", "5000\n")
    write("sys/fs/cgroup/job/memory.stat", "anon 1000\nfile 3900\n")
    assert free_host_memory(tmp_path) == 4000


@pytest.mark.parametrize(
    ("name", "factors", "scales"),
    [
        ("qwen3", {"k_norm": 1, "q_norm": -1, "v_proj": 1, "o_proj": -1}, ["k_proj.k_scale", "v_proj.v_scale"]),
        extra("mixtral", {"k_proj": 1, "q_proj": -1, "v_proj": 1, "o_proj": -1}, ["k_scale", "v_scale"]),
        extra("kimi_k2", {"kv_a_layernorm": 1, "kv_b_proj": -1}, ["k_proj.k_scale"]),
    ],
)
def test_an_fp8_cache_follows_a_checkpoints_scales(name, factors, scales, tmp_path):
    """Keys and values that are 1,024 times as large, and would be clipped, round as before under a scale of 1,024."""
    tensors, attention = load_file(FIXTURES / name / "model.safetensors"), "model.layers.0.self_attn"
    for module, power in factors.items():
        tensors[f"{attention}.{module}.weight"] *= 1024.0**power
    tensors |= {f"{attention}.{scale}": np.array(1024, np.float32) for scale in scales}
    save_file(tensors, copy_checkpoint(FIXTURES / name, tmp_path) / "model.safetensors")

    def scores(folder):
        llm = moe_jax.LLM(folder, **SMALL | {"kv_cache": {"dtype": "fp8", "max_tokens": 64}})
        (output,) = llm.generate(ids := [5, 9, 77, 30, 8, 41], greedy(1, prompt_logprobs=0))
        return [entry[id].logprob for entry, id in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]

    # Latent attention's rotary lanes are not enlarged here, so they lose some of their digits.
    assert scores(tmp_path) == pytest.approx(scores(FIXTURES / name), abs=0.3 if name == "kimi_k2" else 1e-4)
