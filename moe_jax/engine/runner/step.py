"""The model's part of a step, as a compiled program: its shapes and its body. It ends with logits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.engine.batch import IMAGE, IN_FLIGHT
from moe_jax.engine.cache.experts import expert_cache_shapes
from moe_jax.engine.cache.pages import Cache, cache_shapes
from moe_jax.engine.cache.plan import CachePlan, plan_cache, seq_len_limit
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.graphs import named_jit, step_options
from moe_jax.engine.runner.tables import parted, shares
from moe_jax.engine.sampling.sampler import LogitRows
from moe_jax.kernels.paged_attention import PagedBatch
from moe_jax.kernels.pairing import take
from moe_jax.models.block import moe_in
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Model, Place, embed, for_draft_layer, for_head, run_blocks, score
from moe_jax.models.mixers.context import Paged
from moe_jax.moe import lending_choice
from moe_jax.moe.layer import ModelAux, MoE, MoEAux, step_of
from moe_jax.moe.offload import ExpertCache, OffloadedMoE
from moe_jax.sharding import Partition

# Every bucket is another compilation, so there are none below the sizes at which a step's time goes on reading weights.
_SMALLEST_CPU_PREFILL = 32
_SMALLEST_GPU_PREFILL = 512  # An H100 multiplies this many tokens by a weight in under twice the time of reading it.
_SMALLEST_GPU_DECODES = 8, 32  # Its tensor cores take 8 tokens at once. Sizes double from the last of these.


class Bucket(NamedTuple):
    """A step's padded sizes on each rank. Each bucket is compiled separately."""

    tokens: int
    sequences: int
    decode_only: bool

    def rows(self, config: EngineConfig) -> int:
        """The number of rows of logits: one for each sequence, and one for each draft token."""
        return min(self.tokens, self.sequences * (1 + config.max_drafts))

    def input_sizes(self, config: EngineConfig) -> list[int]:
        """The length of each field of `StepInputs`."""
        return [self.tokens, *[self.sequences] * 3, self.rows(config)]

    @property
    def name(self) -> str:
        return f"{'decode' if self.decode_only else 'prefill'}_{self.tokens}"


class StepInputs(NamedTuple):
    """A step's input arrays. Each concatenates one padded shard for each DP rank.

    A sequence's first token may be `IN_FLIGHT`, so a step can be launched before the host has seen the one before.
    """

    tokens: Int[Array, " tokens"]
    slots: Int[Array, " sequences"]  # The batch slot within its rank. -1 for padding.
    query_lens: Int[Array, " sequences"]
    kv_lens: Int[Array, " sequences"]
    sampled: Int[Array, " rows"]  # For each row of logits, its token's index within its rank. -1 for padding.


class Routes(NamedTuple):
    """A step's routing: each token's experts, and the load on each expert and on each EP rank."""

    ids: Int[Array, "tokens moe_layers k"]
    counts: Int[Array, "ranks moe_layers experts"]  # For each DP rank's own tokens.
    rank_counts: Int[Array, "moe_layers ep"]


class StepOutputs(NamedTuple):
    """What the step's program returns, on the devices."""

    cache: Cache
    logits: Float[Array, "rows vocab"]
    rows: Int[Array, "ranks width"]  # The sampler's `LogitRows`, joined, which came with the step's inputs.
    hidden: Float[Array, "tokens hidden"]  # The last block's output, for scoring prompts.
    for_draft: Float[Array, "tokens ... hidden"] | None  # What a draft layer takes, if there is one.
    routes: Routes | None
    lookups: Int[Array, "devices*moe_layers 2"] | None  # An expert cache's hits and misses.


def buckets(config: EngineConfig, *, on_gpu: bool = False) -> list[Bucket]:
    """List the decode buckets, then the mixed (prefill and decode) ones, smallest first.

    A GPU has only some of a CPU's sizes, since it takes longer to compile for, and less time over padding.
    """

    def ladder(size: int, top: int) -> list[int]:
        if size >= top:
            return [top]
        is_left_out = on_gpu and size < max(_SMALLEST_GPU_DECODES) and size not in _SMALLEST_GPU_DECODES
        return ([] if is_left_out else [size]) + ladder(size * 2, top)

    smallest = _SMALLEST_GPU_PREFILL if on_gpu else _SMALLEST_CPU_PREFILL
    if config.speculative:  # Drafts are verified in mixed steps, which then have to be as small as decode steps.
        smallest = min(_SMALLEST_CPU_PREFILL, 1 << config.max_drafts.bit_length())
    return [Bucket(size, size, True) for size in ladder(1, config.slots)] + [
        Bucket(size, min(size, config.slots), False) for size in ladder(smallest, config.max_num_tokens)
    ]


def buckets_of(model: Model, config: EngineConfig, *, decodes: bool = True) -> list[Bucket]:
    """An engine's buckets. If it only prefills, one-token chunks are too rare to compile the decode buckets for."""
    every = buckets(config, on_gpu=model.runtime.partition.device.platform == "gpu")
    return [bucket for bucket in every if decodes or not bucket.decode_only]


def smallest_bucket(choices: Sequence[Bucket], tokens: int, *, decode_only: bool) -> Bucket:
    """The first of `choices` for a step with so many tokens on its busiest rank."""
    return next(bucket for bucket in choices if bucket.tokens >= tokens and (decode_only or not bucket.decode_only))


def pages_per_sequence(model: ModelConfig, config: EngineConfig) -> int:
    """A row of the page table has this many columns for each of the cache's groups."""
    return plan_cache(model, config).pages(seq_len_limit(model, config)[0])


def page_table_shape(model: Model, config: EngineConfig) -> Any:
    groups = len(plan_cache(model.config, config).groups)
    return shares(model.runtime.partition, config.slots, groups * pages_per_sequence(model.config, config))


def hidden_shape(model: Model, bucket: Bucket) -> Any:
    return shares(model.runtime.partition, bucket.tokens, model.config.hidden_size, dtype=model.runtime.dtype)


def takes_images(model: Model, bucket: Bucket) -> bool:
    return model.vision is not None and not bucket.decode_only


def lower_step(model: Model, config: EngineConfig, bucket: Bucket) -> jax.stages.Lowered:
    """The program `(the model's leaves, cache, last tokens, page table, inputs, image rows or None) -> StepOutputs`.

    `inputs` is the fields of `StepInputs` and then those of `LogitRows`, `joined`. The model may be abstract. If its
    experts are offloaded, the cache ends with their `ExpertCache`.
    """
    partition, plan = model.runtime.partition, plan_cache(model.config, config)
    weights, structure = jax.tree.flatten(model)
    has_routes, pages, experts = bool(model.moe_layer_ids), cache_shapes(model, plan), expert_cache_shapes(model)
    sizes = [*bucket.input_sizes(config), len(LogitRows._fields) * bucket.rows(config)]

    def arranged(place: Any) -> StepOutputs:
        routes = Routes(place("tokens"), place("tokens"), place()) if has_routes else None
        cache = [place("tokens", "dense")] * len(pages) + [place("devices")] * len(experts)
        lookups = place("devices") if experts else None
        for_draft = place("tokens") if plan.lookahead else None
        return StepOutputs(cache, place("tokens"), place("tokens"), place("tokens"), for_draft, routes, lookups)

    def step(weights: list[Array], *args: Any) -> StepOutputs:
        run = partition.automatic(functools.partial(_step, plan, bucket, sizes), arranged(partition.spec))
        return run(jax.tree.unflatten(structure, weights), *args)

    tables = shares(partition, config.slots), page_table_shape(model, config)
    images = hidden_shape(model, bucket) if takes_images(model, bucket) else None
    program = named_jit(
        step, bucket.name, step_options(partition.device), donate_argnums=1, out_shardings=arranged(partition.sharding)
    )
    return program.lower(weights, pages + experts, *tables, shares(partition, 1, sum(sizes)), images)


def by_rank(partition: Partition, fn: Callable[..., Any], *args: Any) -> Any:
    """Apply `fn` to each DP rank's shards of `args`."""
    return partition.per_rank(fn, partition.spec("tokens"), partition.spec("tokens"))(*args)


def locate_layers(
    model: Model, plan: CachePlan, page_table: Array, inputs: StepInputs, *, decode_only: bool
) -> list[Place]:
    """Return each layer's place in the cache, and then any draft layer's. The tokens must be their ids."""
    tables = by_rank(model.runtime.partition, take, page_table, inputs.slots)
    token_ids, places = inputs.tokens if model.config.reads_token_ids else None, dict[int, Place]()
    for group, table in zip(plan.groups, jnp.split(tables, len(plan.groups), axis=1), strict=True):
        batch = PagedBatch(table, inputs.query_lens, inputs.kv_lens, plan.page_size, decode_only)
        context = Paged.locate(batch, len(inputs.tokens), model.runtime)._replace(token_ids=token_ids)
        places |= {layer: Place(context, pages=buffer) for buffer, layer in enumerate(group.layers)}
    pageless = Place(context)
    for i, (layer, _) in enumerate(plan.sequence_states):
        own: Any = places.get(layer, pageless)
        places[layer] = Place(own.context._replace(slots=inputs.slots), own.pages, plan.num_buffers + i)
    return [places.get(layer, pageless) for layer in range(max(len(model.layers), max(places) + 1))]


def _token_ids(inputs: StepInputs, last_tokens: Array) -> Array:
    firsts = jnp.cumsum(inputs.query_lens) - inputs.query_lens
    sequence = (firsts[1:] <= jnp.arange(len(inputs.tokens))[:, None]).sum(1)
    return jnp.where(inputs.tokens == IN_FLIGHT, take(last_tokens, inputs.slots[sequence]), inputs.tokens)


def _step(
    plan: CachePlan,
    bucket: Bucket,
    sizes: Sequence[int],
    model: Model,
    cache: Cache,
    last_tokens: Array,
    page_table: Array,
    given: Int[Array, "ranks width"],
    image_rows: Float[Array, "tokens hidden"] | None,
) -> StepOutputs:
    partition = model.runtime.partition
    *fields, rows = by_rank(partition, functools.partial(parted, sizes=sizes), given)
    inputs = StepInputs._make(fields)
    ids = by_rank(partition, _token_ids, inputs, last_tokens)
    places = locate_layers(model, plan, page_table, inputs._replace(tokens=ids), decode_only=bucket.decode_only)
    x = embed(model, ids, places[0].context.real)
    if image_rows is not None:
        x = jnp.where((inputs.tokens == IMAGE)[:, None], image_rows, x)
    residual, after, auxes = run_blocks(model, x, places[: len(model.layers)], cache)
    x, for_draft = for_head(model, residual), for_draft_layer(model, residual) if plan.lookahead else None
    logits = score(model, by_rank(partition, take, x, inputs.sampled))
    lookups = after[-1].directory.lookups - cache[-1].directory.lookups if isinstance(cache[-1], ExpertCache) else None
    routes = _routes(model, auxes) if auxes else None
    return StepOutputs(after, logits, rows.reshape(len(given), -1), x, for_draft, routes, lookups)


def _routes(model: Model, auxes: list[MoEAux]) -> Routes:
    chosen, experts = ModelAux.of(auxes).ids, jnp.arange(model.config.moe.num_experts)
    partition = model.runtime.partition
    counts = by_rank(partition, lambda ids: (ids[..., None] == experts).sum((0, 2), dtype=jnp.int32)[None], chosen)
    tokens = len(chosen) // partition.size("tokens")
    if not any(layer and _moves_work(layer, tokens) for layer in map(moe_in, model.layers)):
        # A slot is then an expert, so one sum serves every layer, and the layers' own counting is compiled away.
        rank_counts = counts.reshape(len(counts), len(auxes), model.layout.ep, -1).sum((0, 3))
    else:
        rank_counts = jnp.stack([aux.rank_counts for aux in auxes])
    return Routes(chosen.astype(jnp.int16), counts, rank_counts)


def _moves_work(layer: MoE, tokens: int) -> bool:
    """Whether an expert's rows may be multiplied on another rank than its number gives. Cached experts' never are."""
    if isinstance(layer, OffloadedMoE):
        return False
    return layer.slots is not None or lending_choice.lends(layer.runtime, step_of(layer, tokens))
