"""Sampling tokens and verifying drafts, in one program for every mix of settings. Stages that no row uses are skipped.

A token's noise depends only on its request's key and its place in the sample. So a draft is checked by drawing the
token in the usual way, and the tokens are the same with drafts as without.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.engine.batch import NOT_FINITE, NOTHING_ALLOWED, REJECTED
from moe_jax.engine.ranks import on_ranks, shares
from moe_jax.engine.sampling.adjusting import adjust
from moe_jax.engine.sampling.logprobs import Logprobs, logprobs_of
from moe_jax.engine.sampling.settings import DRAWN, MARKS, Settings, read_settings, table_columns
from moe_jax.sharding import Partition

_GREEDY_BELOW = 1e-5


class Rows(NamedTuple):
    """What each row of logits is for. A request has one, and then one more for each of its drafts."""

    slots: Int[Array, " rows"]  # -1 for padding.
    generated: Int[Array, " rows"]  # The sample's tokens before this one.
    drafts: Int[Array, " rows"]  # The draft that this row follows, or -1.


class Samples(NamedTuple):
    """The sampler's outputs: the two updated tables, and a token for each row of logits."""

    table: Int[Array, "slots columns"]
    last_tokens: Int[Array, " slots"]
    tokens: Int[Array, " rows"]  # Or a negative code, such as `REJECTED`.
    logprobs: Logprobs  # Zeros, unless some row asked for them.


def lower_sampler(partition: Partition, slots: int, rows: int, vocab_size: int, max_drafts: int) -> jax.stages.Lowered:
    """The program `(table, last tokens, logits, rows, the grammars' masks) -> Samples`. Sizes are each rank's."""
    return _sampler(partition, max_drafts).lower(
        shares(partition, slots, table_columns(vocab_size)),
        shares(partition, slots),
        shares(partition, rows, vocab_size, dtype=jnp.float32),
        Rows._make([shares(partition, rows)] * 3),
        shares(partition, rows, -(-vocab_size // 32)),
    )


@functools.cache
def _sampler(partition: Partition, max_drafts: int) -> Any:
    by_rank = partition.spec("tokens")
    return on_ranks(partition, functools.partial(sample, max_drafts=max_drafts), by_rank, by_rank, donate=2)


@jax.named_scope("sample")
def sample(
    table: Array, last_tokens: Array, logits: Float[Array, "rows vocab"], rows: Rows, masks: Array, *, max_drafts: int
) -> Samples:
    # Without the barrier, XLA may read the settings late, and would copy the whole table to update it meanwhile.
    settings = lax.optimization_barrier(read_settings(table, rows.slots))
    adjusted = lax.cond(
        settings.adjusts.any(), lambda: adjust(logits, settings, table, masks, *rows, max_drafts), lambda: logits
    )
    peak, likeliest = adjusted.max(-1), first_largest(adjusted)
    random = settings.temperature >= _GREEDY_BELOW
    drawn = lax.cond(
        random.any(), lambda: _draw(adjusted - peak[:, None], settings, rows.generated, random), lambda: likeliest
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
    return Samples(table, last_tokens, jnp.where(kept, tokens, REJECTED), logprobs)


def first_largest(x: Float[Array, "rows vocab"]) -> Int[Array, " rows"]:
    """Return `argmax` over the last axis, from two plain reductions, which on a CPU take a fifth of its time."""
    places = jnp.arange(x.shape[1], dtype=jnp.float32)
    return jnp.where(x == x.max(-1, keepdims=True), places, places[-1]).min(-1).astype(jnp.int32)


def _follows_right_drafts(tokens: Int[Array, " rows"], drafts: Int[Array, " rows"]) -> Bool[Array, " rows"]:
    row = jnp.arange(len(tokens))
    requests_first_row = lax.cummax(jnp.where(drafts < 0, row, 0))
    last_wrong_row = lax.cummax(jnp.where((drafts >= 0) & (drafts != jnp.roll(tokens, 1)), row, -1))
    return last_wrong_row < requests_first_row


def _draw(logits: Array, settings: Settings, generated: Array, random: Array) -> Array:
    """The Gumbel-max trick, over the tokens that min-p, top-k and then top-p leave. The largest logit is 0."""
    logits /= jnp.maximum(settings.temperature, _GREEDY_BELOW)[:, None]
    logits = jnp.where(logits < jnp.log(settings.min_p)[:, None], -jnp.inf, logits)
    logits = _keep_best(logits, jnp.ones_like(logits), settings.top_k, random & (settings.top_k > 0))
    probs = jnp.exp(logits)
    logits = _keep_best(logits, probs, settings.top_p * probs.sum(-1), random & (settings.top_p < 1))

    def noise(key: Array, place: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), place)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    keys = jnp.stack([settings.key_high, settings.key_low], 1).view(jnp.uint32)
    return first_largest(logits + jax.vmap(noise)(keys, generated))


def _keep_best(logits: Array, mass: Array, needed: Array, active: Array) -> Array:
    """Keep the best tokens that together hold the `needed` mass, with any that tie with the last of them.

    The cut is found by bisection, one bit at a time: 31 sums cost far less than sorting a vocabulary.
    """

    def cut() -> Array:
        # No logit is above zero, and the bits of a float that is not negative order like the float.
        gap = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

        def next_bit(i: Array, bound: Array) -> Array:
            trial = bound | (1 << (30 - i))
            return jnp.where(jnp.where(gap < trial[:, None], mass, 0).sum(-1) < needed, trial, bound)

        bound = lax.fori_loop(0, 31, next_bit, jnp.zeros(len(logits), jnp.int32))
        return jnp.where(active[:, None] & (gap > bound[:, None]), -jnp.inf, logits)

    return lax.cond(active.any(), cut, lambda: logits)
