"""Every change to a request: queueing, starting, preempting, adding tokens and finishing. There is no device here."""

import collections
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from moe_jax.engine.batch import NOT_FINITE, NOTHING_ALLOWED, REJECTED, Batch, Samples, Step
from moe_jax.engine.cache.manager import CacheManager, PagedSequence
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.disaggregation.handoff import Handoff
from moe_jax.engine.frontend.outputs import FinishReason
from moe_jax.engine.request import Fault, Request, RequestId, Status, Update
from moe_jax.engine.stats import Clock, Stats
from moe_jax.text.grammar import fault_in

_MOST_PASSED_OVER = 64  # The most waiting requests that one step skips, so that its cost does not grow with the queue.
_FAULTS = {
    NOT_FINITE: Fault("The logits", "are not finite. Check the weights, or use a wider dtype."),
    NOTHING_ALLOWED: Fault(
        "No token", "is allowed by all of allowed_token_ids, min_tokens and structured_outputs.", "allowed_token_ids"
    ),
}


class Changes(NamedTuple):
    """Pending updates to the device tables."""

    newcomers: dict[Request, tuple[int, Handoff | None]]  # Each one's prefix cache hit, and any handoff to unpack.
    grown: dict[Request, list[int]]  # How many of its pages, per group, the tables have.


class RankChoice(NamedTuple):
    """The rank chosen for a request, and how much of the request is already computed.

    Attributes:
        hit: How many of the request's tokens are in that rank's prefix cache.
        start: The first token to compute. It is later than `hit` if a prefill instance has computed more.
        waits: The request should start on this rank, but in a later step.
    """

    rank: int
    hit: int
    start: int
    waits: bool


class Scheduler:
    """The continuous-batching scheduler, first come first served.

    When a rank runs out of pages, its youngest request is preempted, and waits at the head of the queue. Any one
    request fits in a rank's pages, so the oldest always advances.

    Attributes:
        requests: The unfinished requests, by id.
        first_token_watchers: Each is called with the seconds that a request waited for its first token.
    """

    def __init__(self, config: EngineConfig, managers: Sequence[CacheManager], stats: Stats, clock: Clock) -> None:
        self._config, self._stats, self._clock = config, stats, clock
        self.requests: dict[RequestId, Request] = {}
        self.first_token_watchers: list[Callable[[float], None]] = []
        self._weight_version = 0
        self.restart(managers)

    def restart(self, managers: Sequence[CacheManager], *, new_weights: bool = False) -> None:
        """Begin again with an empty cache. Every request keeps its tokens, and waits."""
        self.managers, self.batch = managers, Batch(len(managers), self._config.slots)
        self._queue = collections.OrderedDict.fromkeys(self.requests.values())
        self._changes, self._stop_ids = Changes({}, {}), collections.Counter[int]()
        self._is_full = False  # No rank had room for the queue's head, and none has gained any since.
        self._weight_version += new_weights
        for request in self._queue:
            request.status, request.handoff = Status.WAITING, None
            request.computed = max(request.computed, request.sequence.cached)
            old = request.sequence
            request.sequence = PagedSequence(request.tokens, old.salt, request.transcript.routes, old.images)
            if new_weights:
                request.transcript.start_version(self._weight_version, request.generated)

    @property
    def has_work(self) -> bool:
        """Whether any request is queued or running, and not just in transit."""
        return bool(self._queue or self.num_running)

    @property
    def num_running(self) -> int:
        return int(np.count_nonzero(self.batch.serial))

    def is_crowded(self, pool_tokens: int) -> bool:
        """Whether requests are waiting, and a batch of the oldest would overflow the pools although each would fit."""
        if not self._queue:
            return False
        first = itertools.islice(self.requests.values(), len(self.batch.serial))
        # A prompt's samples share its pages.
        lengths = [request.generated if request.sample else len(request.tokens) for request in first]
        return max(lengths) < pool_tokens and sum(lengths) > pool_tokens * len(self.managers)

    def add(self, request: Request) -> None:
        request.added_at = self._clock.now()
        request.transcript.start_version(self._weight_version, 0)
        self.requests[request.id] = request
        self._enqueue(request, Status.WAITING)

    def send_away(self, request: Request) -> None:
        """Take a request out of the queue until it `arrives` back from a prefill instance."""
        del self._queue[request]
        request.status = Status.IN_TRANSIT

    def arrives(self, request: Request, handoff: Handoff | None) -> None:
        request.handoff = handoff
        self._enqueue(request, Status.WAITING)

    def finish(self, request: Request, reason: FinishReason, fault: Fault | None = None) -> None:
        if request.status is Status.RUNNING:
            self._stop_running(request)
        self._queue.pop(request, None)
        del self.requests[request.id]
        request.finished_at = self._clock.now()
        request.ending.release()
        request.status, request.finish_reason, request.fault, request.handoff = Status.FINISHED, reason, fault, None
        self._is_full = False
        request.mailbox.post(Update(request, request.generated, reason))

    def grow(self, *, may_preempt: bool) -> bool:
        """Give the running requests pages for their next tokens. False if a preemption is needed but not allowed."""
        batch = self.batch
        needed = batch.cached + batch.pending
        due = np.flatnonzero((batch.serial > 0) & ((batch.cached >= batch.next_advance) | (needed > batch.room)))
        if not len(due):
            return True
        due = due[batch.serial[due].argsort()]
        requests = batch.requests[due]
        for request, cached in zip(requests, batch.cached[due].tolist(), strict=True):
            self._manager_of(request).advance(request.sequence, cached)
        for request, length in zip(requests, needed[due].tolist(), strict=True):
            while request.status is Status.RUNNING and not self._grow(request, length):
                if not may_preempt:
                    return False
                self._stats.preemptions += 1
                youngest = batch.requests[batch.running_on(request.slot // batch.slots)[-1]]
                self._requeue(youngest, suspend=self._config.kv_cache.manager == "v2")
        return True

    def reserve(self, extra: int) -> None:
        """Give each running request pages for `extra` more tokens, for drafts, if its rank has pages to spare."""
        batch = self.batch
        wanted = np.minimum(batch.length + extra, batch.max_length)
        for slot in np.flatnonzero(wanted > batch.room).tolist():
            self._grow(batch.requests[slot], int(wanted[slot]))

    def admit(self) -> None:
        """Start as many waiting requests as fit, in the queue's order."""
        if self._is_full:
            return
        admitted, passed_over = [], 0
        for request in self._queue:
            choice = choose_rank(request, self.batch, self.managers, self._config)
            if choice is None or passed_over == _MOST_PASSED_OVER:
                self._is_full = not passed_over
                break
            if choice.waits:
                passed_over += 1
            else:
                self._start_running(request, choice)
                admitted.append(request)
        for request in admitted:
            del self._queue[request]

    def discard(self, rank: int, pages: Collection[int]) -> None:
        """Requeue the requests that hold these pages, which could not be read back from a tier."""
        self.managers[rank].discard(pages)
        for request in self.batch.requests[self.batch.running_on(rank)][::-1]:
            if not set(pages).isdisjoint(itertools.chain(*request.sequence.pages)):
                self._requeue(request, suspend=False)

    def take_changes(self) -> Changes:
        """Return and clear the pending changes, which the caller must apply to the devices before the next step."""
        changes, self._changes = self._changes, Changes({}, {})
        for request, (hit, handoff) in changes.newcomers.items():
            request.handoff = None
            if handoff and handoff.routes is not None:
                request.transcript.add_routes(0, np.asarray(handoff.routes), None)
            self._manager_of(request).advance(request.sequence, request.sequence.cached)
            if request.num_cached_tokens is None:
                request.num_cached_tokens, request.started_at = hit, self._clock.now()
                self._stats.prompt_tokens += len(request.prompt.ids)
                self._stats.cached_tokens += hit
        return changes

    def launched(self, step: Step) -> None:
        batch, slots = self.batch, step.slots
        ends = step.starts + step.lengths - step.drafts
        self._stats.recomputed_tokens += int((np.minimum(batch.computed[slots], ends) - step.starts).clip(0).sum())
        batch.cached[slots] = ends
        batch.length[slots] += step.draws
        batch.in_flight[slots] += step.draws
        batch.wants["scores"][slots] &= ~step.draws
        batch.wants["images"][slots] &= ~step.draws
        if len(step.tokens) > step.rows.sum():  # Prefill shortens backlogs, and frees pages behind windows.
            self._is_full = False

    def commit(self, step: Step, samples: Samples) -> np.ndarray:
        """Give the requests a step's results. Returns how many draft tokens of each were accepted."""
        batch, first_rows, accepted = self.batch, step.first_rows, np.zeros_like(step.drafts)
        if step.drafts.any():
            owners = np.arange(len(step.slots)).repeat(step.rows)
            accepted = np.bincount(owners[samples.tokens != REJECTED], minlength=len(accepted)) - step.draws
            self._stats.draft_tokens += int(step.drafts.sum())
            self._stats.accepted_tokens += int(accepted.sum())
        self._record(step, samples, accepted)

        entries = np.flatnonzero(step.draws & batch.is_current(step))
        slots, rows, right = step.slots[entries], first_rows[entries], accepted[entries]
        tokens = samples.tokens[rows + right]
        batch.in_flight[slots] -= 1
        batch.cached[slots] += right
        batch.length[slots] += right
        batch.last_token[slots] = tokens
        may_end = (tokens < 0) | (batch.length[slots] >= batch.max_length[slots])
        if not self._stop_ids.keys().isdisjoint(tokens.tolist()):
            may_end |= np.isin(tokens, list(self._stop_ids))
        plain = ~(may_end | batch.watched[slots] | (right > 0))
        for own, token in zip(batch.tokens[slots[plain]], tokens[plain].tolist(), strict=True):
            own.append(token)
        self._stats.generated_tokens += int(plain.sum())
        streamed = entries[plain & batch.streams[slots]]
        for request, before in zip(step.requests[streamed], step.generated[streamed].tolist(), strict=True):
            request.mailbox.post(Update(request, before + 1, None))
        for request, row, count in zip(batch.requests[slots[~plain]], rows[~plain], right[~plain], strict=True):
            for own_row in range(row, row + count + 1):
                if request.status is Status.RUNNING:
                    self._add_token(request, samples, own_row)
        return accepted

    def _record(self, step: Step, samples: Samples, accepted: np.ndarray) -> None:
        """Record a step's routed experts and prompt logprobs. A finished request's routes stay with its pages."""
        if samples.routes is None and samples.scores is None:
            return
        kept = step.lengths - step.drafts + accepted
        for request, first, start, length in zip(step.requests, step.first_tokens, step.starts, kept, strict=True):
            if request.transcript.routes is not None and samples.routes is not None:
                routes = samples.routes[first : first + length]
                request.transcript.add_routes(start, routes, request.sequence.cached_routes)
            if request.transcript.is_scoring and request.status is Status.RUNNING:
                request.transcript.add_scores(samples.scores, first, start, length)

    def _add_token(self, request: Request, samples: Samples, row: int) -> None:
        if not request.generated:
            self._stats.first_tokens += 1
            request.first_token_at = self._clock.now()
            self._stats.first_token_seconds += request.first_token_at - request.added_at
            for observe in self.first_token_watchers:
                observe(request.first_token_at - request.added_at)
        token, grammar = int(samples.tokens[row]), request.ending.grammar
        stops = token >= 0 and request.ending.stops_at(token, request.generated + 1)
        fault = _FAULTS.get(token)
        if grammar is not None and grammar.is_error():
            fault = Fault("The grammar", f"cannot go on: {fault_in(grammar.get_error())}.", "structured_outputs")
        if fault:
            self._stats.finished_requests += 1
            self.finish(request, "error", fault)
            return
        request.tokens.append(token)
        self._stats.generated_tokens += 1
        if (logprobs := request.transcript.logprobs) is not None:
            logprobs.append(samples.logprobs.entry(row, token, request.params.logprobs))
        if stops or len(request.tokens) == request.prompt.max_length:
            self._stats.finished_requests += 1
            self.finish(request, "stop" if stops else "length")
            return
        self.batch.watched[request.slot] = logprobs is not None or request.ending.reads_every_token
        if request.mailbox.streams:
            request.mailbox.post(Update(request, request.generated, None))

    def _manager_of(self, request: Request) -> CacheManager:
        return self.managers[request.slot // self.batch.slots]

    def _enqueue(self, request: Request, status: Status) -> None:
        request.status, self._queue[request] = status, None

    def _start_running(self, request: Request, choice: RankChoice) -> None:
        request.status, request.slot = Status.RUNNING, self.batch.free_slot(choice.rank)
        handoff = request.handoff if choice.start > choice.hit else None
        windows_from = handoff.windows_from if handoff else 0
        own_slot = request.slot % self.batch.slots
        self.managers[choice.rank].admit(request.sequence, choice.hit, choice.start, windows_from, own_slot)
        self.batch.seat(request, cached=choice.start)
        self._stop_ids.update(request.ending.stop_ids)
        self._changes.newcomers[request] = choice.hit, handoff
        self._changes.grown[request] = [0] * len(request.sequence.pages)
        self._note_pages(request)

    def _grow(self, request: Request, length: int) -> bool:
        """Give a request pages for `length` tokens. Returns False, and does nothing, if its rank lacks them."""
        cache, sequence = self._manager_of(request), request.sequence
        if (shortfall := cache.shortfall(sequence, length)) > cache.available:
            return False
        if shortfall:
            self._changes.grown.setdefault(request, list(map(len, sequence.pages)))
            cache.grow(sequence, length)
        self._note_pages(request)
        return True

    def _note_pages(self, request: Request) -> None:
        cache = self._manager_of(request)
        self.batch.room[request.slot] = min(map(len, request.sequence.pages)) * cache.plan.page_size
        self.batch.next_advance[request.slot] = cache.next_advance(request.sequence)
        self.batch.pause_at[request.slot] = min(request.sequence.snapshots_due, default=request.prompt.max_length)

    def _stop_running(self, request: Request, *, suspend: bool = False) -> None:
        batch, slot, cache = self.batch, request.slot, self._manager_of(request)
        self._changes.grown.pop(request, None)
        if self._changes.newcomers.pop(request, None) is None:  # A newcomer has written nothing.
            cache.advance(request.sequence, int(batch.cached[slot]))
            request.computed = max(request.computed, request.sequence.cached)
        cache.release(request.sequence, suspend=suspend)
        batch.vacate(slot)
        self._stop_ids -= collections.Counter(request.ending.stop_ids)

    def _requeue(self, request: Request, *, suspend: bool) -> None:
        self._stop_running(request, suspend=suspend)
        self._enqueue(request, Status.SUSPENDED if suspend else Status.WAITING)
        self._queue.move_to_end(request, last=False)
        self._is_full = False


def choose_rank(
    request: Request, batch: Batch, managers: Sequence[CacheManager], config: EngineConfig
) -> RankChoice | None:
    """Choose the rank with the longest prefix cache hit, unless it is overloaded. None if no rank has room."""
    sequence, pending = request.sequence, batch.by_rank(batch.pending)
    loads, backlogs = np.count_nonzero(batch.by_rank(batch.serial), 1).tolist(), pending.sum(1).tolist()
    ranks = [rank for rank, load in enumerate(loads) if load < batch.slots]
    if request.status is Status.SUSPENDED:
        home = request.slot // batch.slots
        if managers[home].match(sequence, request.reusable) >= request.computed:  # Resume where its KV is.
            ranks = [home] if home in ranks else []
    crowded = min(loads) + max(4, config.max_batch_size // 4)
    options = []
    for rank in ranks:
        manager, hit = managers[rank], managers[rank].match(sequence, request.reusable)
        start = max(hit, request.handoff.length if request.handoff else 0)
        more_is_coming = start == hit and _next_page_is_being_written(request, hit, batch, rank, manager)
        # A spare page for each running request keeps a newcomer from being preempted at once.
        fits = manager.cost(sequence, hit, start) + loads[rank] * len(manager.plan.groups) <= manager.available
        is_busy = backlogs[rank] >= config.max_num_tokens
        if more_is_coming or (fits and (hit > 0 or not is_busy)):
            preference = loads[rank] > crowded, -(hit + more_is_coming), loads[rank], backlogs[rank]
            options.append((preference, RankChoice(rank, hit, start, waits=more_is_coming or is_busy)))
    return min(options)[1] if options else None


def _next_page_is_being_written(request: Request, hit: int, batch: Batch, rank: int, manager: CacheManager) -> bool:
    """Whether a running request is about to compute this request's next page, which it could then reuse."""
    plan = manager.plan
    if plan.sequence_states:
        if not plan.num_snapshots:
            return False
        hit = manager.match_pages(request.sequence, request.reusable)  # A snapshot may come after the last of them.
    block = hit // plan.page_size
    end = (block + 1) * plan.page_size
    if end > request.reusable:
        return False
    own = slice(rank * batch.slots, (rank + 1) * batch.slots)
    key = request.sequence.key(block, plan)
    for other in batch.requests[own][(batch.next_advance[own] <= end) & (batch.length[own] >= end)]:
        has_key = len(other.tokens) >= end + plan.lookahead
        if other.sequence.published <= block and has_key and other.sequence.key(block, plan) == key:
            return True
    return False
