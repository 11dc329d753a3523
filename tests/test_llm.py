"""The engine. Its reference is the cache-free model, which other tests hold to transformers."""

import json

import jax
import numpy as np
import pytest

import moe_jax
from moe_jax import LLM, MoEJaxError, SamplingParams
from tests.helpers import (
    GRANITE,
    assert_close,
    assign,
    compilations,
    copy_checkpoint,
    engine_of,
    expected,
    greedy,
    tokens_of,
)

WANTED = expected("granite")
PROMPT, ANSWER = WANTED["input_ids"][0].tolist(), WANTED["greedy"][0].tolist()
PROMPTS = [np.random.default_rng(n).integers(3, 259, n).tolist() for n in (1, 40, 7, 22, 3, 13, 30)]
SMALL = {"max_batch_size": 4, "max_num_tokens": 16, "kv_cache": {"tokens_per_block": 4, "max_tokens": 64}}


def small_llm(layout):
    llm = LLM(GRANITE, layout=layout, dtype="float32", **SMALL)
    del engine_of(llm).runner.buckets[1]  # Decode steps of 1 and 4 are enough to compile.
    return llm


@pytest.fixture(scope="module")
def llm():
    return small_llm("single")


def text_of(llm, ids):
    return llm.tokenizer.decode(ids)


@pytest.mark.parametrize("layout", ["single", "dep2"])
def test_batching_chunking_and_preemption_leave_greedy_output_alone(llm, layout):
    engine = llm if layout == "single" else small_llm(layout)
    outputs = engine.generate(PROMPTS, greedy(20, logprobs=2))
    assert engine.stats().preemptions
    whole = [np.resize(output.prompt_token_ids + output.token_ids, 60) for output in outputs]
    for prompt, output, logits in zip(PROMPTS, outputs, llm.model(np.array(whole)), strict=True):
        logprobs = np.asarray(jax.nn.log_softmax(logits))[len(prompt) - 1 :][:20]
        assert (output.token_ids, output.finish_reason) == (logprobs.argmax(-1).tolist(), "length")
        reported = [[entry.logprob for entry in step.values()] for step in output.outputs[0].logprobs]
        assert_close(reported, -np.sort(-logprobs)[:, :2], 1e-4)


def test_a_seed_gives_the_same_samples_alone_or_batched(llm):
    params = [SamplingParams(seed=i, n=2, max_tokens=12, temperature=2, top_p=0.95, top_k=50) for i in range(7)]
    batched = llm.generate(PROMPTS, params)
    assert batched == [llm.generate([prompt], one)[0] for prompt, one in zip(PROMPTS, params, strict=True)]
    assert all(first.token_ids != second.token_ids for first, second in (output.outputs for output in batched))
    assert llm.generate(PROMPTS[1], params[0])[0].token_ids != batched[1].token_ids


def test_the_next_step_is_launched_before_the_last_is_read(llm, monkeypatch):
    llm.warm_up()
    llm.stats(reset=True)
    launch, read_before = engine_of(llm).runner.forward, []
    monkeypatch.setattr(
        engine_of(llm).runner, "forward", lambda *a, **k: read_before.append(llm.stats().steps) or launch(*a, **k)
    )
    llm.generate([4, 5], greedy(4))
    assert read_before == [0, 0, 1, 2]
    stats = llm.stats()
    assert (stats.prompt_tokens, stats.generated_tokens, stats.rank_imbalance) == (2, 4, 1)
    assert min(stats.tokens_per_second, stats.time_to_first_token) > 0


def test_unseeded_samples_differ(llm):
    first, second = tokens_of(llm.generate([PROMPT] * 2, SamplingParams(max_tokens=16, temperature=5, ignore_eos=True)))
    assert first != second


def test_after_warm_up_nothing_is_compiled(llm):
    llm.warm_up()
    with compilations() as compiled:
        llm.generate(PROMPTS, SamplingParams(max_tokens=16, top_k=3, top_p=0.5, logprobs=1))
        llm.chat([{"role": "user", "content": "Hi"}], greedy())
        assert not compiled
        jax.jit(lambda x: x + 1)(1)
        assert compiled


def test_text_prompts_get_special_tokens_once_and_only_chat_gets_the_template(llm):
    (raw,) = llm.generate("Hi", greedy(1))
    (chat,) = llm.chat([{"role": "user", "content": "Hi"}], greedy(1), chat_template_kwargs={"speaker": "bot"})
    assert (raw.prompt, len(raw.prompt_token_ids), raw.prompt_token_ids[0]) == ("Hi", 3, 1)
    assert (chat.prompt, len(chat.prompt_token_ids)) == ("<bos>[user]Hi[bot]", 14)


def test_a_stream_adds_up_to_the_whole_text(llm):
    params = SamplingParams(seed=1, max_tokens=40, temperature=3, ignore_eos=True)
    deltas = list(llm.stream(["界", "b"], params))
    for index, output in enumerate(llm.generate(["界", "b"], params)):
        own = [delta for delta in deltas if delta.index == index]
        assert "".join(delta.text for delta in own) == output.text == text_of(llm, output.token_ids)
        assert [delta.finish_reason for delta in own] == [None] * 39 + ["length"]


def test_a_stop_string_ends_the_text_before_it(llm):
    values = {"seed": 1, "max_tokens": 50, "temperature": 3, "ignore_eos": True}
    text = llm.generate("a", SamplingParams(**values))[0].text
    stop = next(text[i : i + 2] for i in range(5, len(text)) if text[i : i + 2].isascii())
    (output,) = llm.generate("a", SamplingParams(stop=stop, **values))
    assert (output.text, output.finish_reason) == (text[: text.index(stop)], "stop")


def test_a_stop_token_is_returned_but_not_shown(llm):
    (output,) = llm.generate(PROMPT, greedy(stop_token_ids=[ANSWER[2]]))
    assert (output.token_ids, output.finish_reason) == (ANSWER[:3], "stop")
    assert output.text == text_of(llm, ANSWER[:2])


def test_every_eos_id_counts_and_a_model_with_no_tokenizer_takes_ids(tmp_path):
    folder = copy_checkpoint(GRANITE, tmp_path, eos_token_id=[2, ANSWER[1]])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": int(WANTED["greedy"][1, 0])}))
    (folder / "tokenizer.json").unlink()
    llm = LLM(folder, dtype="float32", max_batch_size=1)
    outputs = llm.generate(WANTED["input_ids"], greedy(ignore_eos=False))
    assert tokens_of(outputs) == [ANSWER[:2], WANTED["greedy"][1, :1].tolist()]
    assert llm.generate(PROMPT, greedy())[0].token_ids == ANSWER
    with pytest.raises(MoEJaxError, match="A text prompt needs a tokenizer"):
        llm.generate("Hi")


def test_by_default_generation_ends_only_at_the_longest_sequence(llm):
    (output,) = llm.generate([5] * 44, SamplingParams(ignore_eos=True))
    assert (len(output.token_ids), output.finish_reason) == (20, "length")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", ""]), "Prompt 1 is empty"),
        (lambda llm: llm.stream([[]]), "Prompt 0 is empty"),
        (lambda llm: llm.generate(["a", "b" * 63]), r"Prompt 1 \('bbb.*64 tokens.*at most 63.*kv_cache.max_tokens"),
        (lambda llm: llm.generate([[1, 259]]), "Prompt 0 holds 259"),
        (lambda llm: llm.generate([[1.5]]), "Prompt 0 holds 1.5"),
        (lambda llm: llm.generate([None]), "Prompt 0 must be a string or a list"),
        (lambda llm: llm.generate("\udcff"), "not valid Unicode"),
        (lambda llm: llm.generate(["a"], [greedy()] * 2), "2 SamplingParams for 1 prompts"),
        (lambda llm: llm.generate(["a"], {"n": 1}), "must be a moe_jax.SamplingParams"),
        (lambda llm: llm.chat("Hi"), "Conversation 0 must be a list of messages"),
        (lambda llm: llm.chat([{"role": "user", "content": ""}]), "Conversation 0 is empty"),
    ],
)
def test_a_bad_call_is_refused_and_the_next_is_served(llm, call, message):
    with pytest.raises(MoEJaxError, match=message):
        call(llm)
    assert llm.generate(PROMPT, greedy())[0].token_ids == ANSWER


def test_each_call_uses_the_models_present_weights(llm):
    weight = llm.model.norm.weight
    original = weight.get_value()
    try:
        assign(weight, np.nan)
        with pytest.raises(MoEJaxError, match="logits for prompt 0 are not finite"):
            llm.generate(PROMPT, greedy())
    finally:
        weight.set_value(original)
    assert llm.generate(PROMPT, greedy())[0].token_ids == ANSWER


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layuot": "dep2"}, "Did you mean 'layout'"),
        ({"kv_cache": {"max_token": 5}}, "Did you mean 'max_tokens'"),
        ({"kv_cache": {"tokens_per_block": 0}}, "Invalid tokens_per_block 0"),
        ({"max_seq_len": 513}, "max_seq_len = 513 is more than the model's context length, which is 512"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(MoEJaxError, match=message):
        LLM(GRANITE, **options)


def test_a_loaded_models_layout_cannot_be_changed():
    with pytest.raises(MoEJaxError, match="layout cannot be changed"):
        LLM(moe_jax.load(GRANITE), layout="dep2")
