"""A request: one sample of one prompt, from when it is added until it finishes. Only the scheduler changes it."""

import collections
import dataclasses
import enum
import functools
import itertools
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from moe_jax.engine.cache.manager import PagedSequence
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.disaggregation.handoff import Handoff
from moe_jax.engine.frontend.outputs import FinishReason, Logprob
from moe_jax.engine.frontend.params import SamplingParams
from moe_jax.engine.frontend.prompts import Prompt, PromptReader
from moe_jax.engine.sampling.logprobs import Logprobs
from moe_jax.text.detokenize import Detokenizer
from moe_jax.text.grammar import Matcher
from moe_jax.text.replies import ReplyForm
from moe_jax.text.tokenizer import Tokenizer

type RequestId = tuple[int, int]  # The prompt's number, and the sample's.


class Status(enum.Enum):
    """Where a request is on its way through the engine."""

    IN_TRANSIT = "a prefill instance has its prompt"
    WAITING = "it is in the queue"
    RUNNING = "it has a slot and pages"
    SUSPENDED = "it is in the queue again, and its work is in the cache or its tiers"
    FINISHED = "nothing about it changes any more"


class Fault(NamedTuple):
    """Why a request failed, as the two halves of a sentence. `field` names the request's field that is to blame."""

    subject: str
    predicate: str
    field: str | None = None

    def message(self, index: int | None = None) -> str:
        """Return the error message. `index` is the prompt's index in its call."""
        return f"{self.subject}{'' if index is None else f' for prompt {index}'} {self.predicate}"


class Update(NamedTuple):
    """A notice that a request has `generated` tokens so far. Its final update has a `finish_reason`."""

    request: "Request"
    generated: int
    finish_reason: FinishReason | None


class Mailbox:
    """A queue of updates from the loop to a caller. Unless it `streams`, it gets only each request's final one."""

    def __init__(self, *, streams: bool = False) -> None:
        self.streams, self.updates = streams, collections.deque[Update]()
        self.packed: dict[Request, Handoff] = {}  # From a prefill instance: each prompt's KV cache.

    def post(self, update: Update) -> None:
        self.updates.append(update)


class Transcript:
    """One sample's logprobs, routed experts and weight versions. Its cached pages share the `routes` list."""

    def __init__(self, prompt: Prompt, *, scores_prompt: bool) -> None:
        params, self._prompt = prompt.params, prompt
        self.logprobs: list[dict[int, Logprob]] | None = None if params.logprobs is None else []
        scores = scores_prompt and params.prompt_logprobs is not None
        self.prompt_logprobs: list[dict[int, Logprob] | None] | None = [None] if scores else None
        self.routes: list[np.ndarray] | None = [] if params.routed_experts else None
        self._versions: dict[int, int] = {}  # By the index of the first generated token that each version sampled.

    @property
    def scored(self) -> int:
        """How many leading prompt positions have had their logits used for `prompt_logprobs`."""
        return len(self.prompt_logprobs or [None]) - 1

    @property
    def is_scoring(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self._prompt.ids)

    def add_scores(self, scores: Logprobs, first_row: int, start: int, length: int) -> None:
        """Add prompt logprobs from a step that ran `length` tokens from `start`. Each row scores the next token."""
        ids, count = self._prompt.ids, self._prompt.params.prompt_logprobs or 0
        assert self.prompt_logprobs is not None
        for position in range(self.scored, min(start + length, len(ids) - 1)):
            self.prompt_logprobs.append(scores.entry(first_row + position - start, ids[position + 1], count))

    def add_routes(self, start: int, routes: np.ndarray, cached_routes: list[np.ndarray] | None) -> None:
        """Record the routed experts from position `start`. `cached_routes` supplies those of a prefix cache hit."""
        assert self.routes is not None
        if len(self.routes) < start:
            assert cached_routes is not None
            self.routes += cached_routes[len(self.routes) : start]
        self.routes[start : start + len(routes)] = routes.copy()

    def start_version(self, version: int, generated: int) -> None:
        """Note that tokens after the first `generated` use this weight version. If 0, drop the prompt logprobs."""
        self._versions[generated] = version
        if self.prompt_logprobs and not generated:
            del self.prompt_logprobs[1:]

    def weight_versions(self, generated: int) -> list[int]:
        spans = itertools.pairwise([*self._versions, generated])
        return [self._versions[first] for first, end in spans for _ in range(first, end)]


class Ending:
    """Checks one sample's stop conditions, and holds its grammar's state.

    Attributes:
        stop_ids: Tokens that end the sample, and that are left out of its text.
        end_ids: Tokens that cannot be sampled within `min_tokens`.
        reason: The stop string, or the one of `stop_token_ids`, that ended the sample.
    """

    def __init__(self, prompt: Prompt, reader: PromptReader) -> None:
        params, tokenizer, structure = prompt.params, reader.tokenizer, prompt.params.structured_outputs
        self.end_ids = tokenizer.eos_ids.union(params.stop_token_ids)
        # Nothing but an end-of-sequence token can follow a grammar's end.
        self.stop_ids = frozenset(params.stop_token_ids) if params.ignore_eos and not structure else self.end_ids
        self._start = reader.grammars.matcher(structure) if structure else None
        self._text = detokenizer_for(prompt, tokenizer) if params.stop else None
        self._params = params
        self.reason: str | int | None = None

    @functools.cached_property
    def grammar(self) -> Matcher | None:
        """The sample's own grammar matcher. It may be large, so it is copied on first use, not while queued."""
        return self._start and self._start.deep_copy()

    def release(self) -> None:
        """Free the grammar matcher, once the sample has finished."""
        self.grammar = self._start = None

    @property
    def reads_every_token(self) -> bool:
        """Whether `stops_at` must see every token. Otherwise it need only be called for those in `stop_ids`."""
        return self.grammar is not None or self._text is not None

    def stops_at(self, token: int, generated: int) -> bool:
        """Whether the sample ends with `token`, which makes it `generated` tokens long."""
        if token in self.stop_ids:
            self.reason = token if token in self._params.stop_token_ids else None
            return True
        if self.grammar is not None:
            self.grammar.consume_token(token)
        if self._text is not None:
            self._text.push(token, may_stop=generated > self._params.min_tokens)
            self.reason = self._text.stopped
        return self.reason is not None

    def possible(self, drafts: list[int]) -> list[int]:
        """Return the draft tokens before the first that the grammar forbids."""
        return drafts if self.grammar is None else drafts[: self.grammar.validate_tokens(drafts)]


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """One sample of one prompt, as the scheduler tracks it.

    Attributes:
        number: The prompt's number, which is unique in the engine.
        tokens: The prompt's tokens, then the sampled ones that the host has read.
        slot: While it runs, its row in the batch and in the device tables. Each rank has a contiguous range of slots.
        handoff: Keys and values from a prefill instance, held until the request is admitted.
        num_cached_tokens: Prompt tokens found in the prefix cache, or None before the request is first admitted.
        computed: The most tokens that the request had in the KV cache when it was preempted or restarted.
    """

    prompt: Prompt
    number: int
    sample: int
    seed: int
    mailbox: Mailbox
    ending: Ending
    transcript: Transcript
    tokens: list[int]
    sequence: PagedSequence
    status: Status = Status.WAITING
    slot: int = 0
    handoff: Handoff | None = None
    num_cached_tokens: int | None = None
    computed: int = 0
    added_at: float = 0.0
    started_at: float = 0.0
    first_token_at: float = 0.0
    finished_at: float = 0.0
    finish_reason: FinishReason | None = None
    fault: Fault | None = None

    @property
    def id(self) -> RequestId:
        return self.number, self.sample

    @property
    def params(self) -> SamplingParams:
        return self.prompt.params

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt.ids)

    @property
    def reusable(self) -> int:
        """The longest prefix cache hit that this request can use. Tokens whose logits it still needs must be run."""
        return self.transcript.scored if self.transcript.is_scoring else len(self.tokens) - 1


class RequestMaker(NamedTuple):
    """Makes a prompt's `n` requests. `entropy` seeds prompts that have no seed, and is the same on every host."""

    reader: PromptReader
    config: EngineConfig
    entropy: int

    def samples(self, prompt: Prompt, number: int, mailbox: Mailbox) -> list[Request]:
        params, requests = prompt.params, []
        seed = (self.entropy << 64) + number if params.seed is None else params.seed
        # The salt keeps apart pages with and without routes. With prefix caching off, only one prompt's samples share.
        private = None if self.config.kv_cache.enable_block_reuse else number
        salt = json.dumps([params.cache_salt, params.routed_experts, private]).encode()
        images = [(start, image.digest) for start, image in prompt.images]
        for sample in range(params.n):
            tokens, transcript = list(prompt.ids), Transcript(prompt, scores_prompt=sample == 0)
            sequence, ending = PagedSequence(tokens, salt, transcript.routes, images), Ending(prompt, self.reader)
            requests.append(Request(prompt, number, sample, seed, mailbox, ending, transcript, tokens, sequence))
        return requests


def detokenizer_for(prompt: Prompt, tokenizer: Tokenizer, kept: frozenset[int] = frozenset()) -> Detokenizer:
    """Make a prompt's detokenizer. The special tokens in `kept` stay in the text despite `skip_special_tokens`."""
    stops, reply = prompt.params.stop, prompt.reply
    named = tokenizer.special_tokens_in(stops) if prompt.params.skip_special_tokens else {}
    skipped = {id: name for id, name in named.items() if id not in kept}
    if not (stops and reply):
        return Detokenizer(_decoder(prompt, tokenizer, kept), prompt.ids, stops, skipped)
    answered = _answer_finder(prompt, reply, tokenizer)
    tags = (*reply.tags, *tokenizer.special_tokens_in(stops).values())
    return Detokenizer(_decoder(prompt, tokenizer, kept), prompt.ids, stops, skipped, answered, tags)


def _decoder(prompt: Prompt, tokenizer: Tokenizer, kept: frozenset[int]) -> Callable[[list[int]], str]:
    skips, special = prompt.params.skip_special_tokens, tokenizer.special_tokens

    def decode(ids: list[int]) -> str:
        if kept and skips:
            return tokenizer.decode([id for id in ids if id in kept or id not in special], skip_special_tokens=False)
        return tokenizer.decode(ids, skip_special_tokens=skips)

    return decode


def _answer_finder(prompt: Prompt, reply: ReplyForm, tokenizer: Tokenizer) -> Callable[[int], int]:
    """Make the `answered` callback of a `Detokenizer`, with which stop strings count only in a reply's content."""
    markers, parser = reply.markers_among(tokenizer.special_tokens), reply.parser()
    text = Detokenizer(_decoder(prompt, tokenizer, markers), prompt.ids, ())

    def answered(token: int) -> int:
        parser.feed(text.push(token))
        return parser.answered

    return answered
