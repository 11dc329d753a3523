"""Logits processors that run before the temperature, in vLLM's order: biases, penalties and forbidden tokens."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.engine.sampling.settings import ALLOWED, BIASED, BIASES, DRAWN, ENDS, MARKS, Settings, read_columns

_LARGEST = 1e30  # An extreme penalty must not make a logit infinite.


def adjust(
    logits: Float[Array, "rows vocab"],
    settings: Settings,
    table: Int[Array, "slots columns"],
    masks: Int[Array, "rows words"],
    slots: Int[Array, " rows"],
    generated: Int[Array, " rows"],
    drafts: Int[Array, " rows"],
    max_drafts: int,
) -> Float[Array, "rows vocab"]:
    each = jax.tree.map(lambda column: column[:, None], settings)
    marks = _with_drafts(read_columns(table, slots, MARKS, table.shape[1]), drafts, max_drafts)

    # An unused entry adds 0 to token 0, which gives the same sum in any order.
    biases = lax.bitcast_convert_type(read_columns(table, slots, BIASES, MARKS), jnp.float32)
    changed = logits.at[jnp.arange(len(logits))[:, None], read_columns(table, slots, BIASED, BIASES)].add(biases)

    counts, seen = marks // DRAWN, (marks & ~(ALLOWED | ENDS)) != 0
    repeated = jnp.where(changed > 0, changed / each.repetition_penalty, changed * each.repetition_penalty)
    changed = jnp.where(seen, repeated, changed).clip(-_LARGEST, _LARGEST)
    changed = changed - each.frequency_penalty * counts - each.presence_penalty * (counts > 0)

    in_grammar = _bits(masks)[:, : logits.shape[1]] | (each.has_grammar == 0)
    allowed = (((marks & ALLOWED) != 0) | (each.only_allowed == 0)) & in_grammar
    # If no allowed token continues the grammar, permit an end token, even one outside allowed_token_ids.
    allowed = jnp.where(allowed.any(1, keepdims=True), allowed, in_grammar & ((marks & ENDS) != 0))
    going_on = allowed & ((marks & ENDS) == 0)
    # A complete grammar ends its sample even within min_tokens.
    must_go_on = (generated < settings.min_tokens) & (going_on.any(1) | (settings.has_grammar == 0))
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


def _bits(words: Int[Array, "rows words"]) -> Bool[Array, "rows bits"]:
    return ((words[:, :, None] >> jnp.arange(32)) & 1).reshape(len(words), -1) != 0
