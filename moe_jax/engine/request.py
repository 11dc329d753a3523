"""One sample of one prompt, from when it is added until it finishes. Only the scheduler changes it."""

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
    """Why a request failed, as the two halves of a sentence. It has a `field` if its own values are the cause."""

    subject: str
    predicate: str
    field: str | None = None

    def message(self, index: int | None = None) -> str:
        """`index` is the prompt's place in its call."""
        return f"{self.subject}{'' if index is None else f' for prompt {index}'} {self.predicate}"


class Update(NamedTuple):
    """The news that a request had `generated` tokens. Its last has a `finish_reason`."""

    request: "Request"
    generated: int
    finish_reason: FinishReason | None


class Mailbox:
    """The loop posts updates here, for the thread that added the requests. Unless it `streams`, only their last."""

    def __init__(self, *, streams: bool = False) -> None:
        self.streams, self.updates = streams, collections.deque[Update]()

    def post(self, update: Update) -> None:
        self.updates.append(update)


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """Attributes:
    number: Its prompt's, which no other prompt in the engine has.
    tokens: The prompt's, then those that are drawn and that the host has read.
    slot: While it runs, its row of the batch and of the devices' tables. Each rank has a run of them.
    handoff: Keys and values from a prefill instance, until it is admitted.
    num_cached_tokens: What the cache had of its prompt, or None before it is first admitted.
    computed: The most tokens that it had in the cache when it stopped running.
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
        """The most tokens that may come from the cache. Those whose logits are still needed cannot."""
        return self.transcript.scored if self.transcript.is_scoring else len(self.tokens) - 1


class RequestMaker(NamedTuple):
    """`entropy` seeds the prompts that have no seed. It is the same on every host."""

    reader: PromptReader
    config: EngineConfig
    entropy: int

    def samples(self, prompt: Prompt, number: int, mailbox: Mailbox) -> list[Request]:
        params, requests = prompt.params, []
        seed = (self.entropy << 64) + number if params.seed is None else params.seed
        # With reuse off, a prompt's samples still share its pages. Only pages that kept their routes can give them.
        private = None if self.config.kv_cache.enable_block_reuse else number
        salt = json.dumps([params.cache_salt, params.routed_experts, private]).encode()
        images = [(start, image.digest) for start, image in prompt.images]
        for sample in range(params.n):
            tokens, transcript = list(prompt.ids), Transcript(prompt, scores_prompt=sample == 0)
            sequence, ending = Sequence(tokens, salt, transcript.routes, images), Ending(prompt, self.reader)
            requests.append(Request(prompt, number, sample, seed, mailbox, ending, transcript, tokens, sequence))
        return requests
