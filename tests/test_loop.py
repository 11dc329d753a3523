"""The engine's loop: threads, interrupts, faults, closing, and weights that change under running requests."""

import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest

import moe_jax
from moe_jax import LLM, AsyncLLM, MoEJaxError, SamplingParams, train
from moe_jax.checkpoint import copying
from tests.helpers import (
    GRANITE,
    assert_no_page_is_held,
    assign,
    engine_of,
    expected,
    greedy,
    keep_largest_steps,
    then_ctrl_c,
    tokens_of,
)

PROMPTS, ANSWERS = (expected("granite")[name].tolist() for name in ("input_ids", "greedy"))
SMALL = {"max_batch_size": 4, "max_num_tokens": 32, "kv_cache": {"tokens_per_block": 4, "max_tokens": 512}}
PROGRAMS = {}


def load(**options):
    return moe_jax.load(GRANITE, dtype="float32", **options)


def engine(kind=LLM, model=None):
    llm = keep_largest_steps(kind(model or load(), **SMALL))
    engine_of(llm).runner.programs.compiled = PROGRAMS
    return llm


def negated():
    model = load()
    assign(model.norm.weight, -np.asarray(model.norm.weight[...]))
    return model


def greedy_after(model, prompt, tokens):
    """What the cache-free model draws after the prompt, and after each of these tokens but the last."""
    logits = model([np.resize(prompt + tokens, 48)])[0]
    return logits[len(prompt) - 1 :][: len(tokens)].argmax(-1).tolist()


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture(scope="module")
def llm():
    return engine()


def test_threads_get_their_own_tokens_and_share_steps(llm):
    def work(i):
        if i % 3 == 0:
            return [delta.token_id for delta in llm.stream(PROMPTS[i % 2], greedy())]
        return llm.generate(PROMPTS[i % 2], greedy())[0].token_ids

    llm.stats(reset=True)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(120))) == ANSWERS * 60
    assert llm.stats().steps < 120 * 8 / 1.5
    assert_no_page_is_held(llm)


def test_a_stream_that_is_collected_in_the_middle_of_a_step_harms_nobody(llm, monkeypatch):
    cycle = [stream := llm.stream([5, 6], greedy(200))]
    cycle.append(cycle)
    next(stream)
    forward = engine_of(llm).runner.forward
    monkeypatch.setattr(engine_of(llm).runner, "forward", lambda *a, **k: (gc.collect(0), forward(*a, **k))[1])
    gc.disable()  # So that it is still there when the step begins.
    try:
        del cycle, stream
        assert tokens_of(llm.generate(PROMPTS, greedy())) == ANSWERS
    finally:
        gc.enable()
    gc.collect()
    assert_no_page_is_held(llm)


def test_ctrl_c_cancels_one_call_and_recomputes_nothing(llm, monkeypatch):
    stream = llm.stream(PROMPTS[0], greedy(100))
    tokens = [next(stream).token_id]
    llm.stats(reset=True)
    runner = engine_of(llm).runner

    def once(*args, **options):
        monkeypatch.undo()
        return then_ctrl_c(runner.forward)(*args, **options)

    monkeypatch.setattr(runner, "forward", once)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, greedy(200))
    tokens += [delta.token_id for delta in stream]
    assert llm.stats().recomputed_tokens == 0
    assert_no_page_is_held(llm)
    assert tokens == llm.generate(PROMPTS[0], greedy(100))[0].token_ids


def test_a_step_that_fails_raises_in_its_caller_and_loses_no_other_request(llm, monkeypatch):
    stream = llm.stream(PROMPTS[0], greedy())
    tokens = [next(stream).token_id]
    with monkeypatch.context() as patch:
        patch.setattr(engine_of(llm).runner, "sample", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            llm.generate(PROMPTS, greedy())
    assert tokens + [delta.token_id for delta in stream] == ANSWERS[0]
    assert_no_page_is_held(llm)


def test_a_streams_last_delta_has_the_whole_output(llm):
    params = SamplingParams(n=2, seed=1, logprobs=1, prompt_logprobs=0, max_tokens=5)
    deltas = list(llm.stream(PROMPTS, params))
    outputs = {delta.index: delta.output for delta in deltas if delta.output}
    assert [tokens_of(outputs[i].outputs) for i in range(2)] == [
        tokens_of(o.outputs) for o in llm.generate(PROMPTS, params)
    ]
    assert sum(delta.output is not None for delta in deltas) == 2


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("close", {"layout": "dep2", "load_balancer": {"num_slots": 10, "layer_updates_per_iter": 1}}),
        ("with", {"speculative": {"method": "ngram"}}),
        ("del", {"disaggregation": {"prefill": [{}]}}),
    ],
)
def test_closing_frees_arrays_and_threads_at_once_and_no_signal_handler_is_touched(ending, options, monkeypatch):
    monkeypatch.setattr(signal, "signal", None)
    gc.collect()
    gc.disable()
    try:
        threads, held = set(threading.enumerate()), live_bytes()
        llm = LLM(GRANITE, num_layers=1, max_batch_size=1, max_num_tokens=1, **options)
        llm.generate([5, 6], greedy(3))
        llm.update_weights(moe_jax.load(GRANITE, num_layers=1))
        llm.add_request([5, 6], greedy())
        llm.step()
        assert live_bytes() > held + 500_000
        if ending == "del":
            del llm
        else:
            llm.close() if ending == "close" else llm.__exit__()
            with pytest.raises(MoEJaxError, match="it was closed"):
                llm.generate([5], greedy())
        assert set(threading.enumerate()) <= threads
        assert live_bytes() <= held + 1024
    finally:
        gc.enable()


def test_closing_ends_another_threads_call():
    llm, started = engine(), threading.Event()
    read = engine_of(llm).runner.read
    engine_of(llm).runner.read = lambda flight: (started.set(), read(flight))[1]
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, [[5]] * 500, greedy(400))
        started.wait()
        llm.close()
        with pytest.raises(MoEJaxError, match="it was closed"):
            call.result()


def test_new_weights_take_over_between_two_tokens_and_the_output_says_where():
    llm, old, new = engine(), load(), negated()
    llm.generate(PROMPTS[0], greedy(1))
    stream = llm.stream(PROMPTS[0], greedy())
    deltas = [next(stream) for _ in range(3)]
    llm.update_weights(new)
    (sample,) = [*deltas, *stream][-1].output.outputs
    tokens = sample.token_ids
    assert sample.weight_versions == [0] * 3 + [1] * 5
    assert tokens == greedy_after(old, PROMPTS[0], tokens)[:3] + greedy_after(new, PROMPTS[0], tokens)[3:]
    llm.update_weights(old)
    (output,) = llm.generate(PROMPTS[0], greedy())
    assert (output.token_ids, output.num_cached_tokens, output.outputs[0].weight_versions) == (ANSWERS[0], 0, [2] * 8)


def test_update_weights_holds_one_more_tensor_at_most(monkeypatch):
    llm, new, sizes, run = engine(), negated(), [], copying._run
    llm.generate([5], greedy(1))
    monkeypatch.setattr(copying, "_run", lambda copy: (run(copy), sizes.append(live_bytes())))
    gc.collect()
    before = live_bytes()
    llm.update_weights(new)
    assert max(sizes) <= before + max(leaf.nbytes for leaf in jax.tree.leaves(new))


@pytest.mark.slow
def test_requests_go_on_after_a_training_step_on_their_model():
    llm = engine(model=(model := load()))
    llm.warm_up()  # Or one of the steps would only compile.
    llm.add_request(PROMPTS[0], greedy())
    assert [llm.step() for _ in range(4)] == [[]] * 4
    train.Trainer(model, optax.sgd(1.0)).step(PROMPTS)
    while not (outputs := llm.step()):
        pass
    (sample,) = outputs[0].outputs
    assert sample.weight_versions == [0] * 3 + [1] * 5
    assert sample.token_ids == ANSWERS[0][:3] + greedy_after(model, PROMPTS[0], sample.token_ids)[3:] != ANSWERS[0]


def test_a_stream_goes_on_after_its_weights_were_consumed_and_replaced():
    llm = engine()
    stream, weight = llm.stream(PROMPTS[0], greedy()), llm.model.norm.weight
    deltas, old = [next(stream)], weight.get_value()
    assign(weight, -np.asarray(old))
    old.delete()
    (sample,) = [*deltas, *stream][-1].output.outputs
    assert sample.weight_versions == [0] + [1] * 7
    assert sample.token_ids[1:] == greedy_after(llm.model, PROMPTS[0], sample.token_ids)[1:]


def test_weights_that_were_consumed_are_named():
    llm = engine()
    llm.model.norm.weight.get_value().delete()
    with pytest.raises(MoEJaxError, match="weights were consumed"):
        llm.generate([5], greedy())


def test_async_calls_share_steps_and_a_cancelled_one_frees_its_pages():
    async def tokens(prompt, params):
        return [delta.token_id async for delta in llm.stream(prompt, params)]

    async def main():
        async with llm:
            endless = asyncio.create_task(llm.generate([[5]] * 2, greedy(400)))
            unread = llm.stream(PROMPTS[0], greedy())
            first = await anext(unread)
            found = await asyncio.gather(*(tokens(prompt, greedy()) for prompt in PROMPTS * 4))
            assert found == ANSWERS * 4
            assert [first.token_id] + [delta.token_id async for delta in unread] == ANSWERS[0]
            with pytest.raises(MoEJaxError, match="Prompt 0 is empty"):
                await tokens("", None)
            endless.cancel()
            await asyncio.wait([endless])
            assert_no_page_is_held(llm)

            await llm.update_weights(new := negated())
            (output,) = await llm.chat([{"role": "user", "content": "Hi"}], greedy())
            assert output.token_ids == greedy_after(new, output.prompt_token_ids, output.token_ids)
        with pytest.raises(MoEJaxError, match="it was closed"):
            await llm.generate([5])

    llm = engine(AsyncLLM)
    asyncio.run(main())


def test_an_async_engine_that_fails_ends_every_call():
    async def main():
        return await asyncio.gather(*(llm.generate([5], greedy()) for _ in range(3)), return_exceptions=True)

    llm = engine(AsyncLLM)
    engine_of(llm).runner.sample = lambda *args: 1 / 0
    assert ["failed with ZeroDivisionError" in str(error) for error in asyncio.run(main())] == [True] * 3
