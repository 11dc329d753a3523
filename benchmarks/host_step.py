"""The host's CPU time for one decode step, with no device, beside release 0.1.0's.

    python benchmarks/host_step.py

It needs this repository's history. A step is scheduled, its inputs are filled, and its tokens are accepted. Requests
start at staggered lengths, so each step has its share of new pages. The time is the mean of 64 steps.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

RELEASE = "b8c9166"
CASES = [(1, 1, 4096), (1, 64, 4096), (16, 32, 4096), (16, 32, 32768), (64, 64, 4096)]  # Ranks, requests, context.
TOKENIZER = SimpleNamespace(eos_ids=frozenset([0]), decode=lambda ids: "a" * len(ids))


def deployment(batch: int, context: int) -> tuple[Any, Any]:
    """Kimi-K2.5, and its cache's plan."""
    from moe_jax.engine.cache.plan import plan_cache
    from moe_jax.sizing.estimate import plan_deployment

    options = {"max_batch_size": batch, "max_num_tokens": 2**20, "kv_cache": {"max_tokens": batch * (context + 512)}}
    found = plan_deployment("kimi-k2.5", options)
    return found, plan_cache(found.config, found.engine)


def present(ranks: int, batch: int, context: int, *, streams: bool = False) -> Callable[[], None]:
    from moe_jax import SamplingParams
    from moe_jax.engine.batch import Samples
    from moe_jax.engine.cache.manager import CacheManager
    from moe_jax.engine.frontend.prompts import Prompt
    from moe_jax.engine.request import Mailbox, RequestMaker
    from moe_jax.engine.runner import runner, tables
    from moe_jax.engine.runner.inputs import Packing
    from moe_jax.engine.runner.step import buckets
    from moe_jax.engine.scheduler import Scheduler
    from moe_jax.engine.stats import Clock, Stats

    found, plan = deployment(batch, context)
    config, choices, mailbox = found.engine, buckets(found.engine), Mailbox(streams=streams)
    scheduler = Scheduler(config, [CacheManager(plan) for _ in range(ranks)], Stats(), Clock())
    maker = RequestMaker(SimpleNamespace(tokenizer=TOKENIZER), config, entropy=0)
    for i in range(ranks * batch):
        scheduler.add(*maker.samples(Prompt(None, [i] * (context + i % 32), SamplingParams(), 10**6), i, mailbox))
    tables._writer = lambda partition: lambda table, *entries: table
    partition = SimpleNamespace(size=lambda dim: ranks, sharding=lambda dim: None)
    running = SimpleNamespace(
        pages=tables.SlotTable(partition, batch, 1, batch=256),
        sampling=tables.SlotTable(partition, batch, 1, batch=1024),
    )
    no_device = SimpleNamespace(_running=running, _vocab_size=1, _pages_per_sequence=0)
    drawn = np.ones(ranks * batch, np.int32)

    def step() -> None:
        scheduler.grow(may_preempt=False)
        scheduler.admit()
        runner.Runner.update_tables(no_device, scheduler.take_changes())
        packing = Packing(scheduler.batch.plan(config.max_num_tokens, {}), scheduler.batch, config, choices)
        packing.inputs()
        scheduler.launched(packing.step)
        scheduler.commit(packing.step, Samples(drawn[packing.rows]))
        mailbox.updates.clear()

    return step


def released(ranks: int, batch: int, context: int) -> Callable[[], None]:
    from moe_jax.engine.generation import Generation

    from moe_jax.engine.cache.manager import CacheManager
    from moe_jax.engine.frontend.params import SamplingParams
    from moe_jax.engine.runner.runner import Runner
    from moe_jax.engine.runner.step import Bucket, blank_inputs
    from moe_jax.engine.scheduler import Scheduler
    from moe_jax.engine.stats import Stats

    found, plan = deployment(batch, context)
    scheduler = Scheduler(found.engine, [CacheManager(plan) for _ in range(ranks)], Stats())
    for i in range(ranks * batch):
        prompt = SimpleNamespace(params=SamplingParams(), ids=[i] * (context + i % 32), max_length=10**6)
        request = Generation(prompt, 0, i, b"", TOKENIZER, lambda request: None)
        request.rank = i % ranks
        scheduler._running[request.rank].append(request)
        scheduler.managers[request.rank].admit(request, 0, len(prompt.ids) - 1)
    no_device = SimpleNamespace(_model=SimpleNamespace(config=found.config))
    table = 1, plan.pages(min(found.config.max_positions, found.engine.kv_cache.max_tokens))
    samples = SimpleNamespace(tokens=np.ones(1, np.int32))

    def step() -> None:
        scheduler.grow(may_preempt=False)
        scheduler.admit()
        work, inputs = scheduler.plan(), blank_inputs(ranks, Bucket(batch, batch, True), table)
        for rank, share in enumerate(work):
            for row, one in enumerate(share, rank * batch):
                Runner._fill(no_device, inputs, row, row, one)
        scheduler.launched(work)
        for share in work:
            for one in share:
                one.request.unread -= 1
                one.request.accept(samples, 0)

    return step


def milliseconds(step: Callable[[], None]) -> float:
    for _ in range(4):  # The prompts are read, and their pages are hashed.
        step()
    start = time.thread_time()
    for _ in range(64):
        step()
    return (time.thread_time() - start) / 64 * 1e3


def measure(source: Path | str, name: str) -> list[float]:
    """In a process that imports the package from `source`."""
    environment = os.environ | {"PYTHONPATH": str(source), "JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output([sys.executable, __file__, name], env=environment))


def main() -> None:
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=root)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        columns = measure(folder, "released"), measure(root, "present"), measure(root, "streamed")
    print("| Ranks x requests | Context | 0.1.0, ms | Now, ms | Times less | Now, every request streamed, ms |")
    print("|---" * 6 + "|")
    for (ranks, batch, context), old, new, streamed in zip(CASES, *columns, strict=True):
        print(f"| {ranks} x {batch} | {context:,} | {old:.2f} | {new:.2f} | {old / new:.1f} | {streamed:.2f} |")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        make = {"released": released, "present": present, "streamed": functools.partial(present, streams=True)}
        print(json.dumps([milliseconds(make[sys.argv[1]](*case)) for case in CASES]))
    else:
        main()
