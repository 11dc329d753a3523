"""One step of the engine as a compiled program: its shapes and its body."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from moe_jax.engine.cache.pages import Cache, cache_shapes
from moe_jax.engine.cache.plan import CachePlan, plan_cache, seq_len_limit
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.sampler import Draws, Samples, sample
from moe_jax.kernels.dense import compiler_options
from moe_jax.kernels.paged_attention import PagedBatch
from moe_jax.kernels.pairing import take
from moe_jax.models.context import Paged
from moe_jax.models.decoder import Model, run_blocks, score
from moe_jax.sharding import Partition

_SMALLEST_PREFILL = 32  # Every bucket is another compilation, and a smaller step's time goes on reading the weights.


class Bucket(NamedTuple):
    """A step's padded sizes on each rank. Each is at most twice the one before, so under half a step is padding."""

    tokens: int
    sequences: int
    decode_only: bool


class StepInputs(NamedTuple):
    """Every field is the ranks' shares, end to end.

    A token of `-1 - i` stands for the one that the last step drew in the rank's row `i`. So a step can be launched
    before the host has seen the results of the one before.
    """

    tokens: Int[Array, " tokens"]
    page_tables: Int[Array, "sequences groups pages"]
    query_lens: Int[Array, " sequences"]
    kv_lens: Int[Array, " sequences"]
    slots: Int[Array, " sequences"]  # Where each one's fixed states are on its rank.
    draws: Draws


class Routes(NamedTuple):
    ids: Int[Array, "tokens moe_layers k"]
    counts: Int[Array, "ranks moe_layers experts"]  # Of each token-holding rank's own tokens.
    rank_counts: Int[Array, "moe_layers ep"]


class StepOutputs(NamedTuple):
    cache: Cache
    drawn: Int[Array, " rows"]  # The samples' tokens, in a shape that no bucket changes.
    samples: Samples
    routes: Routes | None


def buckets(config: EngineConfig) -> list[Bucket]:
    """Decode buckets, then mixed ones, each from the smallest up."""

    def ladder(size: int, top: int) -> list[int]:
        return [top] if size >= top else [size, *ladder(size * 2, top)]

    batch = min(config.max_batch_size, config.max_num_tokens)
    return [Bucket(size, size, True) for size in ladder(1, batch)] + [
        Bucket(size, min(size, batch), False) for size in ladder(_SMALLEST_PREFILL, config.max_num_tokens)
    ]


def smallest_bucket(choices: Sequence[Bucket], lengths: Sequence[Sequence[int]]) -> Bucket:
    """The first of `choices` that can run a step in which each rank's sequences add so many tokens."""
    decode_only = all(length == 1 for share in lengths for length in share)
    tokens = max(map(sum, lengths))
    return next(bucket for bucket in choices if bucket.tokens >= tokens and (decode_only or not bucket.decode_only))


def blank_inputs(ranks: int, bucket: Bucket, table_shape: tuple[int, int]) -> Any:
    """`StepInputs` that are all padding, as NumPy arrays to fill in."""

    def column(dtype: Any, *shape: int) -> Any:
        return np.zeros((ranks * bucket.sequences, *shape), dtype)

    floats, ints = np.float32, np.int32
    draws = Draws(column(floats), column(ints), column(floats), column(np.uint32, 2), column(ints), column(bool))
    tokens = np.zeros(ranks * bucket.tokens, ints)
    return StepInputs._make([tokens, column(ints, *table_shape), column(ints), column(ints), column(ints), draws])


def table_shape(model: Model, config: EngineConfig) -> tuple[int, int]:
    plan = plan_cache(model.config, config)
    return len(plan.groups), plan.pages(seq_len_limit(model.config, config)[0])


def lower_step(model: Model, config: EngineConfig, bucket: Bucket) -> jax.stages.Lowered:
    """The program `(the model's leaves, cache, drawn, inputs) -> StepOutputs`. The model may be abstract."""
    partition, plan = model.runtime.partition, plan_cache(model.config, config)
    ranks, (weights, structure) = partition.size("tokens"), jax.tree.flatten(model)
    drawn, inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=partition.sharding("tokens")),
        (np.zeros(ranks * config.max_batch_size, np.int32), blank_inputs(ranks, bucket, table_shape(model, config))),
    )

    def arranged(place: Any) -> StepOutputs:
        routes = Routes(place("tokens"), place("tokens"), place()) if model.moe_layer_ids else None
        return StepOutputs(place("tokens", "dense"), place("tokens"), place("tokens"), routes)

    def step(weights: list[Array], *args: Any) -> StepOutputs:
        run = partition.automatic(functools.partial(_step, plan, bucket), arranged(partition.spec))
        return run(jax.tree.unflatten(structure, weights), *args)

    return jax.jit(
        step,
        donate_argnums=1,
        out_shardings=arranged(partition.sharding),
        compiler_options=compiler_options(partition.device),
    ).lower(weights, cache_shapes(model, plan), drawn, inputs)


def _each_rank(partition: Partition, fn: Callable[..., Array], inputs: StepInputs, *states: Cache) -> Cache:
    """`fn(inputs, *arrays)` for each array of the sequences' states, on each rank's own slots and heads."""
    by_head = partition.spec("tokens", "dense")
    run = partition.per_rank(fn, (partition.spec("tokens"), *[by_head] * len(states)), by_head)
    return jax.tree.map(functools.partial(run, inputs), *states)


def _take_states(inputs: StepInputs, pool: Array) -> Array:
    """Zeros for padding, and for a sequence that starts in this step."""
    return take(pool, jnp.where(inputs.kv_lens > inputs.query_lens, inputs.slots, -1))


def _put_states(inputs: StepInputs, pool: Array, states: Array) -> Array:
    slots = jnp.where(inputs.query_lens > 0, inputs.slots, -1)
    return pool.at[slots].set(states, mode="drop", wrap_negative_indices=False)


def _step(plan: CachePlan, bucket: Bucket, model: Model, cache: Cache, drawn: Array, inputs: StepInputs) -> StepOutputs:
    partition = model.runtime.partition

    def on_ranks(fn: Any, *args: Any) -> Any:
        return partition.per_rank(fn, partition.spec("tokens"), partition.spec("tokens"))(*args)

    ids = on_ranks(lambda ids, drawn: jnp.maximum(ids, take(drawn, -1 - ids)).clip(0), inputs.tokens, drawn)
    places: dict[int, tuple[Paged, int]] = {}
    for g, group in enumerate(plan.groups):
        batch = PagedBatch(
            inputs.page_tables[:, g], inputs.query_lens, inputs.kv_lens, plan.page_size, bucket.decode_only
        )
        context = Paged.locate(batch, len(ids), model.runtime)
        places |= {layer: (context, buffer) for buffer, layer in enumerate(group.layers)}
    paged = len(plan.groups[0].layers)
    places |= {layer: (context, paged + i) for i, (layer, _) in enumerate(plan.sequence_states)}
    pools = cache[paged:]
    states = _each_rank(partition, _take_states, inputs, pools)
    x, cache, auxes = run_blocks(model, ids, [places[layer] for layer in sorted(places)], cache[:paged] + states)
    cache[paged:] = _each_rank(partition, _put_states, inputs, pools, cache[paged:])
    if not bucket.decode_only:
        x = on_ranks(lambda x, lens: x[jnp.maximum(jnp.cumsum(lens) - 1, 0)], x, inputs.query_lens)
    samples = on_ranks(sample, score(model, x), inputs.draws)
    drawn = on_ranks(lambda old, new: jnp.pad(new, (0, len(old) - len(new))), drawn, samples.tokens)
    if not auxes:
        return StepOutputs(cache, drawn, samples, None)
    chosen, experts = jnp.stack([aux.ids for aux in auxes], 1), jnp.arange(model.config.moe.num_experts)
    counts = on_ranks(lambda ids: (ids[..., None] == experts).sum((0, 2), dtype=jnp.int32)[None], chosen)
    if all(block.moe is None or block.moe.slots is None for block in model.layers):
        # A slot is then an expert, so one sum serves every layer, and the layers' own counting is compiled away.
        rank_counts = counts.reshape(len(counts), len(auxes), model.layout.ep, -1).sum((0, 3))
    else:
        rank_counts = jnp.stack([aux.rank_counts for aux in auxes])
    return StepOutputs(cache, drawn, samples, Routes(chosen.astype(jnp.int16), counts, rank_counts))
