"""Sampling tokens and verifying drafts, in one program for every mix of settings. Stages that no row uses are skipped.

A request has a row of the sampling table: its settings, its logit biases, and a mark for each vocabulary token.
A token's noise depends only on its request's key and its place in the sample. So a draft is checked by drawing the
token in the usual way, and the tokens are the same with drafts as without.
"""

import collections
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.engine.batch import NOT_FINITE, NOTHING_ALLOWED, REJECTED
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.frontend.params import MAX_BIASED_TOKENS, SamplingParams
from moe_jax.engine.request import Request
from moe_jax.engine.runner.graphs import named_jit, sampler_options
from moe_jax.engine.runner.tables import SlotTable, parted, shares
from moe_jax.engine.sampling.logprobs import Logprobs, logprobs_of
from moe_jax.sharding import Partition

_GREEDY_BELOW = 1e-5
_LARGEST = 1e30  # An extreme penalty must not make a logit infinite.
_GPU_BITS_AT_ONCE = 4  # Of the cut for top-k or top-p. It must divide 32. Each pass reads the logits once, for 15 sums.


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


class LogitRows(NamedTuple):
    """What each row of logits is for. A request has one, and then one more for each of its drafts."""

    slots: Int[Array, " rows"]  # -1 for padding.
    generated: Int[Array, " rows"]  # The sample's tokens before this one.
    drafts: Int[Array, " rows"]  # The draft that this row follows, or -1.


class SamplerOutputs(NamedTuple):
    """The sampler's outputs: the two updated tables, and a token for each row of logits."""

    table: Int[Array, "slots columns"]
    last_tokens: Int[Array, " slots"]
    tokens: Int[Array, " rows"]  # Or a negative code, such as `REJECTED`.
    logprobs: Logprobs  # Zeros, unless some row asked for them.


def lower_sampler(partition: Partition, slots: int, rows: int, vocab_size: int, max_drafts: int) -> jax.stages.Lowered:
    """The program `(table, last tokens, logits, rows, the grammars' masks) -> SamplerOutputs`. Sizes are per rank."""
    by_rank, fields = partition.spec("tokens"), len(LogitRows._fields)
    bits = 1 if partition.device.platform == "cpu" else _GPU_BITS_AT_ONCE

    def on_rank(table: Array, last_tokens: Array, logits: Array, given: Array, masks: Array) -> SamplerOutputs:
        about = LogitRows._make(parted(given, [rows] * fields))
        return sample(table, last_tokens, logits, about, masks, max_drafts=max_drafts, bits_at_once=bits)

    run = partition.automatic(lambda *args: partition.per_rank(on_rank, by_rank, by_rank)(*args), by_rank)
    options = {"donate_argnums": (0, 1), "out_shardings": partition.sharding("tokens")}
    return named_jit(run, f"sample_{rows}", sampler_options(partition.device), **options).lower(
        shares(partition, slots, table_columns(vocab_size)),
        shares(partition, slots),
        shares(partition, rows, vocab_size, dtype=jnp.float32),
        shares(partition, 1, fields * rows),
        shares(partition, rows, -(-vocab_size // 32)),
    )


@jax.named_scope("sample")
def sample(
    table: Array,
    last_tokens: Array,
    logits: Float[Array, "rows vocab"],
    rows: LogitRows,
    masks: Array,
    *,
    max_drafts: int,
    bits_at_once: int = 1,
) -> SamplerOutputs:
    # Without the barrier, XLA may read the settings late, and would copy the whole table to update it meanwhile.
    settings = lax.optimization_barrier(read_settings(table, rows.slots))
    adjusted = lax.cond(
        settings.adjusts.any(), lambda: adjust(logits, settings, table, masks, rows, max_drafts), lambda: logits
    )
    peak, likeliest = adjusted.max(-1), first_largest(adjusted)
    random = settings.temperature >= _GREEDY_BELOW
    drawn = lax.cond(
        random.any(),
        lambda: _draw(adjusted - peak[:, None], settings, rows.generated, random, bits_at_once),
        lambda: likeliest,
    )
    tokens = jnp.where(random, drawn, likeliest)

    report = functools.partial(logprobs_of, logits, tokens)
    blank = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(report))
    logprobs = lax.cond(settings.wants_logprobs.any(), report, blank)

    tokens = jnp.where(peak > -jnp.inf, tokens, NOTHING_ALLOWED)
    tokens = jnp.where(jnp.isfinite(logits).all(-1), tokens, NOT_FINITE)
    kept = _follows_right_drafts(tokens, rows.drafts)
    slots = jnp.where(kept & (tokens >= 0), rows.slots, -1)
    counted = jnp.where(settings.adjusts, slots, -1)
    table = table.at[counted, MARKS + tokens].add(DRAWN, mode="drop", wrap_negative_indices=False)
    # A request with drafts writes several rows here. Any may win, since the host supplies its next input token.
    last_tokens = last_tokens.at[slots].set(tokens, mode="drop", wrap_negative_indices=False)
    return SamplerOutputs(table, last_tokens, jnp.where(kept, tokens, REJECTED), logprobs)


def first_largest(x: Float[Array, "rows vocab"]) -> Int[Array, " rows"]:
    """Return `argmax` over the last axis, from two plain reductions, which on a CPU take a fifth of its time."""
    places = jnp.arange(x.shape[1], dtype=jnp.float32)
    return jnp.where(x == x.max(-1, keepdims=True), places, places[-1]).min(-1).astype(jnp.int32)


def _follows_right_drafts(tokens: Int[Array, " rows"], drafts: Int[Array, " rows"]) -> Bool[Array, " rows"]:
    row = jnp.arange(len(tokens))
    requests_first_row = lax.cummax(jnp.where(drafts < 0, row, 0))
    last_wrong_row = lax.cummax(jnp.where((drafts >= 0) & (drafts != jnp.roll(tokens, 1)), row, -1))
    return last_wrong_row < requests_first_row


def _draw(logits: Array, settings: SamplerSettings, generated: Array, random: Array, bits: int) -> Array:
    """The Gumbel-max trick, over the tokens that min-p, top-k and then top-p leave. The largest logit is 0."""
    logits /= jnp.maximum(settings.temperature, _GREEDY_BELOW)[:, None]
    logits = jnp.where(logits < jnp.log(settings.min_p)[:, None], -jnp.inf, logits)
    logits = _keep_best(logits, jnp.ones_like, settings.top_k, random & (settings.top_k > 0), bits)
    logits = _keep_best(logits, jnp.exp, settings.top_p * jnp.exp(logits).sum(-1), random & (settings.top_p < 1), bits)

    def noise(key: Array, place: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), place)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    keys = jnp.stack([settings.key_high, settings.key_low], 1).view(jnp.uint32)
    return first_largest(logits + jax.vmap(noise)(keys, generated))


def _keep_best(logits: Array, mass_of: Callable[[Array], Array], needed: Array, active: Array, bits: int) -> Array:
    """Keep the best tokens that together hold the `needed` mass, with any that tie with the last of them.

    The cut is found `bits` bits at a time, from the mass above each value that they could have, which costs far less
    than sorting a vocabulary. With several bits there are few passes, and they are unrolled to leave no loop.
    """

    def cut() -> Array:
        # No logit is above zero, and the bits of a float that is not negative order like the float.
        gap, mass, passes = lax.bitcast_convert_type(jnp.abs(logits), jnp.uint32), mass_of(logits), -(-31 // bits)

        def next_bits(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # The barrier makes the passes alike, so that their kernels are compiled only once.
            bound, unit = lax.optimization_barrier(state)
            above = _sums([jnp.where(gap < (bound + digit * unit)[:, None], mass, 0) for digit in range(1, 2**bits)])
            return bound + unit * sum((one < needed).astype(jnp.uint32) for one in above), unit >> bits

        zeros = jnp.zeros(len(logits), jnp.uint32)
        bound, _ = lax.fori_loop(0, passes, next_bits, (zeros, zeros + 2 ** (bits * (passes - 1))), unroll=bits > 1)
        return jnp.where(active[:, None] & (gap > bound[:, None]), -jnp.inf, logits)

    return lax.cond(active.any(), cut, lambda: logits)


def _sums(arrays: list[Array]) -> list[Array]:
    """Each array's sums along its rows, as one reduction, which reads what they are made from only once."""
    return lax.reduce(arrays, [0.0] * len(arrays), lambda a, b: list(map(operator.add, a, b)), [1])


def adjust(
    logits: Float[Array, "rows vocab"],
    settings: SamplerSettings,
    table: Int[Array, "slots columns"],
    masks: Int[Array, "rows words"],
    rows: LogitRows,
    max_drafts: int,
) -> Float[Array, "rows vocab"]:
    each = jax.tree.map(lambda column: column[:, None], settings)
    marks = _with_drafts(read_columns(table, rows.slots, MARKS, table.shape[1]), rows.drafts, max_drafts)

    # An unused entry adds 0 to token 0, which gives the same sum in any order.
    biases = lax.bitcast_convert_type(read_columns(table, rows.slots, BIASES, MARKS), jnp.float32)
    changed = logits.at[jnp.arange(len(logits))[:, None], read_columns(table, rows.slots, BIASED, BIASES)].add(biases)

    counts, seen = marks // DRAWN, (marks & ~(ALLOWED | ENDS)) != 0
    repeated = jnp.where(changed > 0, changed / each.repetition_penalty, changed * each.repetition_penalty)
    changed = jnp.where(seen, repeated, changed).clip(-_LARGEST, _LARGEST)
    changed = changed - each.frequency_penalty * counts - each.presence_penalty * (counts > 0)

    in_grammar = _unpack_bits(masks)[:, : logits.shape[1]] | (each.has_grammar == 0)
    allowed = (((marks & ALLOWED) != 0) | (each.only_allowed == 0)) & in_grammar
    # If no allowed token continues the grammar, permit an end token, even one outside allowed_token_ids.
    allowed = jnp.where(allowed.any(1, keepdims=True), allowed, in_grammar & ((marks & ENDS) != 0))
    going_on = allowed & ((marks & ENDS) == 0)
    # A complete grammar ends its sample even within min_tokens.
    must_go_on = (rows.generated < settings.min_tokens) & (going_on.any(1) | (settings.has_grammar == 0))
    allowed = jnp.where(must_go_on[:, None], going_on, allowed)
    return jnp.where(each.adjusts, jnp.where(allowed, changed, -jnp.inf), logits)


def _with_drafts(marks: Int[Array, "rows vocab"], drafts: Int[Array, " rows"], max_drafts: int) -> Array:
    """Add to each row's token counts the drafts that precede it: its own entry of `drafts` and those just before."""
    if not max_drafts:
        return marks
    row = jnp.arange(len(drafts))[:, None]
    followed = drafts[jnp.maximum(row - jnp.arange(max_drafts), 0)]
    followed = jnp.where(lax.cummin(followed, 1) < 0, -1, followed)
    return marks.at[row, followed].add(DRAWN, mode="drop", wrap_negative_indices=False)


def _unpack_bits(words: Int[Array, "rows words"]) -> Bool[Array, "rows bits"]:
    return ((words[:, :, None] >> jnp.arange(32)) & 1).reshape(len(words), -1) != 0
