"""Sampling options, against NumPy: on made-up logits, and in an engine, whose reference is the cache-free model."""

import functools
import json
import types

import jax
import numpy as np
import pytest

from moe_jax import LLM, Layout, MoEJaxError, SamplingParams
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.engine.runner.tables import SlotTable
from moe_jax.engine.sampling.logprobs import logprobs_of, lower_scorer
from moe_jax.engine.sampling.sampler import LogitRows, lower_sampler, sample, table_columns, write_row
from moe_jax.engine.setup import prepare
from moe_jax.sharding import Partition
from tests import oracle
from tests.helpers import (
    GRANITE,
    assert_close,
    compilations,
    copy_checkpoint,
    expected,
    extra,
    greedy,
    keep_largest_steps,
)

ROWS = 10_000
PROBS = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = np.log(PROBS, dtype=np.float32) + 2  # Two are negative.
PROMPTS = expected("granite")["input_ids"].tolist()
SMALL = {"dtype": "float32", "max_batch_size": 4, "max_num_tokens": 10, "kv_cache": {"tokens_per_block": 4}}
compiled_sample = jax.jit(functools.partial(sample, max_drafts=0), static_argnames="bits_at_once")


def table_for(params, prompt, so_far):
    table = SlotTable(Partition(Layout()), 1, table_columns(len(LOGITS)), batch=8)
    request = types.SimpleNamespace(
        params=params, prompt=Prompt(None, prompt, params, 10**6), tokens=[*prompt, *so_far]
    )
    vars(request).update(slot=0, seed=1, sample=0, ending=types.SimpleNamespace(end_ids=()))
    write_row(table, request, len(LOGITS))
    table.flush()
    return table.array


def draw(params, prompt=(0,), so_far=(), bits_at_once=1):
    """Many draws for one request, each with the noise of another place in the sample."""
    rows = LogitRows(np.zeros(ROWS, np.int32), np.arange(ROWS, dtype=np.int32), np.full(ROWS, -1, np.int32))
    arrays = np.zeros(1, np.int32), np.tile(LOGITS, (ROWS, 1)), rows, np.zeros((ROWS, 1), np.int32)
    return jax.device_get(compiled_sample(table_for(params, prompt, so_far), *arrays, bits_at_once=bits_at_once))


def assert_shares(tokens, weights):
    shares, wanted = np.bincount(tokens, minlength=len(weights)) / len(tokens), np.divide(weights, np.sum(weights))
    np.testing.assert_array_equal(shares > 0, wanted > 0)
    np.testing.assert_allclose(shares, wanted, atol=0.018)


@pytest.mark.parametrize(
    ("values", "weights"),
    [
        ({}, PROBS),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-4}, [0, 1, 0, 0, 0]),
        ({"temperature": 0.5}, PROBS**2),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0.69}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.71}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0, 0]),  # 0.4 is 57% of what top-k leaves.
        ({"min_p": 0.3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 0.16, 0, 0.09, 0]),
        ({"min_p": 0.3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),  # 0.7 is 82% of what min-p leaves.
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        ({"allowed_token_ids": [0, 2], "top_k": 1}, [1, 0, 0, 0, 0]),
        ({"logit_bias": {"2": np.log(8), 1: -1000}}, [0.1, 0, 0.4, 0.3, 0.15]),
        ({"repetition_penalty": 1e-300, "logit_bias": {0: 5}}, [1, 0, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("bits_at_once", [1, 4], ids=["as on a CPU", "as on a GPU"])
def test_tokens_follow_the_filtered_distribution(values, weights, bits_at_once):
    assert_shares(draw(SamplingParams(**values), bits_at_once=bits_at_once).tokens, weights)


@pytest.mark.parametrize(
    "values",
    [
        {"repetition_penalty": 3},
        {"presence_penalty": 1},
        {"frequency_penalty": -0.5},
        {"repetition_penalty": 2, "presence_penalty": -1, "frequency_penalty": 0.7, "logit_bias": {0: 2}, "min_p": 0.2},
    ],
)
def test_penalties_count_the_prompt_and_the_sample_as_vllm_does(values):
    params, prompt, so_far = SamplingParams(temperature=0.8, **values), [0, 1, 1], [3, 3, 3, 2]
    assert_shares(draw(params, prompt, so_far).tokens, oracle.next_token_probabilities(LOGITS, params, prompt, so_far))


def test_a_draft_is_penalised_in_the_rows_after_it_and_counted_only_if_it_is_right():
    params, wanted = greedy(frequency_penalty=0.6), []
    for _ in range(6):
        wanted.append(int(oracle.next_token_probabilities(LOGITS, params, [0], wanted).argmax()))
    table, last, found = table_for(params, [0], []), np.zeros(1, np.int32), []
    run = jax.jit(functools.partial(sample, max_drafts=4))
    for drafts in ([*wanted[:3], 2], [wanted[4], 2, 2, 2]):
        rows = LogitRows(np.zeros(5, np.int32), np.arange(5), np.array([-1, *drafts]))
        table, last, tokens, _ = run(table, last, np.tile(LOGITS, (5, 1)), rows, np.zeros((5, 1), np.int32))
        found += [token for token in tokens.tolist() if token >= 0]
    assert found == wanted == [1, 3, 1, 3, 4, 1]


def test_logprobs_are_from_before_the_temperature_and_the_penalties():
    *_, tokens, logprobs = draw(SamplingParams(temperature=3, logprobs=0, repetition_penalty=2, logit_bias={2: 1}))
    assert_close(logprobs.logprob, np.log(PROBS)[tokens])
    np.testing.assert_array_equal(logprobs.rank, np.array([4, 1, 5, 2, 3])[tokens])
    assert logprobs.top_tokens[0].tolist() == [1, 3, 4, 0, 2]


def test_the_likeliest_of_a_large_vocabulary_are_found_and_ties_go_to_the_lower_id():
    logits = np.random.default_rng(0).normal(size=(4, 5003)).astype(np.float32)
    logits[1] = logits[1].round()  # Many ties.
    logits[2, -30:] += 9  # All are in the last two blocks, of which one is short.
    logits[3, 7:] = -np.inf
    found = jax.jit(logprobs_of)(logits, np.zeros(4, np.int32))
    np.testing.assert_array_equal(found.top_tokens, np.argsort(-logits, kind="stable")[:, :20])
    assert_close(found.top_logprobs[0], np.log(np.sort(oracle.softmax(logits[0]))[::-1][:20]))


@pytest.fixture(scope="module", params=["single", pytest.param("dep2", marks=pytest.mark.slow), extra("ttp2ep2")])
def llm(request):
    return keep_largest_steps(LLM(GRANITE, layout=request.param, **SMALL))


def logits_of(llm, ids):
    return np.asarray(llm.model([np.resize(ids, 64)]), np.float64)[0, : len(ids)]


def test_greedy_tokens_follow_numpy_under_every_option_and_none_compiles(llm):
    first = int(expected("granite")["greedy"][0, 0])
    options = [
        {"repetition_penalty": 1.5},
        {"presence_penalty": 2},
        {"frequency_penalty": 0.4},
        {},
        {"allowed_token_ids": range(50, 56), "frequency_penalty": 1, "logit_bias": {51: 3, 7: 100}},
        {"logit_bias": {2: 100}, "min_tokens": 5, "ignore_eos": False},
        {"stop_token_ids": [first], "min_tokens": 3, "logit_bias": {first: 50}, "prompt_logprobs": 1},
    ]
    params = [greedy(24, **values) for values in options]
    llm.warm_up()
    with compilations() as compiled:
        outputs = llm.generate([PROMPTS[0]] * len(params), params)
    assert not compiled
    assert [len(output.token_ids) for output in outputs] == [24] * 5 + [6, 4]
    for own, output in zip(params, outputs, strict=True):
        tokens = output.token_ids
        for count, logits in enumerate(logits_of(llm, PROMPTS[0] + tokens)[23:-1]):
            assert (
                oracle.next_token_probabilities(logits, own, PROMPTS[0], tokens[:count], [2]).argmax() == tokens[count]
            )
    assert len({tuple(output.token_ids) for output in outputs}) == len(options)


def test_a_stop_string_within_min_tokens_is_only_text(llm):
    letter = llm.tokenizer.encode("a", add_special_tokens=False)
    params = greedy(20, allowed_token_ids=letter, stop="aa", min_tokens=5)
    (output,) = llm.generate("b", params)
    assert (output.text, len(output.token_ids), output.finish_reason) == ("aaaa", 6, "stop")
    assert "".join(delta.text for delta in llm.stream("b", params)) == "aaaa"


def test_prompt_logprobs_are_right_in_chunks_and_after_a_prefix_hit(llm):
    llm.generate(PROMPTS, greedy(1))
    prompts = [*PROMPTS, PROMPTS[0][:11], [9]]
    for prompt, output in zip(prompts, llm.generate(prompts, greedy(2, prompt_logprobs=2, n=2)), strict=True):
        assert (output.prompt_logprobs[0], len(output.prompt_logprobs)) == (None, len(prompt))
        for token, entry, logits in zip(prompt[1:], output.prompt_logprobs[1:], logits_of(llm, prompt), strict=False):
            wanted, order = np.log(oracle.softmax(logits)), oracle.best(logits, len(logits)).tolist()
            assert {id: own.rank for id, own in entry.items()} == {
                id: order.index(id) + 1 for id in [token, *order[:2]]
            }
            assert_close([own.logprob for own in entry.values()], wanted[list(entry)], 1e-4)
    assert llm.generate(PROMPTS[0], greedy(1))[0].prompt_logprobs is None


def test_a_request_with_no_token_left_fails_alone(llm):
    only_a = llm.tokenizer.encode("a", add_special_tokens=False)
    llm.add_request([5], greedy(allowed_token_ids=only_a, structured_outputs={"regex": "ab"}), request_id="none")
    llm.add_request(PROMPTS[0], greedy(), request_id="plain")
    outputs = {}
    while llm.has_unfinished_requests():
        outputs |= {output.request_id: output for output in llm.step()}
    assert "No token is allowed" in outputs["none"].error
    assert outputs["plain"].token_ids == expected("granite")["greedy"][0].tolist()


def test_scoring_never_holds_a_steps_logits_and_sampling_never_copies_its_table():
    model, tokens = LLM(GRANITE, num_layers=1).model, 8192
    hidden = jax.ShapeDtypeStruct((tokens, model.config.hidden_size), model.runtime.dtype)
    assert lower_scorer(model, hidden).compile().memory_analysis().temp_size_in_bytes < tokens * 259 * 4 / 4
    sampler = lower_sampler(model.runtime.partition, 256, 1, 50_000, 2).compile()
    assert sampler.memory_analysis().temp_size_in_bytes < 256 * 50_000 * 4 / 10


@pytest.mark.parametrize("name", ["allowed_token_ids", "logit_bias"])
def test_a_token_outside_the_vocabulary_is_refused(llm, name):
    with pytest.raises(MoEJaxError, match=f"{name} holds 259"):
        llm.generate([5], SamplingParams(**{name: {259: 1} if name == "logit_bias" else [259]}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-0.1, float("nan"), float("inf"), "hot", None)],
        *[("max_tokens", value) for value in (0, 1.5, True)],
        *[("top_p", 0), ("top_p", 1.1), ("top_k", -2), ("n", 0), ("seed", -2), ("logprobs", 21)],
        *[("stop", ""), ("stop_token_ids", [-1]), ("min_p", 1.1), ("min_tokens", -1), ("prompt_logprobs", 21)],
        *[("repetition_penalty", 0), ("presence_penalty", 2.1), ("frequency_penalty", -2.1), ("allowed_token_ids", [])],
        *[("logit_bias", value) for value in ({"a": 1}, {0: float("nan")}, [1], dict.fromkeys(range(1025), 1))],
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(MoEJaxError, match=rf"Invalid {name}(\[0\])? "):
        SamplingParams(**{name: value})


def test_min_tokens_cannot_be_above_max_tokens():
    with pytest.raises(MoEJaxError, match="min_tokens = 17 is more than max_tokens = 16"):
        SamplingParams(min_tokens=17, max_tokens=16)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(MoEJaxError, match="Did you mean 'max_tokens'"):
        SamplingParams(max_new_tokens=3)


def test_the_models_generation_config_fills_in_what_is_not_given(tmp_path):
    stored = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 1, "do_sample": True}
    (copy_checkpoint(GRANITE, tmp_path) / "generation_config.json").write_text(json.dumps(stored))
    given = [SamplingParams(), SamplingParams(temperature=1, seed=-1)]
    prompts = prepare(tmp_path, {}).reader().completions([[5], [5]], given)
    assert [prompt.params.model_dump(exclude_defaults=True) for prompt in prompts] == [
        {"temperature": 0.6, "top_k": 20},
        {"top_k": 20},
    ]
