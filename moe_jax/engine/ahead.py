"""Compiling a job's first steps on another thread, while its weights are read."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner import Runner, compile_step
from moe_jax.engine.step import Bucket, smallest_bucket
from moe_jax.models.decoder import Model


def first_buckets(config: EngineConfig, ranks: int, lengths: Sequence[int]) -> list[Bucket]:
    """For prompts of these lengths, the first prefill and the first decode step, if ranks take the prompts in turn."""
    if not lengths:
        return []
    share = lengths[::ranks][: min(config.max_batch_size, config.max_num_tokens)]
    prefill = smallest_bucket(config, min(sum(share), config.max_num_tokens), decode_only=max(share) == 1)
    return list(dict.fromkeys([prefill, smallest_bucket(config, len(share), decode_only=True)]))


@contextlib.contextmanager
def compiling(model: Model, config: EngineConfig, lengths: Sequence[int]) -> Iterator[Callable[[Runner], None]]:
    """Yields a function that waits for the programs, and gives them to a runner. The model's weights may be shapes."""
    buckets = first_buckets(config, model.runtime.partition.size("tokens"), lengths)
    unchanging = jax.tree.map(lambda leaf: leaf, model) if buckets else model
    pool = ThreadPoolExecutor(1)
    programs = {bucket: pool.submit(compile_step, unchanging, config, bucket) for bucket in buckets}

    def hand_over(runner: Runner) -> None:
        start = time.perf_counter()
        runner.programs |= {bucket: program.result() for bucket, program in programs.items()}
        runner.compile_seconds += time.perf_counter() - start if programs else 0

    try:
        yield hand_over
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
