"""A request: one sample of one prompt, from when it is added until it finishes. Only the scheduler changes it."""

import collections
import dataclasses
import enum
import json
from typing import NamedTuple

from moe_jax.engine.cache.manager import Sequence
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.disaggregation.handoff import Handoff
from moe_jax.engine.ending import Ending
from moe_jax.engine.outputs import FinishReason
from moe_jax.engine.params import SamplingParams
from moe_jax.engine.prompts import Prompt, PromptReader
from moe_jax.engine.transcript import Transcript

type RequestId = tuple[int, int]  # The prompt's number, and the sample's.


class Status(enum.Enum):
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

    def post(self, update: Update) -> None:
        self.updates.append(update)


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
    sequence: Sequence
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
            sequence, ending = Sequence(tokens, salt, transcript.routes, images), Ending(prompt, self.reader)
            requests.append(Request(prompt, number, sample, seed, mailbox, ending, transcript, tokens, sequence))
        return requests
