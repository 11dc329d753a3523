"""Compiling many programs at once, in the background."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from moe_jax.engine.compilation_cache import keeping_all
from moe_jax.engine.stats import Clock
from moe_jax.progress import track

_MOST_THREADS = 8  # Compiling a large model's step takes gigabytes of the host's memory.


@contextlib.contextmanager
def compiling[K](
    keys: Sequence[K], lower: Callable[[K], jax.stages.Lowered], clock: Clock, progress: bool
) -> Iterator[Callable[[], dict[K, jax.stages.Compiled]]]:
    """Compile a program for each key while the block runs. Yields a function that waits for them.

    One thread traces them, in order. Tracing for a GPU may time kernels, which needs the device to itself, and several
    hosts agree on the results by collectives. So in both cases all tracing ends before anything else starts.
    """
    default_device, several_hosts = jax.config.jax_default_device, jax.process_count() > 1
    shown = progress and bool(keys)
    tracer = ThreadPoolExecutor(1, "moe_jax-tracer")
    # XLA shares out a program's autotuning among the hosts, so they must compile the same one at the same time.
    pool = ThreadPoolExecutor(1 if several_hosts else min(_MOST_THREADS, os.cpu_count() or 1), "moe_jax-compiler")

    def trace(key: K) -> jax.stages.Lowered:
        with jax.default_device(default_device):
            return lower(key)

    def results[T](tasks: list[Future[T]], description: str) -> list[T]:
        with clock.compiling():
            return [task.result() for task in track(tasks, description, shown)]

    try:
        with keeping_all:
            traces = [tracer.submit(trace, key) for key in keys]
            if several_hosts or jax.default_backend() != "cpu":
                results(traces, "Tracing")
            compilations = [pool.submit(lambda traced: traced.result().compile(), traced) for traced in traces]
            yield lambda: dict(zip(keys, results(compilations, "Compiling"), strict=True))
    finally:
        for threads in (pool, tracer):
            threads.shutdown(wait=False, cancel_futures=True)
