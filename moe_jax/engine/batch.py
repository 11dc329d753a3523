"""The running requests as NumPy arrays, so that planning a step needs no Python loop over them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from moe_jax.engine.request import Request

# In a step's input, a placeholder for the token that the previous step sampled and the host has not read yet.
IN_FLIGHT = -1
# In a step's input, a placeholder for a token whose embedding comes from an image.
IMAGE = -2
# In a step's results, the reasons why a row of logits gave no token.
NOT_FINITE, NOTHING_ALLOWED, REJECTED = -1, -2, -3


class Step(NamedTuple):
    """The plan of one step: arrays with an entry for each scheduled request, in the order of their slots.

    Attributes:
        starts: The position in the request of the first token that this step runs.
        lengths: How many tokens the request runs, including its speculative draft tokens, which come last.
        draws: Whether the step reaches the request's last token, and so samples (draws) a new one.
        rows: How many rows of logits the request gets: one if it samples, and one more for each draft token.
        generated: How many tokens the request has generated before this step.
        following: For a prompt chunk that does not end the prompt, the next prompt token. Otherwise 0.
        tokens: All the requests' input tokens, concatenated.
    """

    slots: np.ndarray
    serials: np.ndarray
    requests: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    drafts: np.ndarray
    draws: np.ndarray
    rows: np.ndarray
    first_rows: np.ndarray
    generated: np.ndarray
    following: np.ndarray
    tokens: np.ndarray

    @property
    def first_tokens(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def drafts_of(self, entry: int, first_token: int) -> list[int]:
        end = first_token + self.lengths[entry]
        return self.tokens[end - self.drafts[entry] : end].tolist()


class Samples(NamedTuple):
    """A step's results on the host, with no padding. Fields that no request asked for are None.

    Attributes:
        tokens: The token sampled from each row of logits, or a negative code such as `REJECTED`.
        logprobs: The `Logprobs` of those tokens.
        scores: For each input token, the `Logprobs` of the token after it, for `prompt_logprobs`.
        routes: For each input token, the experts that it was routed to.
    """

    tokens: np.ndarray
    logprobs: Any = None
    scores: Any = None
    routes: Any = None


class Batch:
    """The scheduler's state of the running requests. Each array has an entry for each batch slot of each DP rank.

    Attributes:
        serial: The request's admission number, which gives its age and tells a slot's occupants apart. 0 if free.
        cached: Tokens in the KV cache once the launched steps have run, not counting drafts that are not yet accepted.
        length: The request's length in tokens, including one that a launched step is sampling.
        in_flight: How many tokens launched steps have sampled that the host has not yet read.
        room: How many tokens the request's pages can hold.
        next_advance: When `cached` reaches this, the scheduler must call `CacheManager.advance`.
        pause_at: No step takes `cached` past this, because a snapshot of the linear-attention state is due there.
        computed: Tokens before this position have been computed before, and count as recomputed.
        watched: Whether new tokens take the slow path, `Scheduler._add_token`: for timing, logprobs, stops or grammar.
        wants: For each optional feature in `WANTS`, whether the request needs it.
    """

    WANTS = ("logprobs", "scores", "routes", "grammar", "images")

    def __init__(self, ranks: int, slots: int) -> None:
        self.ranks, self.slots, size = ranks, slots, ranks * slots
        self.requests, self.tokens = np.full((2, size), None)
        self.serial, self.cached, self.length, self.in_flight = np.zeros((4, size), np.int64)
        self.prompt_length, self.max_length, self.last_token = np.zeros((3, size), np.int64)
        self.room, self.next_advance, self.pause_at, self.computed = np.zeros((4, size), np.int64)
        self.watched, self.streams = np.zeros((2, size), bool)
        self._wants = np.zeros((len(self.WANTS), size), bool)
        self.wants = dict(zip(self.WANTS, self._wants, strict=True))
        self._serials = itertools.count(1)

    @property
    def pending(self) -> np.ndarray:
        """How many tokens each request must run before it can sample. 0 for one that has reached its max length."""
        return np.where(self.length < self.max_length, self.length - self.cached, 0)

    def by_rank(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.ranks, self.slots)

    def free_slot(self, rank: int) -> int:
        return rank * self.slots + int(self.by_rank(self.serial)[rank].argmin())

    def seat(self, request: Request, cached: int) -> None:
        """Fill in the slot of a newly admitted request, which has `cached` tokens in the KV cache."""
        slot, transcript = request.slot, request.transcript
        self.requests[slot], self.tokens[slot], self.serial[slot] = request, request.tokens, next(self._serials)
        self.cached[slot], self.length[slot], self.in_flight[slot] = cached, len(request.tokens), 0
        self.prompt_length[slot], self.max_length[slot] = len(request.prompt.ids), request.prompt.max_length
        self.last_token[slot], self.computed[slot] = request.tokens[-1], request.computed
        self.watched[slot], self.streams[slot] = True, request.mailbox.streams  # Watch the first token, to time it.
        self.wants["logprobs"][slot] = transcript.logprobs is not None
        self.wants["scores"][slot] = transcript.is_scoring
        self.wants["routes"][slot] = transcript.routes is not None
        self.wants["grammar"][slot] = request.ending.grammar is not None
        self.wants["images"][slot] = bool(request.prompt.images)

    def vacate(self, slot: int) -> None:
        self.requests[slot] = self.tokens[slot] = None
        self.serial[slot] = self.length[slot] = self.max_length[slot] = 0

    def running_on(self, rank: int) -> np.ndarray:
        """The slots that are in use, oldest first."""
        serials = self.by_rank(self.serial)[rank]
        return rank * self.slots + serials.argsort()[self.slots - np.count_nonzero(serials) :]

    def wants_of(self, step: Step) -> set[str]:
        return set(itertools.compress(self.WANTS, self._wants[:, step.slots].any(1).tolist()))

    def is_current(self, step: Step) -> np.ndarray:
        """Which of the step's requests still hold the slots that they had when it was planned."""
        return self.serial[step.slots] == step.serials

    def plan(self, budget: int, drafts: Mapping[int, list[int]]) -> Step:
        """Plan a step of at most `budget` tokens per rank. Decodes come first, then prefill chunks, then drafts."""
        pending = self.pending
        has_long_runs = drafts or pending.max() > 1
        lengths, drafted = self._share_out(budget, pending, drafts) if has_long_runs else (pending, 0 * pending)
        (slots,) = lengths.nonzero()
        sizes, draws = (lengths + drafted)[slots], (lengths == pending)[slots]
        rows = draws + drafted[slots]
        step = Step(
            slots,
            self.serial[slots],
            self.requests[slots],
            starts=self.cached[slots],
            lengths=sizes,
            drafts=drafted[slots],
            draws=draws,
            rows=rows,
            first_rows=rows.cumsum() - rows,
            generated=(self.length - self.prompt_length)[slots],
            following=np.zeros(len(slots), np.int64),
            tokens=np.where(self.in_flight, IN_FLIGHT, self.last_token)[slots].repeat(sizes),
        )
        if has_long_runs:
            self._fill_long_runs(step, np.flatnonzero((pending + drafted)[slots] > 1), drafts)
        return step

    def _share_out(self, budget: int, pending: np.ndarray, drafts: Mapping[int, list[int]]) -> tuple[np.ndarray, ...]:
        """How many of its own tokens each slot runs, and how many drafts."""
        lengths, drafted = (pending == 1).astype(np.int64), np.zeros_like(pending)
        left = (budget - self.by_rank(lengths).sum(1)).tolist()
        reading = np.flatnonzero(pending > 1)
        for slot in reading[self.serial[reading].argsort()].tolist():
            lengths[slot] = min(pending[slot], left[slot // self.slots], self.pause_at[slot] - self.cached[slot])
            left[slot // self.slots] -= lengths[slot]
        for slot, tokens in drafts.items():
            if pending[slot] == 1:
                space = min(self.room[slot], self.max_length[slot] - 1) - self.length[slot]
                drafted[slot] = min(len(tokens), space, left[slot // self.slots])
                left[slot // self.slots] -= drafted[slot]
        return lengths, drafted

    def _fill_long_runs(self, step: Step, entries: np.ndarray, drafts: Mapping[int, list[int]]) -> None:
        """Fill in `step.tokens` and `step.following` for the entries that run a prompt chunk or draft tokens."""
        columns = (step.slots, step.first_tokens, step.starts, step.lengths)
        for entry, slot, first, start, length in zip(entries, *(x[entries].tolist() for x in columns), strict=True):
            run = self.tokens[slot][start : start + length + 1]
            if not step.draws[entry]:
                step.following[entry] = run[-1]
            step.tokens[first : first + length] = list(itertools.chain(run, drafts.get(slot, ())))[:length]
