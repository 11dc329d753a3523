"""Models with linear attention: their states in packed batches, in the prefix cache, in the handoff and in `fit`."""

import json

import jax
import numpy as np
import pytest

import moe_jax
from moe_jax import LLM, MoEJaxError, fit
from moe_jax.models.mixers.context import Sequences
from tests.helpers import (
    FIXTURES,
    assert_close,
    assign,
    copy_checkpoint,
    engine_of,
    expected,
    extra,
    greedy,
    keep_largest_steps,
    tokens_of,
)

FOLDER, WANTED = FIXTURES / "qwen3_5", expected("qwen3_5")
IDS, LOGITS, GREEDY = WANTED["input_ids"], WANTED["logits"], WANTED["greedy"].tolist()
PROGRAMS = {}


@pytest.fixture(scope="module")
def model():
    return moe_jax.load(FOLDER, dtype="float32")


def engine(model, **cache):
    cache = {"tokens_per_block": 4, "max_tokens": 56, "state_snapshots": 4} | cache
    llm = LLM(model, kv_cache=cache, max_batch_size=2, max_num_tokens=7)
    engine_of(llm).runner.buckets = engine_of(llm).runner.buckets[-1:]
    engine_of(llm).runner.programs.compiled = PROGRAMS.setdefault(engine_of(llm).runner.cache.plan, {})
    return llm


def cached_and_checked(llm, length, ending=(5,), **params):
    """How much was reused of a start of the first prompt and an ending, whose logits must be the model's own."""
    prompt = [*IDS[0, :length].tolist(), *ending]
    (output,) = llm.generate(prompt, greedy(1, logprobs=0, **params))
    logits = llm.model(np.pad(prompt, (0, 25 - len(prompt)))[None])[0, len(prompt) - 1]
    assert_close(output.outputs[0].logprobs[0][output.token_ids[0]].logprob, jax.nn.log_softmax(logits).max(), 1e-4)
    return output.num_cached_tokens


def test_segments_may_interleave_and_padding_may_lie_inside_them(model):
    owner = np.random.default_rng(0).permutation(np.repeat([0, 1, -1], [24, 24, 24]))[None]
    ids, positions = np.zeros((2, *owner.shape), int)
    for sequence in (0, 1):
        ids[owner == sequence], positions[owner == sequence] = IDS[sequence], np.arange(24)
    logits = model(ids, attention_mask=owner >= 0, segment_ids=np.where(owner == 1, 2, 9), positions=positions)
    for sequence in (0, 1):
        assert_close(np.asarray(logits)[owner == sequence], LOGITS[sequence], 1e-4)


def test_a_prefix_is_reused_a_page_before_a_prompt_ended_or_where_two_parted(model):
    llm = engine(model)
    assert [cached_and_checked(llm, length) for length in (17, 17, 24)] == [0, 12, 12]
    assert [cached_and_checked(llm, 9, [ending] * 8) for ending in (5, 6)] == [0, 8]


def test_the_snapshot_that_was_used_longest_ago_is_replaced(model):
    llm = engine(model)
    salts = "abcdaeab"  # The fifth uses the first's, so the sixth replaces the second's.
    assert [cached_and_checked(llm, 8, cache_salt=salt) for salt in salts] == [0, 0, 0, 0, 4, 0, 4, 0]


def tokens_in_common(one, other):
    return max(n for n in range(min(len(one), len(other)) + 1) if one[:n] == other[:n])


@pytest.mark.parametrize("name", ["granite", "qwen3_5"])
def test_each_turn_of_an_agent_computes_its_new_tokens_and_at_most_two_pages(name):
    """A template opens each reply with `think`. At a user's message it drops the reasoning of the replies before."""
    cache = {"tokens_per_block": 4, "max_tokens": 1024, "state_snapshots": 6}
    llm = LLM(FIXTURES / name, dtype="float32", kv_cache=cache, max_batch_size=1, max_num_tokens=32)
    keep_largest_steps(llm)
    rng, think, computed = np.random.default_rng(0), [3, 4, 3], []
    whole = without_reasoning = rng.integers(5, 97, 9).tolist()
    for turn, role in enumerate(["user", *["tool"] * 5, "user", "user", "tool", "user"]):
        message = rng.integers(5, 97, rng.integers(1, 7)).tolist()
        prompt = (without_reasoning if role == "user" else whole) + message + think
        (output,) = llm.generate(prompt, greedy(9 + turn % 4, logprobs=0, ignore_eos=True))
        shared = max((tokens_in_common(prompt, earlier) for earlier in computed), default=0)
        assert shared - 2 * 4 <= output.num_cached_tokens <= shared
        whole, without_reasoning = prompt + output.token_ids, without_reasoning + message + output.token_ids[-2:]
        computed.append(whole)
        logits = llm.model(np.pad(prompt, (0, 160 - len(prompt)))[None])[0, len(prompt) - 1]
        assert_close(output.outputs[0].logprobs[0][whole[len(prompt)]].logprob, jax.nn.log_softmax(logits).max(), 1e-4)


@pytest.mark.parametrize("cache", [{}, {"manager": "v2"}, {"enable_block_reuse": False}], ids=str)
def test_a_preempted_request_gets_transformers_tokens(model, cache):
    llm = engine(model, **cache)
    assert tokens_of(llm.generate(IDS, greedy())) == GREEDY
    stats = llm.stats()
    assert stats.preemptions
    assert (stats.recomputed_tokens == 0) == ("manager" in cache)


def test_a_prompts_samples_share_its_states(model):
    llm = engine(model)
    (output,) = llm.generate(IDS[0], greedy(n=3))
    assert [sample.token_ids for sample in output.outputs] == [GREEDY[0]] * 3
    assert llm.stats().cached_tokens == 2 * 20


@pytest.mark.slow
@pytest.mark.parametrize(("decode", "prefill"), [("dep2", "tep2"), extra("tep2", "dep2"), extra("single", "single")])
def test_states_are_handed_over_between_layouts(decode, prefill):
    split = {"prefill": [{"layout": prefill, "kv_cache": {"tokens_per_block": 5}}]}
    llm = LLM(FOLDER, dtype="float32", layout=decode, max_batch_size=2, max_num_tokens=16, disaggregation=split)
    for _ in range(2):  # The second time, the prefill instance goes on from a snapshot.
        assert tokens_of(keep_largest_steps(llm).generate(IDS, greedy())) == GREEDY
    assert (llm.stats().handoffs, llm.stats().failed_handoffs) == (4, 0)


def test_fit_counts_the_states_and_their_snapshots(tmp_path, capsys):
    options = {"layout": "tep2", "max_batch_size": 5, "kv_cache": {"max_tokens": 64, "state_snapshots": 3}}
    (config := tmp_path / "config.yaml").write_text(json.dumps(options))
    fit.main(["--model", str(FOLDER), "--config", str(config), "--json"])
    pages, state = 64 * 2 * 8 * 2, 2 * (6 * 4 + 3 * (6 + 6 + 4)) * 4  # A rank has one KV head, and two value heads.
    assert json.loads(capsys.readouterr().out)["cache_bytes_per_device"] == pages + (5 + 3) * 2 * state
    llm = LLM(FOLDER, **options)
    held = jax.tree.leaves(engine_of(llm).runner.cache.buffers)
    assert sum(leaf.addressable_shards[0].data.nbytes for leaf in held) == pages + (5 + 3) * 2 * state


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_layers": 1}, "at least one layer with pages"), ({"layout": "tep8"}, "cannot split")],
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(MoEJaxError, match=message):
        LLM(FOLDER, **options)


def test_a_sigmoid_output_gate_is_followed(tmp_path):
    """SiLU is z times the sigmoid of z. So where z is always 2, it gives twice what a sigmoid gate does."""
    results = []
    for gate in ("swish", "sigmoid"):
        folder = copy_checkpoint(FOLDER, tmp_path / gate, output_gate_type=gate)
        mixer = moe_jax.load(folder, dtype="float32", num_layers=1).layers[0].attention
        assign(mixer.z.weight, 2 * np.eye(1, 32))
        x = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32) * (np.arange(32) > 0) + np.eye(1, 32)
        context = Sequences(np.arange(4), np.ones(4, bool), np.zeros((1, 4), int))
        results.append(jax.jit(lambda mixer, x, context: mixer(x, context, {}).values)(mixer, x, context))
    assert_close(results[0], 2 * results[1])
