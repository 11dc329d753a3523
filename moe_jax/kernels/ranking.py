"""The order in which an operation's backends are tried for a workload: by their times here, which are kept."""

import collections
import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from moe_jax.errors import MoEJaxError
from moe_jax.kernels import trust, tuned
from moe_jax.kernels.devices import Target
from moe_jax.kernels.table import kernel_class
from moe_jax.kernels.timing import Timing, Workload, time_kernels
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

LIMIT_VARIABLE = "MOE_JAX_TUNE_SECONDS"
_LIMIT_ON_A_GPU = 180
MARGIN = 0.97  # A candidate has to beat the rules' choice by more than noise would.


class Choice(NamedTuple):
    """How the backend for one operation, at one shape and class of steps, was chosen.

    Attributes:
        name: The operation, its shape, the compute type, and the tokens with which it is timed.
        candidates: The backends that can run it, in the order that the rules of thumb give them.
        seconds: The time of one call, for each that was timed.
        faults: Why each that was left out was.
    """

    name: str
    candidates: list[str]
    seconds: dict[str, float]
    faults: dict[str, str]

    @property
    def ranking(self) -> list[str]:
        """The backends that may be used, fastest first. With no times, that is the rules' order."""
        sound = [name for name in self.candidates if name not in self.faults]
        return sorted(sound, key=lambda name: self.seconds.get(name, math.inf) * (MARGIN if name == sound[0] else 1))

    @property
    def backend(self) -> str:
        return self.ranking[0]


_made: dict[tuple[str, bool], Choice] = {}  # By the workload's name, and whether hosts share it.
_seconds_spent = collections.defaultdict[bool, float](float)  # For shared workloads, it is the same on every host.
_unlimited: set[object] = set()


def choices() -> list[Choice]:
    """The choices of kernels that this process has made or looked up, for the programs that it has traced."""
    return sorted(_made.values(), key=lambda choice: choice.name)


def forget() -> None:
    """Start afresh, as a new process would."""
    _made.clear()
    _seconds_spent.clear()
    _agreed.cache_clear()
    tuned.forget()


@contextlib.contextmanager
def without_a_limit() -> Iterator[None]:
    """In this block everything is timed, also what was once left untimed. Every host must enter it."""
    _unlimited.add(token := object())
    try:
        yield
    finally:
        _unlimited.remove(token)


def choose(workload: Workload, candidates: Sequence[str], target: Target, spans_hosts: bool) -> Choice:
    """The choice that was kept, or else a new one. With `spans_hosts` every host must ask, and all get one answer."""
    name, device = workload.name, target.device
    machine, limit = _agreed(device.device_kind, device.client.platform_version, target.is_cpu, spans_hosts)
    untimed = Choice(name, list(candidates), {}, {})
    key = {"workload": name, "candidates": untimed.candidates, "machine": machine}
    known = _made.get((name, spans_hosts))
    if known is None or known.candidates != untimed.candidates:
        known = Choice(**found) if (found := tuned.find(key, spans_hosts)) else None
    if known and (known.seconds or not _unlimited):
        _made[name, spans_hosts] = known
        return known

    if _unlimited or _seconds_spent[spans_hosts] < limit:
        choice = hosts.in_a_new_thread(lambda: _measure(workload, untimed, target, spans_hosts))
        # A failure's cause may pass, as a lack of memory does. So the next process gives the rules' choice a new try.
        is_final = candidates[0] in choice.seconds
    else:  # It is kept untimed, so that the next process has the same programs, and finds them compiled.
        choice, is_final = untimed, limit > 0
        if is_final:
            _say_once(f"Timing kernels has taken its {limit:g} s, so rules choose the rest. `moe-jax tune` times all.")
    if is_final:
        tuned.store(key, choice._asdict(), spans_hosts)
    _made[name, spans_hosts] = choice
    return choice


def _measure(workload: Workload, untimed: Choice, target: Target, spans_hosts: bool) -> Choice:
    """A kernel's time is that of the slowest host, and one that fails on any host is left out."""
    _say_once("Timing this model's kernels on this device, once.")
    start, names = time.perf_counter(), untimed.candidates
    kernels = [kernel_class(workload.operation, name).default(workload.problem, target) for name in names]
    try:
        own = time_kernels(workload, kernels)
    except Exception as error:  # The reference itself did not run, most likely for lack of memory.
        logger.warning("%s could not be timed, so rules choose its kernel: %s", workload.name, trust.summary(error))
        own = []
    report = time.perf_counter() - start, own
    spent, by_host = zip(*(hosts.gather(report) if spans_hosts else [report]), strict=True)
    _seconds_spent[spans_hosts] += max(spent)
    seconds, faults = {}, {}
    for name, results in zip(names, zip(*by_host, strict=False), strict=False):  # There are none if any host has none.
        everywhere = [Timing(*result) for result in results]
        if fault := next((one.fault for one in everywhere if one.fault), None):
            faults[name] = fault
        else:
            seconds[name] = max(one.seconds for one in everywhere)
    return untimed._replace(seconds=seconds, faults=faults) if seconds else untimed


@functools.cache
def _agreed(device_kind: str, platform_version: str, on_cpu: bool, spans_hosts: bool) -> tuple[Any, float]:
    """The machine that choices are kept for, and the seconds after which no more timing starts.

    Hosts must all find a choice, or all miss it. So they take the first one's machine, and the least of their limits.
    """
    machine = [device_kind, platform_version, trust.versions()]
    own = [machine, os.environ.get(LIMIT_VARIABLE) or str(0 if on_cpu else _LIMIT_ON_A_GPU)]
    every: list[Any] = hosts.in_a_new_thread(lambda: hosts.gather(own)) if spans_hosts else [own]
    return every[0][0], min(_read_limit(text) for _, text in every)


def _read_limit(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise MoEJaxError(f"{LIMIT_VARIABLE} must be a number of seconds, or 0 to time nothing, not {text!r}.")


@functools.cache
def _say_once(message: str) -> None:
    logger.info(message)
