"""The decode instance's side: sending prompts to prefill instances, and giving up on those that fail."""

import collections
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import numpy as np

from moe_jax.engine.config import DisaggregationConfig
from moe_jax.engine.disaggregation.handoff import Handoff, Order
from moe_jax.engine.generation import Generation
from moe_jax.engine.stats import Stats
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

type Instance = Callable[[list[Order]], list[Handoff]]

_REST_SECONDS = 30  # An instance that has failed gets no work for this long.


@dataclasses.dataclass(eq=False)
class _Lane:
    instance: Instance
    batch: list[int] = dataclasses.field(default_factory=list)
    deadline: float = 0.0
    busy: bool = False  # It stays so after a late batch is given up, until that call returns.
    rests_until: float = 0.0


class Dispatcher:
    """A prompt that fails is tried once more on another instance, and then computed by the decode instance.

    Only the first host talks to the instances. It tells the others what has come back.
    """

    def __init__(self, instances: Sequence[Instance], config: DisaggregationConfig, stats: Stats) -> None:
        self._lanes, self._config, self._stats = [_Lane(instance) for instance in instances], config, stats
        self._replies = queue.SimpleQueue[tuple[_Lane, list[Handoff] | Exception]]()
        self._count = 0
        self.clear()

    def clear(self) -> None:
        self._prompts: dict[int, Sequence[Generation]] = {}
        self._queue = collections.deque[int]()
        self._failures = collections.Counter[int]()
        self._arrived: list[Generation] = []
        for lane in self._lanes:
            lane.batch = []

    def add(self, samples: Sequence[Generation]) -> None:
        self._count += 1
        self._prompts[self._count] = samples
        if jax.process_index() == 0:
            self._queue.append(self._count)

    def poll(self, wanted: Container[Generation], *, wait: bool) -> list[Generation]:
        """The samples that can now be scheduled. The first of a prompt's has the `handoff`, if there is one."""
        if not self._prompts:
            return []
        done = self._progress(wanted, wait) if jax.process_index() == 0 else {}
        if jax.process_count() > 1:
            told = hosts.gather([(number, handoff and _summary(handoff)) for number, handoff in done.items()])[0]
            done = done or {number: summary and Handoff(chunks=[], **summary) for number, summary in told}
        ready = []
        for number, handoff in done.items():
            del self._failures[number]
            if samples := [sample for sample in self._prompts.pop(number) if sample in wanted]:
                samples[0].handoff = handoff
                self._arrived.append(samples[0])
                self._stats.handoffs += handoff is not None
                ready += samples
        self._arrived = [sample for sample in self._arrived if sample.handoff]
        return ready

    def _progress(self, wanted: Container[Generation], wait: bool) -> dict[int, Handoff | None]:
        done: dict[int, Handoff | None] = {}
        self._send(wanted, done)
        try:
            while True:
                lane, reply = self._replies.get(wait and not done, timeout=0.1)
                lane.busy, wait = False, False
                if isinstance(reply, Exception):
                    self._give_up(lane, f"{type(reply).__name__}: {reply}")
                else:
                    done |= zip(lane.batch, reply, strict=False)  # The batch is empty if it came too late.
                    lane.batch = []
        except queue.Empty:
            pass
        for lane in self._lanes:
            if lane.batch and time.monotonic() > lane.deadline:
                self._give_up(lane, f"no answer in {self._config.timeout_seconds:g} s")
        return done

    def _send(self, wanted: Container[Generation], done: dict[int, Handoff | None]) -> None:
        healthy = [
            lane for lane in self._lanes if lane.batch or (not lane.busy and time.monotonic() >= lane.rests_until)
        ]
        waiting = sum(sample.handoff.length for sample in self._arrived if sample.handoff) // len(self._lanes)
        free = [lane for lane in healthy if not lane.busy]
        for i, lane in enumerate(free):
            room, share = self._config.max_tokens_in_buffer - waiting, -(-len(self._queue) // (len(free) - i))
            orders = list[Order]()
            while self._queue and len(orders) < share:
                sample = self._prompts[number := self._queue[0]][0]
                if self._failures[number] > 1 or not any(one in wanted for one in self._prompts[number]):
                    done[self._queue.popleft()] = None
                    continue
                if (room := room - len(sample.tokens)) < 0 and (orders or waiting):
                    break
                lane.batch.append(self._queue.popleft())
                orders.append(Order(sample.tokens[:-1], sample.params.cache_salt, sample.params.routed_experts))
            if orders:
                lane.busy, lane.deadline = True, time.monotonic() + self._config.timeout_seconds
                threading.Thread(target=self._call, args=(lane, orders), daemon=True).start()
        while self._queue and not healthy:
            done[self._queue.popleft()] = None

    def _call(self, lane: _Lane, orders: list[Order]) -> None:
        try:
            handoffs = lane.instance(orders)
            jax.block_until_ready([handoff.chunks for handoff in handoffs])  # A broken transfer raises only here.
            if [handoff.length for handoff in handoffs] != [len(order.tokens) for order in orders]:
                raise ValueError("the reply does not match the request")
            self._replies.put((lane, handoffs))
        except Exception as error:  # Whatever went wrong there, the prompts can still be computed here.
            self._replies.put((lane, error))

    def _give_up(self, lane: _Lane, cause: str) -> None:
        if lane.batch:
            logger.warning("Prefill instance %d failed (%s). Its prompts go elsewhere.", self._lanes.index(lane), cause)
        self._stats.failed_handoffs += len(lane.batch)
        self._failures.update(lane.batch)
        self._queue.extendleft(reversed(lane.batch))
        lane.batch, lane.rests_until = [], time.monotonic() + _REST_SECONDS


def _summary(handoff: Handoff) -> dict[str, Any]:
    routes = None if handoff.routes is None else np.asarray(handoff.routes).tolist()
    return {"length": handoff.length, "windows_from": handoff.windows_from, "routes": routes}
