"""Compiling a job's steps on another thread, while its weights are read."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.programs import Programs
from moe_jax.engine.stats import Clock
from moe_jax.engine.step import Bucket
from moe_jax.models.decoder import Model
from moe_jax.progress import track


@contextlib.contextmanager
def compiling(
    model: Model, config: EngineConfig, buckets: Sequence[Bucket], progress: bool
) -> Iterator[Callable[[Programs], None]]:
    """Compile in the background. Yields a function that waits, and hands the programs to an engine's `Programs`."""
    unchanging = jax.tree.map(lambda leaf: leaf, model) if buckets else model
    early, pool = Programs(unchanging, config, Clock()), ThreadPoolExecutor(1)
    tasks = [pool.submit(program, bucket) for bucket in buckets for program in (early.step, early.sampler)]

    def hand_over(programs: Programs) -> None:
        for task in track(tasks, "Compiling", progress and bool(tasks)):
            task.result()
        programs.compiled |= early.compiled

    try:
        yield hand_over
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
