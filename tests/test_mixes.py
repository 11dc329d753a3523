"""Random mixes of every feature, from several threads, against what each request gets alone in a plain engine."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from moe_jax import LLM, SamplingParams
from tests.helpers import (
    FIXTURES,
    GRANITE,
    assert_no_page_is_held,
    copy_checkpoint,
    extra,
    keep_largest_steps,
    with_draft_layer,
)

STRUCTURES = [
    {"regex": "(ab|cd){3,12}"},
    {"choice": ["abab", "ababab", "cd"]},
    {"json": {"type": "array", "items": {"enum": [1, 2]}, "minItems": 4}},
    {"grammar": 'start: "ab"+ "c"'},
]
BALANCED = {"layout": "dep2", "load_balancer": {"num_slots": 10, "layer_updates_per_iter": 1}}


def random_request(rng, stems, letters):
    options = {
        "temperature": 0,
        "n": 2,
        "top_k": 5,
        "top_p": 0.8,
        "min_p": 0.1,
        "repetition_penalty": 1.3,
        "presence_penalty": -1.5,
        "frequency_penalty": 0.3,
        "min_tokens": 4,
        "logit_bias": {letters[0]: 6, 2: 3},
        "stop": ["bab", "dd"],
        "stop_token_ids": [letters[3]],
        "ignore_eos": True,
        "logprobs": 1,
        "prompt_logprobs": 1,
        "routed_experts": True,
        "cache_salt": "other",
    }
    values = {name: value for name, value in options.items() if rng.random() < (0.5 if name == "temperature" else 0.2)}
    values |= rng.choice([{}, {"allowed_token_ids": letters}, {"structured_outputs": rng.choice(STRUCTURES)}])
    prompt = [*stems[rng.integers(len(stems))][: rng.integers(24)], int(rng.choice(letters))]
    return prompt, SamplingParams(seed=rng.integers(100), max_tokens=rng.integers(4, 30), **values)


def assert_same(output, wanted):
    def values(entries):
        return [(token, entry[token].logprob) for entry in entries or () if entry for token in sorted(entry)] or [
            (0, 0)
        ]

    assert output.error is None
    np.testing.assert_allclose(values(output.prompt_logprobs), values(wanted.prompt_logprobs), atol=1e-3)
    for ours, theirs in zip(output.outputs, wanted.outputs, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        np.testing.assert_allclose(values(ours.logprobs), values(theirs.logprobs), atol=1e-3)
        np.testing.assert_array_equal(ours.routed_experts, theirs.routed_experts)


@pytest.mark.parametrize(
    ("name", "method", "manager", "options", "seed"),
    [
        pytest.param("gpt_oss", "ngram", "v2", {}, 0, marks=pytest.mark.slow),
        pytest.param("glm_5", "mtp", "v2", BALANCED | {"disaggregation": {"prefill": [{}]}}, 1, marks=pytest.mark.slow),
        extra("gpt_oss", "ngram", "v1", BALANCED | {"disaggregation": {"prefill": [{}]}}, 2),
        extra("deepseek_v3_fp8", "mtp", "v1", {}, 3),
        pytest.param("qwen3_5", None, "v2", {"layout": "dep2"}, 5, marks=pytest.mark.slow),
        extra("qwen3_next", "ngram", "v1", {"disaggregation": {"prefill": [{}]}}, 6),
        extra("glm_5_2", "ngram", "v2", {}, 7),
        extra("mixtral", None, "v2", {"layout": "dep2"}, 4),
    ],
)
def test_each_request_gets_what_it_gets_alone(name, method, manager, options, seed, tmp_path):
    folder = with_draft_layer(name, tmp_path) if method == "mtp" else copy_checkpoint(FIXTURES / name, tmp_path)
    shutil.copy(GRANITE / "tokenizer.json", folder)
    # All are named, or transformers adds Qwen's own, for which the model has no room.
    (folder / "tokenizer_config.json").write_text(
        json.dumps({f"{kind}_token": "<eos>" for kind in ("eos", "pad", "unk")})
    )
    cache = {"manager": manager, "tokens_per_block": 4, "max_tokens": 60}
    cache |= {"host_cache_size": 2**16} if manager == "v2" else {}
    speculative = method and {"method": method, "num_speculative_tokens": 3}
    sizes = {"dtype": "float32", "max_batch_size": 6, "max_num_tokens": 12}
    llm = keep_largest_steps(LLM(folder, kv_cache=cache, speculative=speculative, **sizes, **options))
    alone = LLM(folder, dtype="float32", max_batch_size=1, max_num_tokens=1, kv_cache={"enable_block_reuse": False})

    rng, letters = np.random.default_rng(seed), llm.tokenizer.encode("abcd", add_special_tokens=False)
    stems = [rng.choice(letters[:2], 24).tolist(), rng.integers(3, 259, 24).tolist()]
    requests = [random_request(rng, stems, letters) for _ in range(160)]
    wanted = [alone.generate(*request)[0] for request in requests]

    def generate(indices):
        for some in itertools.batched(indices, 4):
            outputs = llm.generate(*zip(*(requests[i] for i in some), strict=True))
            for i, output in zip(some, outputs, strict=True):
                assert_same(output, wanted[i])

    def stream(indices):
        for i in indices:
            dropped = llm.stream(*requests[i - 1])
            next(dropped)
            deltas = list(llm.stream(*requests[i]))
            assert_same(deltas[-1].output, wanted[i])
            assert "".join(delta.text for delta in deltas if delta.sample == 0) == wanted[i].text

    def step(indices):
        for i in indices:
            llm.add_request(*requests[i], request_id=i)
            llm.add_request(*requests[i - 1], request_id="cancelled")
            outputs = [output for _ in range(i % 5) for output in llm.step()]
            llm.abort("cancelled")
            if i % 16 == 3:
                llm.release_cache()
            while i == indices[-1] and llm.has_unfinished_requests():
                outputs += llm.step()
            for output in outputs:
                assert_same(output, wanted[i - 1 if output.request_id == "cancelled" else output.request_id])

    with ThreadPoolExecutor(4) as pool:
        for task in [pool.submit(work, range(i, 160, 4)) for i, work in enumerate([generate, generate, stream, step])]:
            task.result()
    stats = llm.stats()
    assert min(stats.preemptions, stats.cached_tokens) > 0
    assert 0 < stats.accepted_tokens < stats.draft_tokens or not method
    assert_no_page_is_held(llm)
