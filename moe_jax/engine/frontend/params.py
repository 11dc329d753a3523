"""`SamplingParams`: how to continue one prompt."""

from numbers import Integral
from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from moe_jax.errors import MoEJaxError
from moe_jax.options import Count, Natural, Options, Real, Whole
from moe_jax.text.grammar import read_structure

MAX_LOGPROBS = 20
MAX_BIASED_TOKENS = 1024
_MOST_ITEMS = {"stop": 1024, "stop_token_ids": 1024, "allowed_token_ids": 2**20, "logit_bias": MAX_BIASED_TOKENS}
# What a checkpoint's generation_config.json may set. A limit on length there would cut replies short.
FROM_MODEL = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")

Penalty = Annotated[Real, Field(ge=-2, le=2)]
LogprobCount = Annotated[Whole, Field(ge=0, le=MAX_LOGPROBS)]
Bias = Annotated[Real, pydantic.AfterValidator(lambda bias: min(100.0, max(-100.0, bias)))]


class SamplingParams(Options):
    """How to sample a prompt's completions, with vLLM's names, meanings and defaults.

    If the temperature, `top_k`, `top_p`, `min_p` or a penalty is not given, any value in the model's
    `generation_config.json` is used before these defaults.

    Attributes:
        n: Samples for each prompt.
        max_tokens: The most tokens to generate. By default a sample goes on until it stops or fills the context.
        temperature: 0 takes the likeliest token.
        top_k: Sample among this many of the likeliest tokens. 0 or -1 for all.
        top_p: After `top_k`, sample among the fewest tokens whose probabilities add up to this.
        seed: Makes a prompt's samples the same whatever it is batched with. -1 is none.
        stop: Strings that end a sample. They are cut from its text. In a chat they count only in the content, unless
            they name a tag or a special token.
        stop_token_ids: Tokens that end a sample, besides the model's end-of-sequence tokens.
        ignore_eos: Go on past end-of-sequence tokens.
        logprobs: Report each chosen token's log-probability, and those of this many of the likeliest, up to 20. They
            are the model's own, before temperature.
        routed_experts: Report the experts that each token chose.
        cache_salt: Share cached prefixes only with requests that have the same salt.
        skip_special_tokens: Leave special tokens out of the text.
        min_p: Before `top_k`, drop the tokens that are less likely than this share of the likeliest.
        repetition_penalty: Divides the logit of each token in the prompt or the sample, or multiplies a negative one.
        presence_penalty: Subtracted from the logit of each token that the sample already has.
        frequency_penalty: Subtracted from a token's logit once for each time that the sample has it.
        min_tokens: No stop token or stop string can end a sample within this many tokens.
        logit_bias: Added to these tokens' logits, before the penalties. Each is clipped to ±100.
        allowed_token_ids: Only these tokens can be sampled.
        prompt_logprobs: As `logprobs`, for the prompt's tokens.
        structured_outputs: What the text must match: `{"json": schema}`, `{"regex": pattern}`, `{"choice": strings}`,
            `{"grammar": lark_or_gbnf}` or `{"json_object": True}`.
    """

    n: Annotated[Count, Field(le=4096)] = 1
    max_tokens: Count | None = None
    temperature: Annotated[Real, Field(ge=0)] = 1.0
    top_k: Annotated[Whole, Field(ge=-1)] = 0
    top_p: Annotated[Real, Field(gt=0, le=1)] = 1.0
    seed: Natural | None = None
    stop: tuple[Annotated[str, Field(min_length=1, max_length=4096)], ...] = ()
    stop_token_ids: tuple[Natural, ...] = ()
    ignore_eos: bool = False
    logprobs: LogprobCount | None = None
    routed_experts: bool = False
    cache_salt: Annotated[str, Field(max_length=4096)] | None = None
    skip_special_tokens: bool = True
    min_p: Annotated[Real, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[Real, Field(gt=0)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    min_tokens: Natural = 0
    logit_bias: dict[Natural, Bias] | None = None
    allowed_token_ids: Annotated[tuple[Natural, ...], Field(min_length=1, fail_fast=True)] | None = None
    prompt_logprobs: LogprobCount | None = None
    structured_outputs: Annotated[dict[str, Any] | None, pydantic.BeforeValidator(read_structure)] = None

    @pydantic.field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _as_several(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str | int) else value

    @pydantic.field_validator("seed", mode="before")
    @classmethod
    def _minus_one_as_none(cls, value: Any) -> Any:
        return None if isinstance(value, Integral) and value == -1 else value

    @pydantic.field_validator(*_MOST_ITEMS, mode="wrap")
    @classmethod
    def _within_limit(cls, value: Any, validate: Any, info: pydantic.ValidationInfo) -> Any:
        """Check the length first: pydantic's own `max_length` is checked only after every item is validated."""
        limit = _MOST_ITEMS[str(info.field_name)]
        if isinstance(value, list | tuple | dict) and len(value) > limit:
            raise ValueError(f"it has {len(value):,} items, and the limit is {limit:,}")
        return validate(value)

    @pydantic.model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise MoEJaxError(
                f"min_tokens = {self.min_tokens} is more than max_tokens = {self.max_tokens}.", field="min_tokens"
            )
        return self
