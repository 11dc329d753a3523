"""Drafts change no token. The draft layer's own reference is transformers', through `make_draft_layers.py`."""

import collections
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax import LLM, MoEJaxError, SamplingParams
from moe_jax.engine.speculation.drafters import Lookup
from moe_jax.models.decoder import Place, embed, run_blocks, score_normed
from moe_jax.models.mixers.context import Sequences
from tests import oracle
from tests.helpers import (
    FIXTURES,
    GRANITE,
    assert_close,
    assert_no_page_is_held,
    compilations,
    copy_checkpoint,
    engine_of,
    expected,
    extra,
    greedy,
    keep_largest_steps,
    tokens_of,
    with_draft_layer,
)

SMALL = {"dtype": "float32", "max_batch_size": 4, "max_num_tokens": 16}
CACHE = {"tokens_per_block": 4, "max_tokens": 256}


def engine(source, method, drafts=3, cache=CACHE, **options):
    speculative = method and {"method": method, "num_speculative_tokens": drafts}
    return keep_largest_steps(LLM(source, speculative=speculative, kv_cache=cache, **SMALL | options))


def drafts_of(tokens, most=4):
    lookup = Lookup(growing := tokens[:3], 1000, [4, 2])
    growing += tokens[3:]
    lookup.catch_up()
    at_once = Lookup(tokens, 1000, [4, 2])
    at_once.catch_up()
    assert at_once.drafts(most) == lookup.drafts(most)
    return lookup.drafts(most)


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3]),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], [5, 6, 7]),
        ([1, 2, 3, 4, 5, 6, 7, 0, 3, 4, 8, 9, 1, 2, 3, 4], [5, 6, 7]),  # The longer match beats the later one.
        ([7, 8] * 5, [7, 8, 7, 8]),
    ],
)
def test_a_longer_match_gives_more_drafts(tokens, drafts):
    assert drafts_of(tokens) == drafts


@pytest.fixture(scope="module")
def granite():
    return engine(GRANITE, "ngram", max_batch_size=8, max_num_tokens=32)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt_oss", {}),
        pytest.param("glm_5", {"layout": "dep2"}, marks=pytest.mark.slow),
        extra("mixtral", {"layout": "tep2"}),
        extra("qwen3", {"layout": "dep2", "disaggregation": {"prefill": [{}]}}),
    ],
)
def test_ngram_drafts_change_no_token_route_or_logprob(name, options):
    llm, prompts = engine(FIXTURES / name, "ngram", **options), expected(name)["input_ids"].tolist()
    params = greedy(36, logprobs=0, routed_experts=True, allowed_token_ids=[5, 6, 7], frequency_penalty=0.05)
    outputs = llm.generate(prompts, params)
    logits, aux = llm.model(
        [p + output.token_ids[:-1] for p, output in zip(prompts, outputs, strict=True)], return_aux=True
    )
    for prompt, output, rows, routes in zip(prompts, outputs, np.float64(logits)[:, 23:], aux.ids, strict=True):
        tokens, sample = output.token_ids, output.outputs[0]
        wanted = [
            oracle.next_token_probabilities(row, params, prompt, tokens[:i]).argmax() for i, row in enumerate(rows)
        ]
        assert tokens == wanted
        reported = [entry[token].logprob for token, entry in zip(tokens, sample.logprobs, strict=True)]
        assert_close(reported, [np.log(oracle.softmax(row))[t] for t, row in zip(tokens, rows, strict=True)], 1e-4)
        np.testing.assert_array_equal(sample.routed_experts, routes)
    assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
    assert_no_page_is_held(llm)


def test_right_drafts_save_steps_and_a_stop_among_them_ends_the_sample(granite):
    letters = [granite.tokenizer.encode(letter, add_special_tokens=False)[0] for letter in "abcdef"]
    granite.warm_up()
    granite.stats(reset=True)
    with compilations() as compiled:
        (output,) = granite.generate("abcdef" * 2, greedy(60, structured_outputs={"regex": "(abcdef){9}"}))
    assert (output.text, compiled) == ("abcdef" * 9, [])
    assert granite.stats().steps < 20
    for stop in range(1, 6):
        for values in ({"stop": "abcdef"[stop]}, {"stop_token_ids": [letters[stop]]}, {"max_tokens": stop}):
            params = greedy(structured_outputs={"regex": "(abcdef){9}"}, **values)
            assert "".join(delta.text for delta in granite.stream("abcdef" * 2, params)) == "abcdef"[:stop]


def test_samples_with_drafts_have_the_models_distribution(granite):
    """Pearson's test over every sequence of 4 tokens out of 2, whose probabilities the cache-free model gives."""
    prompt, count = [5, 5, 6, 5, 6, 6, 5, 5, 5, 6, 6, 6] * 2, 2000
    values = {"allowed_token_ids": [5, 6], "temperature": 3, "frequency_penalty": 0.5, "max_tokens": 4}
    params, sequences = SamplingParams(n=count, **values), list(itertools.product([5, 6], repeat=4))
    granite.stats(reset=True)
    seen = collections.Counter(
        tuple(s.token_ids) for s in granite.generate(prompt, params.model_copy(update={"seed": 0}))[0].outputs
    )
    stats = granite.stats()
    assert min(stats.accepted_tokens, stats.draft_tokens - stats.accepted_tokens) > count / 10
    logits, statistic = np.asarray(granite.model([[*prompt, *tokens] for tokens in sequences]))[:, 23:], 0
    for tokens, rows in zip(sequences, logits, strict=True):
        chances = [oracle.next_token_probabilities(rows[i], params, prompt, tokens[:i])[tokens[i]] for i in range(4)]
        assert (wanted := count * np.prod(chances)) > 5
        statistic += (seen[tokens] - wanted) ** 2 / wanted
    assert statistic < 37.7  # Chance exceeds this once in 1,000 times, with 15 degrees of freedom.


def test_ngram_backs_off_when_its_drafts_are_wrong(granite):
    granite.stats(reset=True)
    granite.generate([5], SamplingParams(allowed_token_ids=range(5, 11), temperature=1e9, seed=0, max_tokens=400))
    assert 0 < granite.stats().draft_tokens < 40  # Nearly every pair of these tokens has come before.


@pytest.mark.parametrize("name", ["deepseek_v3_fp8", "glm_5"])
def test_the_draft_layers_logits_are_transformers(name, tmp_path):
    llm, wanted = engine(with_draft_layer(name, tmp_path), "mtp"), np.load(FIXTURES / name / "drafts.npz")
    model, ids = llm.model, jnp.asarray(wanted["input_ids"][0], jnp.int32)
    context = Sequences(jnp.arange(47), jnp.ones(47, bool), jnp.zeros((1, 47), jnp.int32))
    hidden, *_ = run_blocks(model, embed(model, ids[:-1], context.real), [Place(context)] * len(model.layers), [])
    layer = engine_of(llm).runner.programs._draft_layer
    hidden, _ = layer(model.norm(hidden), embed(model, ids[1:], context.real), context, {})
    assert_close(score_normed(model, hidden), wanted["logits"][0], 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("glm_5", {}),
        pytest.param(
            "deepseek_v3_fp8",
            {"layout": "dep2", "disaggregation": {"prefill": [{"layout": "single"}]}},
            marks=pytest.mark.slow,
        ),
        extra("glm_5", {"layout": "tep2", "load_balancer": {"num_slots": 10, "layer_updates_per_iter": 1}}),
    ],
)
def test_mtp_drafts_are_transformers_in_chunks_and_after_prefix_hits(name, options, tmp_path, monkeypatch):
    llm, wanted = engine(with_draft_layer(name, tmp_path), "mtp", **options), np.load(FIXTURES / name / "drafts.npz")
    texts, drafter, checked = wanted["input_ids"].tolist(), engine_of(llm)._drafter, []
    propose = drafter.propose

    def compare(batch):
        for slot, drafts in (found := propose(batch)).items():
            for text, theirs in zip(texts, wanted["drafts"].tolist(), strict=True):
                if (tokens := batch.tokens[slot]) == text[: len(tokens)]:
                    checked.append(drafts == theirs[len(tokens) - 2][: len(drafts)])
        return found

    monkeypatch.setattr(drafter, "propose", compare)
    # These leave the texts at a page's end, where the draft layer's last row depends on the next token.
    llm.generate([[*text[:end], 3, 3] for text in texts for end in (4, 8, 12, 16, 20)][::-1], greedy(1))
    for end in (24, *range(1, 24)):
        llm.generate([text[:end] for text in texts], [greedy(3, allowed_token_ids=[text[end]]) for text in texts])
    llm.stats(reset=True)
    assert tokens_of(llm.generate([text[:24] for text in texts], greedy(24))) == [text[24:] for text in texts]
    assert len(checked) > 60
    assert all(checked)
    stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.cached_tokens

    llm.stats(reset=True)
    llm.generate([5], SamplingParams(temperature=1e9, seed=0, max_tokens=200, ignore_eos=True))
    assert llm.stats().draft_tokens < 20  # It backs off.
    assert_no_page_is_held(llm)


@pytest.mark.slow
def test_a_loaded_model_that_was_quantised_gets_a_draft_layer_like_it(tmp_path):
    model = moe_jax.load(with_draft_layer("glm_5", tmp_path), dtype="float32", quantize="fp8")
    llm = keep_largest_steps(LLM(model, speculative={"method": "mtp"}, max_batch_size=1, max_num_tokens=32))
    prompt = expected("glm_5")["input_ids"][0].tolist()
    tokens = llm.generate(prompt, greedy(20))[0].token_ids
    assert tokens == model([prompt + tokens])[0, 23:-1].argmax(-1).tolist()
    assert llm.stats().accepted_tokens
    assert engine_of(llm).runner.programs._draft_layer.block.moe.experts.up.get_value().format == "fp8"


@pytest.mark.parametrize(
    ("name", "speculative", "message"),
    [
        ("granite", {"method": "mtp"}, "needs a checkpoint with a draft layer"),
        ("kimi_k2", {"method": "mtp"}, r"needs the tensors model.layers.3.\*"),
        ("granite", {"method": "eagle"}, "Invalid method 'eagle'"),
        ("granite", {"num_speculative_tokens": 2}, "'method' is missing"),
        ("granite", {"method": "ngram", "num_speculative_tokens": 33}, "Invalid num_speculative_tokens 33"),
    ],
)
def test_what_cannot_draft_is_refused(name, speculative, message, tmp_path):
    with pytest.raises(MoEJaxError, match=message):
        LLM(copy_checkpoint(FIXTURES / name, tmp_path, num_nextn_predict_layers=1), speculative=speculative)
