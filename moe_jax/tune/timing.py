"""Timing a compiled call."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def seconds_for(call: Callable[[], Any], repeats: int = 5) -> float:
    """The median, after a warm-up. On a GPU, short calls are queued in runs, so that no wait is counted."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    timed(1)
    run = 1 if jax.default_backend() == "cpu" else max(1, min(50, int(0.01 / timed(1))))
    return statistics.median(timed(run) for _ in range(repeats))
