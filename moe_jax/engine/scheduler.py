"""Which tokens run in each step, and in which pages they are cached. Host code, with no device in it."""

import collections
import dataclasses
from typing import NamedTuple

from moe_jax.engine.config import EngineConfig


@dataclasses.dataclass(eq=False)
class Request:
    """One growing sequence. The first `cached` of its tokens have their keys and values in `pages`."""

    tokens: list[int]
    cached: int = dataclasses.field(default=0, init=False)
    pages: list[int] = dataclasses.field(default_factory=list, init=False)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached


class Work[R: Request](NamedTuple):
    """The next `length` tokens of a request."""

    request: R
    length: int


@dataclasses.dataclass
class _Rank[R: Request]:
    free_pages: list[int]
    running: list[R] = dataclasses.field(default_factory=list)  # Oldest first.


class Scheduler[R: Request]:
    """Continuous batching, first come first served.

    When a rank runs out of pages, its youngest request gives its pages up and is recomputed later. Any one request
    fits in a rank's pages, so the oldest always advances.
    """

    def __init__(self, config: EngineConfig, num_ranks: int) -> None:
        self._config = config
        self._ranks = [_Rank[R](list(reversed(range(config.kv_cache.num_pages)))) for _ in range(num_ranks)]
        self._waiting = collections.deque[R]()

    def add(self, request: R) -> None:
        self._waiting.append(request)

    def remove(self, request: R) -> None:
        """Forget a request, finished or not."""
        for rank in self._ranks:
            if request in rank.running:
                self._evict(rank, request)
                return
        if request in self._waiting:
            self._waiting.remove(request)

    def forget_cache(self) -> None:
        """The pages' contents are lost, so every request starts again from its tokens."""
        for rank in self._ranks:
            while rank.running:
                self._preempt_youngest(rank)

    def schedule(self) -> list[list[Work[R]]]:
        """Each rank's work for one step. The caller adds to each request's `cached` once the step has run."""
        for rank in self._ranks:
            self._grow(rank)
        self._admit()
        return [self._fill_step(rank) for rank in self._ranks]

    def _grow(self, rank: _Rank[R]) -> None:
        for request in list(rank.running):
            while self._pages_short(request) > len(rank.free_pages) and request in rank.running:
                self._preempt_youngest(rank)
            if request not in rank.running:
                return  # Nor is any younger one.
            self._allocate(rank, request)

    def _admit(self) -> None:
        while self._waiting:
            # A spare page for each running request keeps a newcomer from being preempted at once.
            short = self._pages_short(self._waiting[0])
            open_ranks = [
                rank
                for rank in self._ranks
                if len(rank.running) < self._config.max_batch_size
                and self._backlog(rank) < self._config.max_num_tokens
                and short + len(rank.running) <= len(rank.free_pages)
            ]
            if not open_ranks:
                return
            rank = min(open_ranks, key=lambda rank: (len(rank.running), self._backlog(rank)))
            rank.running.append(request := self._waiting.popleft())
            self._allocate(rank, request)

    def _fill_step(self, rank: _Rank[R]) -> list[Work[R]]:
        # Only the youngest can be part-way through a prompt, so age order also puts every decode before it.
        budget, work = self._config.max_num_tokens, []
        for request in rank.running:
            if length := min(request.pending, budget):
                work.append(Work(request, length))
                budget -= length
        return work

    def _backlog(self, rank: _Rank[R]) -> int:
        return sum(request.pending for request in rank.running)

    def _pages_short(self, request: R) -> int:
        return -(-len(request.tokens) // self._config.kv_cache.tokens_per_block) - len(request.pages)

    def _allocate(self, rank: _Rank[R], request: R) -> None:
        request.pages += [rank.free_pages.pop() for _ in range(self._pages_short(request))]

    def _preempt_youngest(self, rank: _Rank[R]) -> None:
        self._waiting.appendleft(request := rank.running[-1])
        self._evict(rank, request)

    def _evict(self, rank: _Rank[R], request: R) -> None:
        rank.running.remove(request)
        rank.free_pages += reversed(request.pages)
        request.pages, request.cached = [], 0
