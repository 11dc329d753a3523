"""Drafts change no token. The draft layer's own reference is transformers', through `make_draft_layers.py`."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_jax
from moe_jax import LLM, MoEJaxError, SamplingParams
from moe_jax.engine.speculation.drafters import Lookup
from moe_jax.models.decoder import Place, embed, for_draft_layer, run_blocks, score_normed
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
WITH_STATES = ["qwen3_5", "qwen4", "deepseek_v4", "glm5_next", "nemotron_h"]


def expected_drafts(name):
    return np.load(FIXTURES / "drafts" / f"{name}.npz")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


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


@pytest.mark.parametrize("name", ["deepseek_v3_fp8", "glm_5", "qwen3_5", *map(slow, [*WITH_STATES[1:], "minimax_m3"])])
def test_the_draft_layers_logits_are_transformers(name, tmp_path):
    llm, wanted = engine(with_draft_layer(name, tmp_path), "mtp"), expected_drafts(name)
    model, ids = llm.model, jnp.asarray(wanted["input_ids"][0], jnp.int32)
    context = Sequences(jnp.arange(47), jnp.ones(47, bool), jnp.zeros((1, 47), jnp.int32), token_ids=ids[:-1])

    @jax.jit
    def logits(model, layer):
        residual, *_ = run_blocks(model, embed(model, ids[:-1], context.real), [Place(context)] * len(model.layers), [])
        hidden, _ = layer(for_draft_layer(model, residual), embed(model, ids[1:], context.real), context, {})
        return score_normed(model, layer.for_head(hidden))

    assert_close(logits(model, engine_of(llm).runner.programs._draft_layer), wanted["logits"][0], 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        slow("glm_5", {}),
        slow("deepseek_v3_fp8", {"layout": "dep2", "disaggregation": {"prefill": [{"layout": "single"}]}}),
        extra("glm_5", {"layout": "tep2", "load_balancer": {"num_slots": 10, "layer_updates_per_iter": 1}}),
    ],
)
def test_mtp_drafts_are_transformers_in_chunks_and_after_prefix_hits(name, options, tmp_path, monkeypatch):
    llm, wanted = (
        engine(with_draft_layer(name, tmp_path), "mtp", **options),
        expected_drafts(name),
    )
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


def spoil_drafts(llm, texts, monkeypatch):
    """Have the texts drafted, with one wrong token or none. Returns the engine's own drafts, with their contexts."""
    drafter, rng, made = engine_of(llm)._drafter, np.random.default_rng(0), []
    propose = drafter.propose

    def spoilt(batch):
        made.extend((list(batch.tokens[slot]), own) for slot, own in propose(batch).items() if batch.serial[slot])
        drafts = {}
        for slot in np.flatnonzero((batch.pending == 1) & (batch.length > batch.prompt_length)).tolist():
            tokens = batch.tokens[slot]
            for text in (text for text in texts if text[: len(tokens)] == tokens):
                wrong, following = rng.integers(4), text[len(tokens) :][: rng.integers(4)]
                drafts[slot] = [token ^ (place == wrong) for place, token in enumerate(following)]
        return drafts

    monkeypatch.setattr(drafter, "propose", spoilt)
    monkeypatch.setattr(drafter, "expects_drafts", lambda batch: True)
    return made


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        ("qwen3_5", "mtp", {}),
        slow("deepseek_v4", "mtp", {}),
        slow("nemotron_h", "ngram", {"layout": "dep2"}),
        *(extra(name, "mtp", {"layout": "tep2"}) for name in WITH_STATES),
        *(extra(name, "ngram", {"kernels": "xla"}) for name in ("qwen4", "glm5_next", "nemotron_h")),
        extra("qwen3_5", "mtp", {"disaggregation": {"prefill": [{"layout": "tep2"}]}}),
    ],
    ids=str,
)
def test_states_are_wound_back_to_the_last_accepted_token(name, method, options, tmp_path, monkeypatch):
    wanted, folder = expected_drafts(name), with_draft_layer(name, tmp_path)
    page = LLM(folder, kv_cache=CACHE).config.kv_cache.tokens_per_block  # It holds whole pools.
    cache = {"tokens_per_block": page, "max_tokens": 72 // page * page, "manager": "v1" if method == "ngram" else "v2"}
    llm, texts = engine(folder, method, cache=cache, **options), wanted["input_ids"].tolist()
    seeded = SamplingParams(seed=0, max_tokens=24, ignore_eos=True)
    with monkeypatch.context() as patch:
        patch.setattr(engine_of(llm)._drafter, "propose", lambda batch: {})
        sampled = texts[0][:20] + llm.generate(texts[0][:20], seeded)[0].token_ids
    made = spoil_drafts(llm, [*texts, sampled], monkeypatch)

    prompts, params = [text[:24] for text in texts] * 2 + [sampled[:20]], [greedy(24)] * 4 + [seeded]
    assert tokens_of(llm.generate(prompts, params)) == [text[24:] for text in texts] * 2 + [sampled[20:]]
    stats = llm.stats()
    assert stats.preemptions
    assert 10 < stats.accepted_tokens < stats.draft_tokens - 10
    for text in texts:  # The second request goes on from a snapshot that the first took in the midst of its drafts.
        llm.generate(text[:24], greedy(15, cache_salt="apart"))
        (output,) = llm.generate(text[:40], greedy(8, cache_salt="apart"))
        assert (output.token_ids, output.num_cached_tokens) == (text[40:], 37 // page * page)

    if method == "mtp":
        checked = [
            own == theirs[len(tokens) - 2][: len(own)]
            for text, theirs in zip(texts, wanted["drafts"].tolist(), strict=True)
            for tokens, own in made
            if tokens == text[: len(tokens)]
        ]
        assert len(checked) > 20
        assert all(checked)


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
        ("qwen3_next", {"method": "mtp"}, r"needs the tensors mtp.\*"),
        ("granite", {"method": "eagle"}, "Invalid method 'eagle'"),
        ("granite", {"num_speculative_tokens": 2}, "'method' is missing"),
        ("granite", {"method": "ngram", "num_speculative_tokens": 33}, "Invalid num_speculative_tokens 33"),
    ],
)
def test_what_cannot_draft_is_refused(name, speculative, message, tmp_path):
    with pytest.raises(MoEJaxError, match=message):
        LLM(copy_checkpoint(FIXTURES / name, tmp_path, num_nextn_predict_layers=1), speculative=speculative)
