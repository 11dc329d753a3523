"""The decode instance's side: sending prompts to prefill instances, and giving up on those that fail."""

import collections
import dataclasses
import logging
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from moe_jax.engine.config import DisaggregationConfig
from moe_jax.engine.disaggregation.handoff import Handoff, PrefillOrder
from moe_jax.engine.request import Request, Status
from moe_jax.engine.stats import Stats
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

_REST_SECONDS = 30  # An instance that has failed gets no work for this long.


class Instance(Protocol):
    """A prefill instance as the dispatcher sees it, in this process or in another."""

    def __call__(self, orders: list[PrefillOrder]) -> list[Handoff | None]:
        """Prefill the orders. Returns a handoff for each, or None for a prompt that this instance cannot take."""

    def take_weights(self, model: Model) -> None: ...

    def close(self) -> None:
        """Shut down. Calls that are under way fail."""


@dataclasses.dataclass(eq=False)
class _Lane:
    """One prefill instance, and the batch of prompts that it is working on."""

    instance: Instance
    batch: list[int] = dataclasses.field(default_factory=list)
    deadline: float = 0.0
    busy: bool = False  # Stays true after a late batch is given up, until that call returns.
    thread: threading.Thread | None = None
    rests_until: float = 0.0


class Dispatcher:
    """Sends prompts to the prefill instances, and collects their handoffs.

    A prompt that fails is tried once more on another instance, and then computed by the decode instance. Only the first
    host talks to the instances. It tells the other hosts what has come back.

    Attributes:
        has_our_weights: Whether the instances have the decode instance's weights. If not, no prompt may be added.
    """

    def __init__(self, instances: Sequence[Instance], config: DisaggregationConfig, stats: Stats) -> None:
        self._lanes, self._config, self._stats = [_Lane(instance) for instance in instances], config, stats
        self._replies = queue.SimpleQueue[tuple[_Lane, list[Handoff | None] | str]]()  # A string is an error.
        self._count, self.has_our_weights = 0, True
        self.clear()

    def clear(self) -> None:
        self._prompts: dict[int, Sequence[Request]] = {}
        self._queue = collections.deque[int]()
        self._failures = collections.Counter[int]()
        self._arrived: list[Request] = []
        for lane in self._lanes:
            lane.batch = []

    def take_weights(self, model: Model) -> None:
        """Pass the decode instance's new weights on to the prefill instances."""
        try:
            for lane in self._lanes:
                lane.instance.take_weights(model)
        except MoEJaxError as error:
            if self.has_our_weights:
                logger.warning("The prefill instances cannot take the new weights, so they get no prompts. %s", error)
            self.has_our_weights = False
        else:
            self.has_our_weights = True

    def close(self) -> None:
        for lane in self._lanes:
            lane.instance.close()
            if lane.thread:
                lane.thread.join(timeout=1)  # A thread that waits for another process ends when that answers.

    def add(self, samples: Sequence[Request]) -> None:
        self._count += 1
        self._prompts[self._count] = samples
        if jax.process_index() == 0:
            self._queue.append(self._count)

    def poll(self, *, wait: bool) -> list[tuple[Request, Handoff | None]]:
        """Return the requests that can now be scheduled. Only a prompt's first sample gets its handoff."""
        self._arrived = [sample for sample in self._arrived if sample.handoff]
        if not self._prompts:
            return []
        done = self._progress(wait) if jax.process_index() == 0 else {}
        if jax.process_count() > 1:
            told = hosts.gather([(number, handoff and _summary(handoff)) for number, handoff in done.items()])[0]
            done = done or {number: summary and Handoff(chunks=[], **summary) for number, summary in told}
        ready = []
        for number, handoff in done.items():
            del self._failures[number]
            if samples := [sample for sample in self._prompts.pop(number) if sample.status is Status.IN_TRANSIT]:
                self._arrived.append(samples[0])
                self._stats.handoffs += handoff is not None
                ready += [(sample, None if index else handoff) for index, sample in enumerate(samples)]
        return ready

    def _progress(self, wait: bool) -> dict[int, Handoff | None]:
        done: dict[int, Handoff | None] = {}
        self._send(done)
        try:
            while True:
                lane, reply = self._replies.get(wait and not done, timeout=0.1)
                lane.busy, wait = False, False
                if isinstance(reply, str):
                    self._give_up(lane, reply)
                else:
                    if lane.batch and None in reply:
                        logger.warning(
                            "Prefill instance %d cannot take %d prompt(s), which may be too long for it. They are "
                            "computed here.",
                            *(self._lanes.index(lane), reply.count(None)),
                        )
                    done |= zip(lane.batch, reply, strict=False)  # The batch is empty if it came too late.
                    lane.batch = []
        except queue.Empty:
            pass
        for lane in self._lanes:
            if lane.batch and time.monotonic() > lane.deadline:
                self._give_up(lane, f"no answer in {self._config.timeout_seconds:g} s")
        return done

    def _send(self, done: dict[int, Handoff | None]) -> None:
        now = time.monotonic()
        healthy = [lane for lane in self._lanes if lane.batch or (not lane.busy and now >= lane.rests_until)]
        waiting = sum(sample.handoff.length for sample in self._arrived if sample.handoff) // len(self._lanes)
        free = [lane for lane in healthy if not lane.busy]
        for i, lane in enumerate(free):
            room, share = self._config.max_tokens_in_buffer - waiting, -(-len(self._queue) // (len(free) - i))
            orders = list[PrefillOrder]()
            while self._queue and len(orders) < share:
                sample = self._prompts[number := self._queue[0]][0]
                if self._failures[number] > 1 or all(one.finish_reason for one in self._prompts[number]):
                    done[self._queue.popleft()] = None
                    continue
                if (room := room - len(sample.tokens)) < 0 and (orders or waiting):
                    break
                lane.batch.append(self._queue.popleft())
                ids, params = sample.prompt.ids, sample.params
                orders.append(PrefillOrder(ids[:-1], ids[-1], params.cache_salt, params.routed_experts))
            if orders:
                lane.busy, lane.deadline = True, time.monotonic() + self._config.timeout_seconds
                lane.thread = threading.Thread(target=self._call, args=(lane, orders), daemon=True)
                lane.thread.start()
        while self._queue and not healthy:
            done[self._queue.popleft()] = None

    def _call(self, lane: _Lane, orders: list[PrefillOrder]) -> None:
        try:
            handoffs = lane.instance(orders)
            # A broken transfer raises here.
            jax.block_until_ready([(one.chunks, one.states) for one in handoffs if one])
            if any(one and one.length != len(order.tokens) for one, order in zip(handoffs, orders, strict=True)):
                raise ValueError("the reply does not match the request")
            self._replies.put((lane, handoffs))
        except Exception as error:  # Whatever went wrong there, the prompts can still be computed here.
            self._replies.put((lane, f"{type(error).__name__}: {error}"))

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
