"""Getting an engine ready: compiling in parallel and while loading, running on padding, and a second process."""

import json
import os
import sys
import threading
import types

import jax
import numpy as np
import pytest

from moe_jax import LLM
from moe_jax.checkpoint.load import Loader
from moe_jax.engine.compiling import compiling
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.programs import Programs
from moe_jax.engine.runner.runner import Runner
from moe_jax.engine.runner.step import buckets
from moe_jax.engine.setup import prepare
from moe_jax.engine.stats import Clock
from tests.helpers import (
    FIXTURES,
    GRANITE,
    compilations,
    engine_of,
    expected,
    extra,
    greedy,
    run,
    tokens_of,
    with_draft_layer,
)

TINY = {"dtype": "float32", "max_batch_size": 1, "max_num_tokens": 8}
PATIENCE = 60  # Seconds, after which what a test waits for is not going to happen.


@pytest.mark.parametrize(
    ("options", "decode", "mixed"),
    [
        ({"max_batch_size": 32, "max_num_tokens": 2048}, [8, 32], [512, 1024, 2048]),
        ({"max_batch_size": 100, "max_num_tokens": 600}, [8, 32, 64, 100], [512, 600]),
        ({"max_batch_size": 1, "max_num_tokens": 40}, [1], [40]),
        ({"max_batch_size": 16, "max_num_tokens": 128, "speculative": {"method": "ngram"}}, [8, 16], [8, 32, 64, 128]),
    ],
)
def test_a_gpus_steps_have_few_sizes(options, decode, mixed):
    found = [(bucket.tokens, bucket.decode_only) for bucket in buckets(EngineConfig(**options), on_gpu=True)]
    assert found == [(size, True) for size in decode] + [(size, False) for size in mixed]


def test_programs_are_traced_in_order_on_one_thread_and_compiled_at_once(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    traced, together = [], threading.Barrier(3, timeout=PATIENCE)

    def lower(key):
        traced.append((key, threading.get_ident()))
        return types.SimpleNamespace(compile=lambda: (together.wait(), key.upper())[1])

    with compiling("abc", lower, Clock(), progress=False) as wait:
        assert wait() == {"a": "A", "b": "B", "c": "C"}
    assert traced == [(key, traced[0][1]) for key in "abc"]


@pytest.mark.parametrize(("platform", "processes"), [("gpu", 1), ("cpu", 2)])
def test_on_gpus_and_on_several_hosts_nothing_runs_beside_the_tracing(platform, processes, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    events, compilers, something_else = [], set(), threading.Event()

    def note(event):
        events.append(event)
        something_else.set()

    def lower(key):
        something_else.wait(0.05)  # Give anything that could start early the time to.
        events.append(f"trace {key}")
        return types.SimpleNamespace(compile=lambda: (note(f"compile {key}"), compilers.add(threading.get_ident())))

    with compiling("abc", lower, Clock(), progress=False) as wait:
        note("load")
        wait()
    assert events[:3] == ["trace a", "trace b", "trace c"]
    if processes > 1:
        assert [event for event in events[3:] if event != "load"] == ["compile a", "compile b", "compile c"]
        assert len(compilers) == 1


def test_a_server_compiles_while_it_loads_and_has_run_every_program_when_it_is_ready(monkeypatch):
    lowered, ran, all_lowered = [], [], threading.Event()

    def lower(self, key, original=Programs.lower):
        lowered.append(key.kind)
        if len(lowered) == 4:
            all_lowered.set()
        return original(self, key)

    def read(self, original=Loader.read):
        assert all_lowered.wait(PATIENCE)
        return original(self)

    def forward(self, packing, original=Runner.forward, **options):
        ran.append(packing.bucket.name)
        return original(self, packing, **options)

    monkeypatch.setattr(Programs, "lower", lower)
    monkeypatch.setattr(Loader, "read", read)
    monkeypatch.setattr(Runner, "forward", forward)
    setup, wanted = prepare(GRANITE, TINY), expected("granite")
    llm = LLM.from_setup(setup, setup.reader(), serves=True)
    assert ran == ["prefill_8", "decode_1", "prefill_8"]
    with compilations() as compiled:
        outputs = llm.generate(wanted["input_ids"], greedy(prompt_logprobs=1, logprobs=1))
    assert not compiled
    assert sorted(lowered) == ["sampler", "scorer", "step", "step"]
    assert tokens_of(outputs) == wanted["greedy"].tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("granite", {}),
        pytest.param("qwen3_next", {}, marks=pytest.mark.slow),
        extra("glm_5", {"speculative": {"method": "mtp", "num_speculative_tokens": 1}}),
        extra("gpt_oss", {"layout": "dep2", "load_balancer": {"num_slots": 10, "layer_updates_per_iter": 1}}),
    ],
)
def test_warming_up_between_two_steps_changes_nothing(name, options, tmp_path):
    folder, wanted = with_draft_layer(name, tmp_path) if "speculative" in options else FIXTURES / name, expected(name)
    llm = LLM(folder, kv_cache={"max_tokens": 64}, **TINY, **options)

    def state():
        runner = engine_of(llm).runner
        arrays = (
            runner.cache.buffers,
            runner._tables.last_tokens,
            runner._tables.pages.array,
            runner._tables.sampling.array,
        )
        return [np.asarray(array).tobytes() for array in jax.tree.leaves(arrays)], llm.stats()

    llm.add_request(wanted["input_ids"][0].tolist(), greedy(min_tokens=1))  # That has the sampler count its tokens.
    while llm.stats().generated_tokens < 2:
        llm.step()
    before = state()
    llm.warm_up()
    assert state() == before
    while not (outputs := llm.step()):
        pass
    assert tokens_of(outputs) == [wanted["greedy"][0].tolist()]


def test_a_step_that_cannot_run_fails_the_warm_up_and_leaves_the_engine_usable(monkeypatch):
    llm, wanted = LLM(GRANITE, **TINY), expected("granite")

    def out_of_memory(weights, cache, *arrays):
        jax.tree.map(lambda buffer: buffer.delete(), cache)  # As donating them does.
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Programs, "step", lambda self, bucket: out_of_memory)
        with pytest.raises(MemoryError):
            llm.warm_up()
    assert tokens_of(llm.generate(wanted["input_ids"][:1], greedy())) == wanted["greedy"][:1].tolist()


_IN_A_PROCESS = """
import collections, json, sys
import jax, moe_jax
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.rpartition("/")[2]]))
jax.monitoring.register_event_duration_secs_listener(lambda name, _, **__: events.update([name.rpartition("/")[2]]))
before = dict(jax.config.values)
llm = moe_jax.LLM(sys.argv[1], dtype="float32")
(output,) = llm.generate(json.loads(sys.argv[2]), moe_jax.SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))
changed = [name for name, value in before.items() if jax.config.values[name] != value]
print(json.dumps([events["backend_compile_duration"] - events["cache_hits"], output.token_ids, changed]))
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    wanted, environment = expected("granite"), os.environ | {"MOE_JAX_CACHE": str(tmp_path)}
    command = sys.executable, "-c", _IN_A_PROCESS, GRANITE, json.dumps(wanted["input_ids"][0].tolist())
    first, second = (run(*command, env=environment) for _ in range(2))
    assert json.loads(first.stdout)[0] >= 3
    assert json.loads(second.stdout) == [0, wanted["greedy"][0].tolist(), []]
