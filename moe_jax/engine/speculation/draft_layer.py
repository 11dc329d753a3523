"""The program that runs the MTP draft layer after a step: over the step's tokens, then once for each further draft.

The layer's row of the cache at a position comes from the hidden state there and from the token after it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.engine.batch import REJECTED
from moe_jax.engine.cache.pages import Cache, cache_shapes
from moe_jax.engine.cache.plan import CachePlan, plan_cache
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.graphs import named_jit, step_options
from moe_jax.engine.runner.step import Bucket, StepInputs, by_rank, locate_layers, page_table_shape
from moe_jax.engine.runner.tables import parted, shares
from moe_jax.kernels.pairing import take
from moe_jax.models.decoder import Model, embed, score_normed
from moe_jax.models.draft import DraftLayer


class Drafted(NamedTuple):
    """What the drafting program returns, on the devices."""

    cache: Cache
    drafts: Int[Array, "sequences depth"] | None  # -1 where there is none.


class _Tips(NamedTuple):
    """Each sequence's last accepted position, sorted by `spare`, descending, so that padding is always last."""

    order: Int[Array, " sequences"]
    hidden: Float[Array, "sequences ... hidden"]
    slots: Int[Array, " sequences"]
    kv_lens: Int[Array, " sequences"]
    spare: Int[Array, " sequences"]  # The positions after it that have pages. Negative if it wants no drafts.


def lower_drafting(
    model: Model, layer: DraftLayer, config: EngineConfig, bucket: Bucket, depth: int
) -> jax.stages.Lowered:
    """Lower `_draft`, with the two modules passed as their leaves. With a `depth` of 0 it only fills the cache.

    It is `given` one array, which joins the step's `StepInputs`, each token's successor, and each sequence's room.
    """
    sizes = [*bucket.input_sizes(config), bucket.tokens, bucket.sequences]
    partition, plan = model.runtime.partition, plan_cache(model.config, config)
    state_shape = model.config.stream_shape if model.config.drafts_from_streams else (model.config.hidden_size,)
    (weights, structure), (own_weights, own_structure) = jax.tree.flatten(model), jax.tree.flatten(layer)

    def arranged(place: Any) -> Drafted:
        return Drafted(place("tokens", "dense"), place("tokens") if depth else None)

    def draft(weights: list[Array], own_weights: list[Array], *args: Any) -> Drafted:
        run = partition.automatic(functools.partial(_draft, plan, bucket, depth, sizes), arranged(partition.spec))
        return run(jax.tree.unflatten(structure, weights), jax.tree.unflatten(own_structure, own_weights), *args)

    name, outputs = f"draft_{depth}_after_{bucket.name}", arranged(partition.sharding)
    return named_jit(draft, name, step_options(partition.device), donate_argnums=2, out_shardings=outputs).lower(
        weights,
        own_weights,
        cache_shapes(model, plan),
        page_table_shape(model, config),
        shares(partition, 1, sum(sizes)),
        shares(partition, bucket.tokens, *state_shape, dtype=model.runtime.dtype),
        shares(partition, bucket.rows(config)),
    )


@jax.jit  # The passes after the first are alike, so they are traced once.
def _run_layer(layer: DraftLayer, *args: Any) -> tuple[Array, Any]:
    return layer(*args)


@jax.named_scope("draft")
def _draft(
    plan: CachePlan,
    bucket: Bucket,
    depth: int,
    sizes: Sequence[int],
    model: Model,
    layer: DraftLayer,
    cache: Cache,
    page_table: Array,
    given: Int[Array, "ranks width"],
    hidden: Float[Array, "tokens ... hidden"],
    drawn: Int[Array, " rows"],
) -> Drafted:
    each_rank, cache = functools.partial(by_rank, model.runtime.partition), list(cache)
    *fields, next_tokens, room = each_rank(functools.partial(parted, sizes=sizes), given)
    inputs = StepInputs._make(fields)

    def run(hidden: Array, inputs: StepInputs, *, decode_only: bool) -> Array:
        place = locate_layers(model, plan, page_table, inputs, decode_only=decode_only)[-1]
        embedded = embed(model, inputs.tokens.clip(0), place.context.real)
        hidden, state = _run_layer(layer, hidden, embedded, place.context, place.state_in(cache))
        place.store(state, cache)
        return hidden

    def likeliest(hidden: Array) -> Array:
        return score_normed(model, layer.for_head(hidden)).argmax(-1).astype(jnp.int32)

    shifted = inputs._replace(tokens=each_rank(_with_drawn, next_tokens, inputs.sampled, drawn))
    hidden = run(hidden, shifted, decode_only=bucket.decode_only)
    if not depth:
        return Drafted(cache, None)
    tips = each_rank(_find_tips, shifted, hidden, room)
    hidden, drafts = tips.hidden, [likeliest(tips.hidden)]
    for ahead in range(1, depth):
        runs = tips.spare >= ahead
        lens = runs.astype(jnp.int32), jnp.where(runs, tips.kv_lens + ahead, 0)
        hidden = run(hidden, StepInputs(drafts[-1], tips.slots, *lens, inputs.sampled), decode_only=True)
        drafts.append(likeliest(hidden))
    made = jnp.where(tips.spare[:, None] >= jnp.arange(depth), jnp.stack(drafts, 1), -1)
    return Drafted(cache, each_rank(lambda made, order: made[order.argsort()], made, tips.order))


def _with_drawn(next_tokens: Array, sampled: Array, drawn: Array) -> Array:
    return next_tokens.at[sampled].set(drawn, mode="drop", wrap_negative_indices=False)


def _find_tips(shifted: StepInputs, hidden: Array, room: Array) -> _Tips:
    last = jnp.cumsum(shifted.query_lens) - 1
    rejected_so_far = jnp.cumsum(shifted.tokens == REJECTED)
    rejected = take(rejected_so_far, last) - take(rejected_so_far, last - shifted.query_lens)
    kv_lens = shifted.kv_lens - rejected
    spare = jnp.where(room > 0, room - kv_lens, -1)
    order = jnp.argsort(-spare)
    tips = take(hidden, jnp.where(spare >= 0, last - rejected, -1)[order])
    return _Tips(order, tips, shifted.slots[order], kv_lens[order], spare[order])
