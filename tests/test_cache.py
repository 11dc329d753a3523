"""The KV cache in a running engine: whatever happens to the pages, the tokens are the same."""

import errno
import functools
import gc
import os
import tracemalloc

import jax
import numpy as np
import pytest

import moe_jax
from moe_jax import LLM, MoEJaxError, SamplingParams
from tests.helpers import FIXTURES, GRANITE, assert_close, assign, compilations, engine_of, expected, greedy, tokens_of

MODELS = {"qwen3": "ttp2ep2", "gpt_oss": "single", "kimi_k2": "dep2", "glm_5": "single"}
SEEDED = SamplingParams(seed=5, temperature=2, max_tokens=8, ignore_eos=True, routed_experts=True)
PARAMS = [greedy(routed_experts=True), SEEDED]
PROGRAMS = {}


@functools.cache
def model_of(name):
    return moe_jax.load(FIXTURES / name, layout=MODELS[name], dtype="float32")


def engine(name, **cache):
    """Room for 60 tokens on a rank. Engines of one model and manager share their compiled steps."""
    cache = {"manager": "v2", "tokens_per_block": 4, "max_tokens": 60} | cache
    llm = LLM(model_of(name), max_batch_size=4, max_num_tokens=16, kv_cache=cache)
    engine_of(llm).runner.buckets = engine_of(llm).runner.buckets[-2:]
    engine_of(llm).runner.programs.compiled = PROGRAMS.setdefault(
        (name, cache["manager"] if name == "gpt_oss" else None), {}
    )
    return llm


def flood(llm):
    llm.generate([[i] * 28 for i in range(3, 11)], greedy(2))


def assert_same(outputs, wanted):
    assert tokens_of(outputs) == tokens_of(wanted)
    for output, other in zip(outputs, wanted, strict=True):
        np.testing.assert_array_equal(output.outputs[0].routed_experts, other.outputs[0].routed_experts)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_tokens_and_routes_are_the_same_whatever_happens_to_the_pages(name, tmp_path):
    prompts, llm = expected(name)["input_ids"].tolist(), engine(name)
    alone = [llm.generate(prompt, params)[0] for prompt, params in zip(prompts, PARAMS, strict=True)]
    assert alone[0].token_ids == expected(name)["greedy"][0].tolist()
    assert_same(engine(name).generate(prompts, PARAMS), alone)

    assert_same(again := llm.generate(prompts[1:], SEEDED), alone[1:])
    assert again[0].num_cached_tokens == 20
    on_disk = engine(name, host_cache_size=0, disk_cache_size=2**24, disk_cache_path=tmp_path)
    for tiered, counter in ((engine(name), "pages_from_host"), (on_disk, "pages_from_disk")):
        tiered.generate(prompts, PARAMS)
        flood(tiered)
        assert_same(back := tiered.generate(prompts, PARAMS), alone)
        assert [output.num_cached_tokens for output in back] == [20, 20]
        assert getattr(tiered.stats(), counter) >= 10

    crowd, params = (
        [prompt[:5] for prompt in np.reshape(prompts, (8, 6)).tolist()],
        SamplingParams(max_tokens=30).over(SEEDED),
    )
    apart = [llm.generate(prompt, params)[0] for prompt in crowd]
    for manager in ("v1", "v2"):
        pressed = engine(name, manager=manager, enable_block_reuse=False)
        assert_same(pressed.generate(crowd, params), apart)
        assert pressed.stats().preemptions or (name, manager) == ("gpt_oss", "v2")
        assert bool(pressed.stats().recomputed_tokens) == (manager == "v1")


@pytest.mark.slow
def test_routes_and_logprobs_are_those_of_the_cache_free_model():
    llm, prompt = engine("kimi_k2"), expected("kimi_k2")["input_ids"][0].tolist()
    (output,) = llm.generate(prompt, SamplingParams(n=3, logprobs=0).over(SEEDED))
    assert llm.stats().cached_tokens == 2 * 20
    ids = np.array([prompt + sample.token_ids for sample in output.outputs])
    logits, aux = llm.model(ids[:, :-1], return_aux=True)
    np.testing.assert_array_equal([sample.routed_experts for sample in output.outputs], aux.ids)
    reported = [[step[t].logprob for t, step in zip(s.token_ids, s.logprobs, strict=True)] for s in output.outputs]
    assert_close(reported, np.take_along_axis(jax.nn.log_softmax(logits), ids[:, 1:, None], -1)[:, 23:, 0], 1e-4)


@pytest.mark.parametrize("fault", ["full", "damaged"])
def test_a_failing_disk_falls_back_to_recompute(fault, tmp_path, monkeypatch, caplog):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", full if fault == "full" else lambda fd, data, at: write(fd, data[::-1], at))
    llm, wanted = (
        engine("gpt_oss", host_cache_size=0, disk_cache_size=2**24, disk_cache_path=tmp_path),
        expected("gpt_oss"),
    )
    llm.generate(wanted["input_ids"], greedy())
    flood(llm)
    outputs = llm.generate(wanted["input_ids"], greedy())
    assert (tokens_of(outputs), outputs[0].num_cached_tokens) == (wanted["greedy"].tolist(), 0)
    assert llm.stats().pages_lost
    assert "disk tier is losing pages" in caplog.text


@pytest.mark.slow
def test_pages_are_offered_only_once_written_and_only_within_a_salt():
    llm, wanted = engine("glm_5"), expected("glm_5")
    request = llm.add_request(prompt := wanted["input_ids"][0], greedy())
    assert llm.step() == []
    assert llm.abort(request)
    for cached, salt in ((16, None), (20, None), (0, "other")):
        (output,) = llm.generate(prompt, greedy(cache_salt=salt))
        assert (output.num_cached_tokens, output.token_ids) == (cached, wanted["greedy"][0].tolist())


@pytest.mark.slow
def test_new_weights_drop_the_prefixes_and_compile_nothing():
    options = {"layout": "dep2", "dtype": "float32"}
    llm, prompt = LLM(GRANITE, **options, max_batch_size=1, kv_cache={"tokens_per_block": 4}), list(range(3, 12))
    other = moe_jax.load(GRANITE, **options)
    assign(other.layers[0].attention.v.weight, -np.asarray(other.layers[0].attention.v.weight[...]))
    before = llm.generate(prompt, greedy(2, logprobs=0))
    with compilations() as compiled:
        llm.update_weights(other)
        (after,) = llm.generate(prompt, greedy(2, logprobs=0))
    assert (compiled, after.num_cached_tokens) == ([], 0)
    assert_close(
        after.outputs[0].logprobs[0][after.token_ids[0]].logprob, jax.nn.log_softmax(other([prompt]))[0, -1].max(), 1e-4
    )
    assert [after] != before

    llm.update_weights(moe_jax.load(GRANITE, layout="tep4", num_slots=12))  # In bfloat16, as the file is.
    assert llm.generate(prompt, greedy(2, logprobs=0)) == before
    with pytest.raises(MoEJaxError, match=r"embedding.weight is \[259, 32\] in the new weights, but \[259, 64\]"):
        llm.update_weights(model_of("glm_5"))


def test_releasing_the_cache_frees_it_and_loses_no_request():
    llm, wanted = engine("glm_5"), expected("glm_5")
    llm.add_request(wanted["input_ids"][0], greedy(), request_id="a")
    outputs = [output for _ in range(5) for output in llm.step()]
    held = sum(x.nbytes for x in jax.live_arrays())
    llm.release_cache()
    assert held - sum(x.nbytes for x in jax.live_arrays()) >= 60 * 2 * (24 + 16) * 4
    llm.restore_cache()
    with pytest.raises(MoEJaxError, match="no open request has, not 'a'"):
        llm.add_request([1], request_id="a")
    while llm.has_unfinished_requests():
        outputs += llm.step()
    assert [(output.request_id, output.token_ids) for output in outputs] == [("a", wanted["greedy"][0].tolist())]


@pytest.mark.slow
def test_a_soak_finishes_every_request_in_flat_memory():
    cache = {"manager": "v2", "tokens_per_block": 4, "max_tokens": 48, "host_cache_size": 2**16}
    balancer = {"num_slots": 10, "layer_updates_per_iter": 1}
    llm = LLM(
        FIXTURES / "gpt_oss",
        layout="dep2",
        max_batch_size=16,
        max_num_tokens=32,
        kv_cache=cache,
        load_balancer=balancer,
    )
    engine_of(llm).runner.buckets = engine_of(llm).runner.buckets[-2:]
    llm.warm_up()
    rng, stems, open_requests, sizes = np.random.default_rng(0), expected("gpt_oss")["input_ids"], {}, []
    for i in range(2000):
        params = SamplingParams(
            n=1 + (i % 7 == 0),
            max_tokens=1 + i % 4 + 20 * (i % 40 < 3),
            logprobs=i % 2 or None,
            routed_experts=i % 5 == 0,
        )
        open_requests[llm.add_request([*stems[i % 2, : rng.integers(20)], rng.integers(259)], params)] = params
        if i % 11 == 0:
            assert llm.abort(victim := rng.choice(list(open_requests)).item())
            del open_requests[victim]
        while len(open_requests) > (0 if i % 250 == 249 else 40):
            for output in llm.step():
                assert (output.error, len(output.outputs)) == (None, open_requests.pop(output.request_id).n)
        if i in (1249, 1499, 1999):
            gc.collect()
            sizes.append((len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]))
            tracemalloc.start()
    tracemalloc.stop()
    stats = llm.stats()
    assert min(stats.preemptions, stats.pages_from_host, stats.slots_moved) > 0
    assert sizes[2][0] <= sizes[0][0] + 8
    assert sizes[2][1] - sizes[1][1] < 200_000
    assert not any(manager.users for manager in engine_of(llm).scheduler.managers)


@pytest.mark.parametrize(
    ("name", "cache", "manager"),
    [
        ("kimi_k2", {}, "v1"),
        ("kimi_k25_int4", {"max_tokens": 64}, "v2"),
        ("kimi_k25_int4", {"manager": "v1"}, "v1"),
        ("gpt_oss", {"manager": "auto"}, "v2"),
        ("granite", {"host_cache_size": 10**6}, "v2"),
    ],
)
def test_the_user_overrides_the_model_which_overrides_the_library(name, cache, manager):
    assert LLM(FIXTURES / name, kv_cache=cache).config.kv_cache.manager == manager


def test_the_pool_can_be_a_share_of_free_memory(monkeypatch):
    monkeypatch.setattr("moe_jax.engine.sizes.free_bytes", lambda partition: 2**20)
    llm = LLM(GRANITE, kv_cache={"free_gpu_memory_fraction": 0.03})
    assert llm.config.kv_cache.max_tokens == 224  # 128 bytes a token, in pages of 32.
    with pytest.raises(MoEJaxError, match="at most 223"):
        llm.generate([1] * 300)
