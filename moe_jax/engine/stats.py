"""What an engine has done, and the clock that times it."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator


@dataclasses.dataclass
class Stats:
    """An engine's totals since it started, or since a reset. Each of a prompt's `n` samples counts as a request.

    Times exclude compilation, whether by the engine or by a prefill instance in its process.

    Attributes:
        cached_tokens: The prompt tokens that were found in the cache.
        recomputed_tokens: Tokens that were computed again after a preemption, new weights or a lost page.
        seconds: Time spent stepping.
        first_token_seconds: The sum over `first_tokens` requests of the wait from being added to a first token.
        busiest_rank_pairs: Over all steps and layers, the (token, expert) pairs of the busiest expert-parallel rank.
        mean_rank_pairs: Over all steps and layers, the mean of the expert-parallel ranks' (token, expert) pairs.
        handoffs: Prompts that a prefill instance computed.
        failed_handoffs: Attempts to have a prefill instance compute a prompt that failed or timed out.
        draft_tokens: Speculative tokens that steps have verified.
        accepted_tokens: Speculative tokens that were accepted.
        expert_cache_hits: With an expert cache: over all steps and layers, the experts that were needed and in a slot.
        expert_cache_misses: Those that had to be brought in, even if a guess had begun that.
        expert_bytes_read: What those and wrong guesses took from the disk or the host.
        rank_pairs: The (token, expert) pairs that each expert-parallel rank has computed.
        running_requests: Requests in the batch. This and the next two are current values, not totals.
        waiting_requests: Queued, suspended, or with a prefill instance.
        cache_usage: The share of the devices' pages that requests hold.
    """

    steps: int = 0
    finished_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    pages_from_host: int = 0
    pages_from_disk: int = 0
    pages_lost: int = 0
    slots_moved: int = 0
    handoffs: int = 0
    failed_handoffs: int = 0
    seconds: float = 0.0
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    busiest_rank_pairs: int = 0
    mean_rank_pairs: float = 0.0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    expert_cache_hits: int = 0
    expert_cache_misses: int = 0
    expert_bytes_read: int = 0
    rank_pairs: tuple[int, ...] = ()
    running_requests: int = 0
    waiting_requests: int = 0
    cache_usage: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0

    @property
    def time_to_first_token(self) -> float:
        """The mean, in seconds."""
        return self.first_token_seconds / max(1, self.first_tokens)

    @property
    def cache_hit_rate(self) -> float:
        return self.cached_tokens / max(1, self.prompt_tokens)

    @property
    def expert_cache_hit_rate(self) -> float:
        """The share of the needed experts that were in memory. 1 with no expert cache."""
        return 1 - self.expert_cache_misses / max(1, self.expert_cache_hits + self.expert_cache_misses)

    @property
    def rank_imbalance(self) -> float:
        """The busiest EP rank's load divided by the mean. 1 is perfectly balanced."""
        return self.busiest_rank_pairs / self.mean_rank_pairs if self.mean_rank_pairs else 1.0

    def __repr__(self) -> str:
        rates = ("tokens_per_second", "time_to_first_token", "cache_hit_rate", "rank_imbalance")
        of_experts = ("expert_cache_hit_rate",) if self.expert_cache_hits or self.expert_cache_misses else ()
        shown = {name: getattr(self, name) for name in (*rates, *of_experts)} | {
            name: value for name, value in vars(self).items() if value and name != "rank_pairs"
        }
        return "Stats(" + ", ".join(f"{name}={round(value, 3)}" for name, value in shown.items()) + ")"


class Clock:
    """A clock, in seconds, that stands still while any thread compiles."""

    def __init__(self) -> None:
        self.compile_seconds = 0.0
        self._lock, self._compilers, self._stopped_at = threading.Lock(), 0, 0.0

    def now(self) -> float:
        with self._lock:
            return (self._stopped_at if self._compilers else time.perf_counter()) - self.compile_seconds

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with self._lock:
            if not self._compilers:
                self._stopped_at = time.perf_counter()
            self._compilers += 1
        try:
            yield
        finally:
            with self._lock:
                self._compilers -= 1
                if not self._compilers:
                    self.compile_seconds += time.perf_counter() - self._stopped_at
