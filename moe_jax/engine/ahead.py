"""Compiling a job's steps on another thread, while its weights are read."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner import Runner, compile_step
from moe_jax.engine.step import Bucket
from moe_jax.models.decoder import Model
from moe_jax.progress import track


@contextlib.contextmanager
def compiling(
    model: Model, config: EngineConfig, buckets: Sequence[Bucket], progress: bool
) -> Iterator[Callable[[Runner], None]]:
    """Yields a function that waits for the programs, and gives them to a runner. The model's weights may be shapes."""
    unchanging = jax.tree.map(lambda leaf: leaf, model) if buckets else model
    pool = ThreadPoolExecutor(1)
    programs = {bucket: pool.submit(compile_step, unchanging, config, bucket) for bucket in buckets}

    def hand_over(runner: Runner) -> None:
        start = time.perf_counter()
        for bucket in track(buckets, "Compiling", progress and bool(buckets)):
            runner.programs[bucket] = programs[bucket].result()
        runner.compile_seconds += time.perf_counter() - start if programs else 0

    try:
        yield hand_over
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
