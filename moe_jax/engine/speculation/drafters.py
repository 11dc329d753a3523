"""The host's side of drafting: which tokens to propose, and when drafts are worth verifying.

`NgramDrafter` (prompt lookup) proposes what followed an earlier occurrence of a request's last few tokens. `MtpDrafter`
proposes what the model's multi-token prediction (MTP) layer computed. With either, each request should have pages for
`extra_tokens` more tokens than it has.
"""

import itertools
from typing import Any

import numpy as np

from moe_jax.engine.batch import Batch, Step
from moe_jax.engine.config import EngineConfig, SpeculativeConfig
from moe_jax.engine.request import Request

type Drafts = dict[int, list[int]]  # By slot.

_REQUESTS_PER_DRAFT = 4
_MOST_DOUBT = 12
_LONGEST_MATCH = 64  # The most tokens that are compared, backwards, for a new match.
_TOKENS_TO_COME = 4096  # The most that a hash table is sized for, beyond those that it starts with.
_LONGEST_PAUSE = 64  # Tokens.


def _worth_verifying(drafts: int, requests: int) -> bool:
    """Whether there are enough drafts to verify. Drafts enlarge the step, and make every request wait for the host."""
    return drafts > 0 and drafts * _REQUESTS_PER_DRAFT >= requests


def _paid_off(drafted: np.ndarray, accepted: np.ndarray) -> np.ndarray:
    """Whether drafting paid off: half must be accepted, since a rejected draft still costs its experts' reads."""
    return 2 * accepted >= drafted


class Lookup:
    """Tracks the earlier span that a growing list of tokens is now repeating, in constant time per token.

    Attributes:
        source: The position of the token that is predicted to come next.
        matched: How many tokens before `source` equal the list's last tokens; 0 if there is no match.
        doubt: Extra matching tokens required, beyond `prompt_lookup_min`, before drafting. It rises after rejected
            drafts, and falls after accepted ones.
    """

    def __init__(self, tokens: list[int], max_length: int, sizes: list[int]) -> None:
        self._tokens, self._sizes, self.source, self.matched, self.doubt = tokens, sizes, 0, 0, 0
        # A hash table from an n-gram to where it last ended. A collision only loses a match.
        self._ends = np.zeros(2 * len(sizes) * min(max_length, len(tokens) + _TOKENS_TO_COME) + 1, np.int32)
        self._seen, known = len(tokens) - 1, np.array(tokens)
        for size in sizes:
            ends = np.arange(size, len(tokens))
            self._ends[self._hash(known, ends, size)] = ends

    def catch_up(self) -> None:
        tokens = self._tokens
        for end in range(self._seen + 1, len(tokens) + 1):
            goes_on = self.matched and tokens[self.source] == tokens[end - 1]
            self.source, self.matched = (self.source + 1, self.matched + 1) if goes_on else (0, 0)
            for size in self._sizes:
                if size <= end:
                    place = self._hash(tokens, end, size)
                    earlier, self._ends[place] = self._ends.item(place), end
                    if earlier and earlier < end and self.matched < size:
                        self._consider(earlier, end)
        self._seen = len(tokens)

    def drafts(self, most: int) -> list[int]:
        """Return up to `most` draft tokens, more for a longer match. They cycle on reaching the end of the list."""
        count = min(most, self.matched + 1 - min(self._sizes) - self.doubt)
        if count <= 0:
            return []
        return list(itertools.islice(itertools.cycle(self._tokens[self.source : self.source + count]), count))

    def _consider(self, earlier: int, end: int) -> None:
        length, most = 0, min(earlier, _LONGEST_MATCH)
        while length < most and self._tokens[earlier - 1 - length] == self._tokens[end - 1 - length]:
            length += 1
        if length > self.matched and length >= min(self._sizes):
            self.source, self.matched = earlier, length

    def _hash(self, tokens: Any, end: Any, size: int) -> Any:
        """Hash the `size` tokens before `end`, which may be an array of ends."""
        value = size
        for back in range(1, size + 1):
            value = (value * 1_000_003 + tokens[end - back]) % len(self._ends)
        return value


class NgramDrafter:
    """Drafts by prompt lookup, with a `Lookup` for each running request."""

    def __init__(self, config: SpeculativeConfig) -> None:
        self.extra_tokens = config.num_speculative_tokens
        self._sizes = sorted({config.prompt_lookup_min, max(config.prompt_lookup_min, config.prompt_lookup_max)})[::-1]
        self._lookups: dict[int, Lookup] = {}

    def start(self, request: Request) -> None:
        """Begin drafting for a request that has just taken a slot."""
        self._lookups[request.slot] = Lookup(request.tokens, request.prompt.max_length, self._sizes)

    def expects_drafts(self, batch: Batch) -> bool:
        """Whether drafts are likely, so that the engine must read the running step before it plans the next."""
        return bool(self.propose(batch))

    def propose(self, batch: Batch) -> Drafts:
        """Return the drafts for the next step. The host has read every sampled token by now."""
        drafts, decoding = {}, np.flatnonzero((batch.pending == 1) & (batch.length > batch.prompt_length))
        for slot in decoding.tolist():
            (lookup := self._lookups[slot]).catch_up()
            if tokens := lookup.drafts(self.extra_tokens):
                drafts[slot] = tokens
        return drafts if _worth_verifying(sum(map(len, drafts.values())), len(decoding)) else {}

    def learn(self, batch: Batch, step: Step, accepted: np.ndarray, drafts: np.ndarray | None) -> None:
        for entry in np.flatnonzero((step.drafts > 0) & batch.is_current(step)):
            lookup = self._lookups[step.slots[entry]]
            change = -1 if _paid_off(step.drafts[entry], accepted[entry]) else 1
            lookup.doubt = min(max(lookup.doubt + change, 0), _MOST_DOUBT)


class MtpDrafter:
    """Drafts with the model's MTP layer, and adapts each request's number of draft tokens.

    A request gets one more after a step that accepted all, and one fewer after a step that accepted under half. If its
    single draft keeps failing, its drafting pauses for twice as long each time.
    """

    def __init__(self, config: SpeculativeConfig, slots: int) -> None:
        self._most = config.num_speculative_tokens
        self.extra_tokens = 2 * self._most  # For a step's drafts, and for the draft layer's passes after them.
        self._count, self._pause, self._resumes_at = np.zeros((3, slots), np.int64)
        self._drafts: Drafts = {}
        self._is_drafting = False

    def start(self, request: Request) -> None:
        self._count[request.slot], self._pause[request.slot], self._resumes_at[request.slot] = self._most, 0, 0
        self._drafts.pop(request.slot, None)

    def room_to_draft(self, batch: Batch, step: Step) -> np.ndarray:
        """For each request of a step just launched, the tokens that its pages hold, or 0 if it wants no drafts."""
        slots = step.slots
        wants = step.draws & batch.is_current(step) & self._is_due(batch)[slots]
        self._is_drafting = _worth_verifying(int(self._count[slots[wants]].sum()), int(step.draws.sum()))
        return np.where(wants & self._is_drafting, batch.room[slots], 0)

    def expects_drafts(self, batch: Batch) -> bool:
        return self._is_drafting

    def propose(self, batch: Batch) -> Drafts:
        drafts, self._drafts = self._drafts, {}
        return drafts

    def learn(self, batch: Batch, step: Step, accepted: np.ndarray, drafts: np.ndarray | None) -> None:
        """Take in how many of each request's drafts a step `accepted`, and the layer's new `drafts`."""
        current = batch.is_current(step)
        checked = current & (step.drafts > 0)
        slots, drafted, right = step.slots[checked], step.drafts[checked], accepted[checked]
        failed = ~_paid_off(drafted, right)
        pauses = failed & (self._count[slots] == 1)
        self._resumes_at[slots] = np.where(pauses, batch.length[slots] + self._pause[slots], 0)
        self._pause[slots] = np.where(pauses, (2 * self._pause[slots]).clip(1, _LONGEST_PAUSE), 0)
        self._count[slots] = (self._count[slots] + (right == drafted) - failed).clip(1, self._most)
        self._drafts = {}
        if drafts is not None:
            new = current & (drafts[:, 0] >= 0) & self._is_due(batch)[step.slots]
            for slot, tokens in zip(step.slots[new].tolist(), drafts[new].tolist(), strict=True):
                self._drafts[slot] = [token for token in tokens[: self._count[slot]] if token >= 0]

    def _is_due(self, batch: Batch) -> np.ndarray:
        """Which slots want drafts: those that are not paused, and that can take more than one further token."""
        return (batch.length >= self._resumes_at) & (batch.length + 1 < batch.max_length)


def make_drafter(config: EngineConfig, slots: int) -> MtpDrafter | NgramDrafter | None:
    if config.speculative is None:
        return None
    return MtpDrafter(config.speculative, slots) if config.uses_draft_layer else NgramDrafter(config.speculative)
