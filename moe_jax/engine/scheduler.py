"""Which tokens run in each step, and on which rank. Host code, with no device in it."""

import collections
import dataclasses
import itertools
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from moe_jax.engine.cache import manager
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.stats import Stats

_LOOKAHEAD = 64  # Waiting requests that one step looks at, so that its cost does not grow with the queue.


@dataclasses.dataclass(eq=False)
class Request(manager.Sequence):
    """Attributes:
    max_length: It needs no more steps once it has this many tokens.
    unread: Tokens that launched steps will have drawn, but that the host has not seen.
    slot: While it runs, its place on its rank for the states that layers keep for each sequence.
    handoff: Keys and values from a prefill instance, for the first `handoff.length` tokens.
    num_cached_tokens: What the cache had of its prompt, or None before it is first admitted.
    """

    max_length: int = sys.maxsize

    def __post_init__(self) -> None:
        super().__post_init__()
        self.unread = self.furthest = self.rank = self.slot = 0
        self.handoff: Any = None
        self.num_cached_tokens: int | None = None

    @property
    def pending(self) -> int:
        length = len(self.tokens) + self.unread
        return length - self.cached if length < self.max_length else 0


class Work[R: Request](NamedTuple):
    """`length` tokens of a request, from position `start`. If they are its last, the step `draws` another."""

    request: R
    start: int
    length: int
    draws: bool


def lengths_of[R: Request](plan: list[list[Work[R]]]) -> list[list[int]]:
    return [[work.length for work in share] for share in plan]


class Scheduler[R: Request]:
    """Continuous batching, first come first served.

    When a rank runs out of pages, its youngest request gives its pages up and waits at the head of the queue. Any one
    request fits in a rank's pages, so the oldest always advances.
    """

    def __init__(self, config: EngineConfig, managers: Sequence[manager.CacheManager], stats: Stats) -> None:
        self._config, self.managers, self._stats = config, managers, stats
        self._running: list[list[R]] = [[] for _ in managers]  # Oldest first.
        self._waiting = collections.OrderedDict[R, None]()

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not any(self._running)

    def add(self, request: R) -> None:
        self._waiting[request] = None

    def remove(self, request: R) -> None:
        """Forget a request, finished or not."""
        self._waiting.pop(request, None)
        if request.pages:
            self._running[request.rank].remove(request)
            self.managers[request.rank].release(request)

    def grow(self, *, may_preempt: bool) -> bool:
        """Give the running requests pages for their next tokens. False if a preemption is needed but not allowed."""
        for cache, running in zip(self.managers, self._running, strict=True):
            for request in list(running):
                length = request.cached + request.pending
                while request.pages and cache.shortfall(request, length) > cache.available:
                    if not may_preempt:
                        return False
                    self._stats.preemptions += 1
                    self._requeue(running[-1], suspend=self._config.kv_cache.manager == "v2")
                if request.pages:
                    cache.grow(request, length)
        return True

    def admit(self) -> list[tuple[R, int]]:
        """Start what fits. Returns each newcomer, and how many of its tokens the cache had."""
        admitted = []
        for request in list(
            itertools.islice(self._waiting, _LOOKAHEAD + self._config.max_batch_size * len(self.managers))
        ):
            if not (choice := self._choose_rank(request)):
                break
            rank, hit, start = choice
            if start is not None:
                del self._waiting[request]
                if self.managers[rank].plan.sequence_states:
                    taken = {other.slot for other in self._running[rank]}
                    request.slot = next(slot for slot in itertools.count() if slot not in taken)
                self._running[rank].append(request)
                request.rank = rank
                self.managers[rank].admit(request, hit, start)
                admitted.append((request, hit))
        return admitted

    def discard(self, rank: int, pages: Collection[int]) -> None:
        """These pages did not come back from a tier, so the newcomers that hold them start again."""
        self.managers[rank].discard(pages)
        for request in reversed(list(self._running[rank])):
            if not set(pages).isdisjoint(itertools.chain(*request.pages)):
                request.cached = request.published * self.managers[rank].plan.page_size  # Nothing later is written.
                self._requeue(request, suspend=False)

    def plan(self) -> list[list[Work[R]]]:
        """Each rank's work for one step. Decoding comes first, so a long prompt never stalls it."""
        plan = []
        for running in self._running:
            budget, share = self._config.max_num_tokens, []
            for request in sorted(running, key=lambda request: request.pending > 1):
                if length := min(request.pending, budget):
                    share.append(Work(request, request.cached, length, length == request.pending))
                    budget -= length
            plan.append(share)
        return plan

    def launched(self, plan: list[list[Work[R]]]) -> None:
        for request, start, length, draws in itertools.chain(*plan):
            self._stats.recomputed_tokens += max(0, min(request.furthest, start + length) - start)
            request.furthest = max(request.furthest, start + length)
            request.unread += draws
            self.managers[request.rank].advance(request, length)

    def _choose_rank(self, request: R) -> tuple[int, int, int | None] | None:
        """The rank with the most of its prefix, unless that is overloaded; its hit there, and where it would start.

        It has no start yet if it should wait for that rank, or for pages about to be written. None if no rank has room.
        """
        config, loads = self._config, [len(running) for running in self._running]
        # One that was suspended waits for the rank that still has all its work.
        bound = 0 < request.furthest <= self.managers[request.rank].match(request)
        options = []
        for rank, (cache, running) in enumerate(zip(self.managers, self._running, strict=True)):
            if loads[rank] >= config.max_batch_size or (bound and rank != request.rank):
                continue
            backlog, hit = sum(other.pending for other in running), cache.match(request)
            start = max(hit, request.handoff.length if request.handoff else 0)
            soon = start == hit and self._is_being_written(request, hit, rank)
            # A spare page for each running request keeps a newcomer from being preempted at once.
            fits = cache.cost(request, hit, start) + loads[rank] * len(cache.plan.groups) <= cache.available
            wait = soon or (hit > 0 and backlog >= config.max_num_tokens)
            if soon or (fits and (wait or backlog < config.max_num_tokens)):
                overloaded = loads[rank] > min(loads) + max(4, config.max_batch_size // 4)
                options.append(
                    ((overloaded, -(hit + soon), loads[rank], backlog), (rank, hit, None if wait else start))
                )
        return min(options, key=lambda option: option[0])[1] if options else None

    def _is_being_written(self, request: R, hit: int, rank: int) -> bool:
        size = self.managers[rank].plan.page_size
        block, end = hit // size, (hit // size + 1) * size
        return end < len(request.tokens) and any(
            other.published <= block and end <= len(other.tokens) and other.key(block, size) == request.key(block, size)
            for other in self._running[rank]
        )

    def _requeue(self, request: R, *, suspend: bool) -> None:
        self._running[request.rank].remove(request)
        self.managers[request.rank].release(request, suspend=suspend)
        self._waiting[request] = None
        self._waiting.move_to_end(request, last=False)
