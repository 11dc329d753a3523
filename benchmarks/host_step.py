"""The host's CPU time for one decode step, with no device.

    python benchmarks/host_step.py [--beside COMMIT]

A step is scheduled, its inputs are filled, and its tokens are accepted. Requests start at staggered lengths, so each
step has its share of new pages. The time is the mean of 64 steps. `--beside` also runs a commit's own copy.
"""

import argparse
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

CASES = [(1, 1, 4096), (1, 64, 4096), (16, 32, 4096), (16, 32, 32768), (64, 64, 4096)]  # Ranks, requests, context.
TOKENIZER = SimpleNamespace(eos_ids=frozenset([0]), decode=lambda ids: "a" * len(ids))


def deployment(batch: int, context: int) -> tuple[Any, Any]:
    """Kimi-K2.5, and its cache's plan."""
    from moe_jax.engine.cache.plan import plan_cache
    from moe_jax.sizing.report import plan_deployment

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


def milliseconds(step: Callable[[], None]) -> float:
    for _ in range(4):  # The prompts are read, and their pages are hashed.
        step()
    start = time.thread_time()
    for _ in range(64):
        step()
    return (time.thread_time() - start) / 64 * 1e3


def measure(root: Path, case: str) -> list[float]:
    """Run the script of the checkout at `root` on its own package, in a new process."""
    environment = os.environ | {"PYTHONPATH": str(root), "JAX_PLATFORMS": "cpu"}
    return json.loads(
        subprocess.check_output([sys.executable, root / "benchmarks/host_step.py", case], env=environment)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="The host's CPU time for one decode step.")
    parser.add_argument("case", nargs="?", choices=["present", "streamed"], help="print only these times, as JSON")
    parser.add_argument("--beside", metavar="COMMIT", help="add a column for this commit")
    args, root = parser.parse_args(), Path(__file__).parents[1]
    if args.case:
        make = functools.partial(present, streams=args.case == "streamed")
        print(json.dumps([milliseconds(make(*case)) for case in CASES]))
        return
    columns = {"ms": measure(root, "present"), "With every request streamed, ms": measure(root, "streamed")}
    if args.beside:
        with tempfile.TemporaryDirectory() as folder:
            archive = subprocess.check_output(["git", "archive", args.beside], cwd=root)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            columns[f"{args.beside}, ms"] = measure(Path(folder), "present")
    print(f"| Ranks x requests | Context | {' | '.join(columns)} |")
    print("|---" * (2 + len(columns)) + "|")
    for (ranks, batch, context), *times in zip(CASES, *columns.values(), strict=True):
        print(f"| {ranks} x {batch} | {context:,} | {' | '.join(f'{one:.2f}' for one in times)} |")


if __name__ == "__main__":
    main()
