"""What generation returns."""

import dataclasses
from typing import Any, Literal

import numpy as np

from moe_jax.text.events import Event

type FinishReason = Literal["stop", "length", "error"]


@dataclasses.dataclass(frozen=True)
class Logprob:
    """A token's log-probability, and its place among all tokens; 1 is the likeliest."""

    logprob: float
    rank: int


@dataclasses.dataclass(frozen=True)
class Completion:
    """One sample. A token that ended it is in `token_ids` but not in `text`, which is empty with no tokenizer.

    `routed_experts` is `[tokens, moe_layers, k]`, for the prompt and every new token but the last, which was not run.
    `weight_versions` has, for each new token, how many times the engine's weights had changed when it was drawn.
    A chat's `text` is also split into `reasoning`, `content` and `tool_calls`, which are in OpenAI's form. Any other
    text is all `content`. `stop_reason` is the stop string, or the one of `stop_token_ids`, that ended it.
    `events` has those parts in the order in which they were written.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[dict[int, Logprob]] | None
    routed_experts: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    weight_versions: list[int] = dataclasses.field(default_factory=list, compare=False, repr=False)
    reasoning: str | None = dataclasses.field(default=None, compare=False, repr=False)
    content: str = dataclasses.field(default="", compare=False, repr=False)
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list, compare=False, repr=False)
    stop_reason: str | int | None = dataclasses.field(default=None, compare=False, repr=False)
    events: list[Event] = dataclasses.field(default_factory=list, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class RequestOutput:
    """One prompt's samples. `text`, `token_ids`, `finish_reason` and `num_cached_tokens` are the first sample's.

    Only `LLM.step` gives a `request_id`, or an `error`. The other calls raise. `prompt_logprobs` starts with None,
    since nothing predicts the first token. The times are from when the prompt was added.
    """

    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[Completion]
    num_cached_tokens: int = dataclasses.field(default=0, compare=False)
    request_id: str | int | None = None
    error: str | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    seconds_to_first_token: float = dataclasses.field(default=0.0, compare=False, repr=False)
    seconds: float = dataclasses.field(default=0.0, compare=False, repr=False)
    seconds_in_queue: float = dataclasses.field(default=0.0, compare=False, repr=False)

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.outputs[0].finish_reason


@dataclasses.dataclass(frozen=True)
class Delta:
    """One new token of sample `sample` of prompt `index`, and the text that it made certain, which may be none.

    `reasoning`, `content` and `tool_calls` add up to the sample's. A call is in `tool_calls` once it is whole, and in
    `events` piece by piece. A prompt's last delta has the `output` that `generate` would have returned for it.
    """

    index: int
    sample: int
    text: str
    token_id: int
    logprobs: dict[int, Logprob] | None
    finish_reason: FinishReason | None
    output: RequestOutput | None = dataclasses.field(default=None, compare=False, repr=False)
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    stop_reason: str | int | None = None
    events: list[Event] = dataclasses.field(default_factory=list, compare=False, repr=False)
