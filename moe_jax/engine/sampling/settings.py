"""A request's row of the sampling table: its settings, its logit biases, and a mark for each vocabulary token."""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.frontend.params import MAX_BIASED_TOKENS, SamplingParams
from moe_jax.engine.request import Request
from moe_jax.engine.runner.tables import SlotTable


class SamplerSettings(NamedTuple):
    """A request's sampling settings: scalars on the host, and arrays over rows on the device. All zeros is greedy."""

    temperature: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any
    top_k: Any  # 0 for all. This and the rest are integers.
    min_tokens: Any
    key_high: Any
    key_low: Any
    wants_logprobs: Any
    adjusts: Any  # Whether any logits processor applies. If not, the biases and marks are ignored.
    only_allowed: Any
    has_grammar: Any


_FLOATS = SamplerSettings._fields.index("top_k")
BIASED = len(SamplerSettings._fields)  # The first column of the biased tokens' ids.
BIASES = BIASED + MAX_BIASED_TOKENS  # The first column of their biases.
MARKS = BIASES + MAX_BIASED_TOKENS  # The first column of the marks.
# A token's mark is the sum of its flags, and of `DRAWN` for each time that the sample has it.
IN_PROMPT, ALLOWED, ENDS, DRAWN = 1, 2, 4, 8


def table_columns(vocab_size: int) -> int:
    return MARKS + vocab_size


def table_bytes(config: EngineConfig, vocab_size: int) -> int:
    """Return the sampling table's size on each device."""
    return 4 * config.slots * table_columns(vocab_size)


def read_settings(table: Int[Array, "slots columns"], slots: Int[Array, " rows"]) -> SamplerSettings:
    words = read_columns(table, slots, 0, BIASED).T
    return SamplerSettings(*lax.bitcast_convert_type(words[:_FLOATS], jnp.float32), *words[_FLOATS:])


def read_columns(table: Array, slots: Array, start: int, stop: int) -> Int[Array, "rows columns"]:
    """Return columns `start:stop` of these slots' rows, with zeros for a slot of -1."""
    return table.at[slots, start:stop].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def write_row(table: SlotTable, request: Request, vocab_size: int) -> None:
    """Write the row of a request that starts running. After a preemption, it may already have sampled tokens."""
    params, row = request.params, request.slot
    key = np.random.SeedSequence(request.seed, spawn_key=(request.sample,)).generate_state(2).view(np.int32)
    settings = SamplerSettings(
        temperature=min(params.temperature, 1e30),
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=min(max(params.repetition_penalty, 1e-30), 1e30),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
        min_tokens=min(params.min_tokens, request.prompt.max_length),
        key_high=key[0],
        key_low=key[1],
        wants_logprobs=params.logprobs is not None,
        adjusts=_adjusts(params),
        only_allowed=params.allowed_token_ids is not None,
        has_grammar=params.structured_outputs is not None,
    )
    table.set(row, range(BIASED), _bits(settings[:_FLOATS]) + list(map(int, settings[_FLOATS:])))
    if settings.adjusts:
        table.clear(row)
        biases, marks = params.logit_bias or {}, _marks(request, vocab_size)
        table.set(row, range(BIASED, BIASED + len(biases)), list(biases))
        table.set(row, range(BIASES, BIASES + len(biases)), _bits(biases.values()))
        table.set(row, (MARKS + token for token in marks), list(marks.values()))


def _adjusts(params: SamplingParams) -> bool:
    penalises = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    restricts = params.min_tokens or params.allowed_token_ids or params.structured_outputs
    return bool(penalises or restricts or params.logit_bias)


def _marks(request: Request, vocab_size: int) -> dict[int, int]:
    params, prompt = request.params, request.prompt.ids
    marks = collections.Counter[int]()
    marks.update(dict.fromkeys(prompt if params.repetition_penalty != 1 else (), IN_PROMPT))
    marks.update(dict.fromkeys(params.allowed_token_ids or (), ALLOWED))
    marks.update({token: ENDS for token in request.ending.end_ids if 0 <= token < vocab_size})
    for token in request.tokens[len(prompt) :]:
        marks[token] += DRAWN
    return marks


def _bits(floats: Collection[float]) -> list[int]:
    return np.array(list(floats), np.float32).view(np.int32).tolist()
