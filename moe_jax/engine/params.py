"""`SamplingParams`: how to continue one prompt."""

from typing import Annotated, Any

import pydantic
from pydantic import Field

from moe_jax.options import Count, Natural, Options, Real, Whole

MAX_LOGPROBS = 20


class SamplingParams(Options):
    """vLLM's names, meanings and defaults.

    Attributes:
        n: Samples for each prompt.
        max_tokens: The most tokens to generate. None leaves only the engine's `max_seq_len`.
        temperature: 0 takes the likeliest token.
        top_k: Sample among this many of the likeliest tokens. 0 or -1 for all.
        top_p: Then among the fewest whose probabilities add up to this.
        seed: Makes a prompt's samples the same whatever it is batched with.
        stop: Strings that end a sample. They are cut from its text. One may name a special token that is skipped.
        stop_token_ids: Tokens that end a sample, besides the model's end-of-sequence tokens.
        ignore_eos: Go on past end-of-sequence tokens.
        logprobs: Report each chosen token's log-probability, and those of this many of the likeliest, up to 20. They
            are the model's own, before temperature.
        routed_experts: Report the experts that each token chose.
        cache_salt: Share cached prefixes only with requests that have the same salt.
        skip_special_tokens: Leave special tokens out of the text.
    """

    n: Annotated[Count, Field(le=4096)] = 1
    max_tokens: Count | None = 16
    temperature: Annotated[Real, Field(ge=0)] = 1.0
    top_k: Annotated[Whole, Field(ge=-1)] = 0
    top_p: Annotated[Real, Field(gt=0, le=1)] = 1.0
    seed: Natural | None = None
    stop: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=4096)], ...], Field(max_length=1024)] = ()
    stop_token_ids: tuple[Natural, ...] = ()
    ignore_eos: bool = False
    logprobs: Annotated[Whole, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    routed_experts: bool = False
    cache_salt: str | None = None
    skip_special_tokens: bool = True

    @pydantic.field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _as_several(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str | int) else value
