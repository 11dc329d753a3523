"""Prefill instances that feed a decode instance in one process."""

import socket
import threading
import time
import types

import jax
import numpy as np
import pytest

from moe_jax import LLM, MoEJaxError, train
from moe_jax.commands import prefill as prefill_command
from moe_jax.engine import stats
from moe_jax.engine.disaggregation.handoff import PrefillOrder
from moe_jax.engine.disaggregation.remote import RemoteInstance, serve, wait_for
from moe_jax.engine.runner import programs
from moe_jax.engine.setup import prepare
from tests.helpers import (
    FIXTURES,
    assert_close,
    assign,
    compilations,
    engine_of,
    expected,
    extra,
    greedy,
    keep_largest_steps,
    tokens_of,
)

SMALL = {"dtype": "float32", "max_batch_size": 1, "max_num_tokens": 16}


def cache(manager, page=4):
    return {"manager": manager, "tokens_per_block": page, "max_tokens": 64}


@pytest.mark.parametrize(
    ("name", "decode", "prefill"),
    [
        ("gpt_oss", "v1", "v2"),
        extra("gpt_oss", "v2", "v1"),
        ("kimi_k25_int4", "v2", "v2"),
        extra("kimi_k25_int4", "v1", "v1"),
    ],
)
@pytest.mark.slow
def test_two_prefill_instances_on_tep2_feed_one_on_dep4(name, decode, prefill):
    instances = [{"layout": "tep2", "kv_cache": cache(prefill, page)} for page in (4, 3)]
    llm = LLM(FIXTURES / name, layout="dep4", kv_cache=cache(decode), disaggregation={"prefill": instances}, **SMALL)
    wanted = expected(name)
    outputs = llm.generate(wanted["input_ids"], greedy(routed_experts=True))
    assert tokens_of(outputs) == wanted["greedy"].tolist()
    assert (llm.stats().handoffs, llm.stats().failed_handoffs, llm.stats().steps) == (2, 0, pytest.approx(12, abs=4))
    assert all(instance.loop.engine.stats.prompt_tokens == 23 for instance in llm._prefill)
    routes = outputs[0].outputs[0].routed_experts
    assert routes.shape == (31, len(llm.model.moe_layer_ids), 2)

    # What a window had left behind was never sent, so it must not be offered for reuse.
    engine_of(llm).dispatcher = None
    (short,) = llm.generate(wanted["input_ids"][0, :14], greedy(1, routed_experts=True))
    assert short.token_ids == [wanted["logits"][0, 13].argmax()]
    np.testing.assert_array_equal(short.outputs[0].routed_experts, routes[:14])


@pytest.mark.slow
def test_a_failed_or_late_handoff_is_retried_or_recomputed_and_never_decoded_from(caplog):
    wanted, split = expected("mixtral"), {"prefill": [{}, {}]}
    llm = LLM(FIXTURES / "mixtral", kv_cache=cache("v2") | {"enable_block_reuse": False}, disaggregation=split, **SMALL)
    dispatcher, late = engine_of(llm).dispatcher, threading.Event()
    first, second = dispatcher._lanes

    def broken(orders):
        raise OSError("The link is down.")

    def late_and_wrong(orders):
        handoffs = llm._prefill[1](orders)
        for handoff in handoffs:
            handoff.chunks = jax.tree.map(lambda x: x * np.nan, handoff.chunks)
        late.wait()
        return handoffs

    broken.close = late_and_wrong.close = lambda: None
    first.instance = broken
    assert llm.generate(wanted["input_ids"][0], greedy())[0].token_ids == wanted["greedy"][0].tolist()
    assert (llm.stats().failed_handoffs, llm.stats().handoffs) == (1, 1)
    second.instance, dispatcher._config = late_and_wrong, dispatcher._config.model_copy(update={"timeout_seconds": 0.2})
    stream = llm.stream(wanted["input_ids"][1], greedy())
    tokens = [next(stream).token_id]
    late.set()
    assert tokens + [delta.token_id for delta in stream] == wanted["greedy"][1].tolist()
    assert llm.generate(wanted["input_ids"][1], greedy())[0].token_ids == wanted["greedy"][1].tolist()
    assert "The link is down" in caplog.text
    assert "no answer in 0.2 s" in caplog.text


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({}, "needs a list of prefill instances"),
        ({"prefill": [{"dtype": "float16"}]}, "cannot have its own dtype"),
        ({"prefill": [{"layout": "dp64"}]}, "needs 65 devices"),
        ({"addresses": ["nowhere"]}, "'nowhere' is not an address"),
    ],
)
def test_bad_arrangements_are_refused(split, message):
    with pytest.raises(MoEJaxError, match=message):
        LLM(FIXTURES / "mixtral", disaggregation=split)


def test_a_port_that_is_taken_is_named_before_the_weights_are_read(monkeypatch):
    monkeypatch.setattr("moe_jax.engine.setup.Setup.start", None)
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = str(other.getsockname()[1])
        with pytest.raises(MoEJaxError, match=f"Port {port} on 127.0.0.1 is taken.*--port"):
            prefill_command.main(["--model", str(FIXTURES / "mixtral"), "--port", port])


def test_an_instance_that_is_still_compiling_takes_no_prompt_and_is_waited_for(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    remote, pauses = RemoteInstance(f"127.0.0.1:{port}", setup := prepare(FIXTURES / "mixtral", {}), timeout=60), []

    def pause(seconds):
        pauses.append(seconds)
        monkeypatch.setattr(remote, "_description", {})  # It is refused from now on, which ends the wait.

    def start():
        remote.greet()
        with pytest.raises(MoEJaxError, match="still loading or compiling"):
            remote._post([PrefillOrder([5], 6, None, False)])
        monkeypatch.setattr("moe_jax.engine.disaggregation.remote.time", types.SimpleNamespace(sleep=pause))
        wait_for([remote])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        serve(start, setup.description(), "127.0.0.1", port, ready=None)
    assert len(pauses) == 1


def split_engine(**prefill):
    options = {"num_layers": 1, "max_batch_size": 2, "max_num_tokens": 32, "dtype": "float32"}
    return keep_largest_steps(LLM(FIXTURES / "mixtral", disaggregation={"prefill": [prefill]}, **options))


def assert_is_the_models(llm, prompt):
    (output,) = llm.generate(prompt, greedy(1, logprobs=0))
    wanted = jax.nn.log_softmax(llm.model([prompt]))[0, -1].max()
    assert_close(output.outputs[0].logprobs[0][output.token_ids[0]].logprob, wanted, 1e-4)


@pytest.mark.slow
def test_prefill_instances_follow_the_decode_instances_weights_or_get_no_prompts(caplog):
    llm, prompt = split_engine(), expected("mixtral")["input_ids"][0].tolist()
    llm.warm_up()
    with compilations() as compiled:
        llm.generate(prompt, greedy(2))
    assert not compiled
    values = llm.model.layers[0].attention.v.weight
    assign(values, -np.asarray(values[...]))
    assert_is_the_models(llm, prompt)
    assert llm.stats().handoffs == 2

    train.add_lora(llm.model, 2, targets="attention")
    assign(llm.model.layers[0].attention.v.lora.b, 1)
    assert_is_the_models(llm, prompt)
    assert llm.stats().handoffs == 2
    assert "cannot take the new weights" in caplog.text


def test_only_a_prompt_that_is_too_long_for_a_prefill_instance_is_computed_by_decode(monkeypatch, caplog):
    monkeypatch.setattr("moe_jax.engine.sizes.free_bytes", lambda partition: 2**18)
    llm = split_engine(kv_cache={"free_gpu_memory_fraction": 0.01})
    assert llm._prefill[0].loop.engine.config.kv_cache.max_tokens == 32
    prompts = [[5] * 40, [6] * 9]
    outputs = llm.generate(prompts, greedy(1))
    assert tokens_of(outputs) == [[llm.model([prompt])[0, -1].argmax()] for prompt in prompts]
    llm.generate([7] * 9, greedy(1))
    assert (llm.stats().handoffs, llm.stats().failed_handoffs) == (2, 0)
    assert "too long for it" in caplog.text


def test_no_time_in_the_statistics_includes_compiling(monkeypatch):
    """Here a compilation takes an hour, by the clock that the engine reads."""
    hours, lower = [], programs.lower_step
    monkeypatch.setattr(
        stats, "time", types.SimpleNamespace(perf_counter=lambda: time.perf_counter() + 3600 * len(hours))
    )
    monkeypatch.setattr(programs, "lower_step", lambda *args: hours.append(1) or lower(*args))
    llm = split_engine()
    llm.generate([5, 6, 7], greedy(2))
    assert llm.compile_seconds > 2 * 3600
    assert 0 < llm.stats().time_to_first_token < 3600 > llm.stats().seconds > 0
