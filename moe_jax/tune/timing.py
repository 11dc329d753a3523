"""Timing compiled calls, picking the fastest, and the routing that they are timed on."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.trust import departure
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

KINDS = ("random", "balanced")  # Of routing.
_MARGIN = 0.97  # A candidate has to beat the default by more than noise would.


def seconds_for(call: Callable[[], PyTree], repeats: int = 5, *, run: int | None = None) -> float:
    """A call's median seconds, after a warm-up. On a GPU, calls are queued in runs, so that no wait is counted.

    A run's length follows the clock unless it is given, as it must be where hosts have to make the same calls.
    """

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    timed(1)
    run = 1 if jax.default_backend() == "cpu" else run or max(1, min(50, int(0.01 / timed(1))))
    return statistics.median(timed(run) for _ in range(repeats))


def pick_fastest(
    programs: Sequence[Callable[[], PyTree]],
    expected: jax.Array,
    timer: Callable[[Callable[[], PyTree]], float] = seconds_for,
    *,
    spans_hosts: bool = False,
    fp8: bool = False,
) -> tuple[int, list[float]]:
    """Which program to use, and each one's time on the slowest host. One that is wrong on any host is never timed.

    With `fp8`, the programs round values to FP8 on their way, and so may differ by more.
    """

    def measure(program: Callable[[], PyTree]) -> float:
        if fault := departure(program, expected, np.dtype("float8_e4m3fn") if fp8 else expected.dtype):
            logger.info("A candidate is left out (%s).", fault)
            return math.inf
        return timer(program)

    own = [measure(program) for program in programs]
    seconds = np.max(hosts.gather(own) if spans_hosts else [own], 0)
    if not np.isfinite(seconds).any():
        raise MoEJaxError("No way of running the experts matched the reference, so none was chosen. Use kernels='xla'.")
    best = int(seconds.argmin())
    return best if seconds[best] < _MARGIN * seconds[0] else 0, seconds.tolist()


def dummy_ids(tokens: int, top_k: int, slots: int, local: range, kind: str = "random") -> np.ndarray:
    """Slot ids that a rank might receive: `top_k` distinct ones in each row, as many as possible of them `local`."""
    rng, inside = np.random.default_rng(0), min(top_k, len(local))

    def pick(options: np.ndarray, count: int) -> np.ndarray:
        if kind == "random":
            return options[rng.random((tokens, len(options))).argsort(1)[:, :count]]
        return options[np.arange(tokens * count).reshape(tokens, count) % max(1, len(options))]

    others = np.setdiff1d(np.arange(slots), local)
    return np.concatenate([pick(np.array(local), inside), pick(others, top_k - inside)], 1).astype(np.int32)
