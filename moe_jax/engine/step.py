"""One step of the engine as a compiled program: its shapes, its cache and its body."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.sampler import Draws, Samples, sample
from moe_jax.kernels.paged_attention import PagedBatch, Pages
from moe_jax.models.context import Paged, cached_heads
from moe_jax.models.decoder import Model, run_blocks, score

type Cache = list[Pages]

_CPU_COMPILER_OPTIONS = {
    # Let a one-row matmul stay one fused loop, which reads its weights once, and let that loop use every core.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,small-while-loop-hoisting",
    "xla_cpu_prefer_vector_width": 512,
    # The default schedule makes every layer's buffers at the start.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


class Bucket(NamedTuple):
    """A step's padded sizes on each rank. Every bucket is another compilation, so they grow fourfold."""

    tokens: int
    sequences: int
    decode_only: bool


class StepInputs(NamedTuple):
    """Every field is the ranks' shares, end to end."""

    tokens: Int[Array, " tokens"]
    batch: PagedBatch
    draws: Draws


def buckets(config: EngineConfig) -> list[Bucket]:
    """Decode buckets, then mixed ones, each from the smallest up."""

    def ladder(size: int, top: int) -> list[int]:
        return [top] if size >= top else [size, *ladder(size * 4, top)]

    batch = min(config.max_batch_size, config.max_num_tokens)
    return [Bucket(size, size, True) for size in ladder(1, batch)] + [
        Bucket(size, min(size, batch), False) for size in ladder(32, config.max_num_tokens)
    ]


def blank_inputs(model: Model, config: EngineConfig, bucket: Bucket) -> Any:
    """`StepInputs` that are all padding, as NumPy arrays to fill in."""
    ranks, page_size = model.runtime.partition.size("tokens"), config.kv_cache.tokens_per_block
    pages = -(-config.seq_len_limit(model.config.max_positions)[0] // page_size)

    def column(dtype: Any, *shape: int) -> Any:
        return np.zeros((ranks * bucket.sequences, *shape), dtype)

    batch = PagedBatch(column(np.int32, pages), column(np.int32), column(np.int32), page_size, bucket.decode_only)
    floats, ints = np.float32, np.int32
    draws = Draws(column(floats), column(ints), column(floats), column(np.uint32, 2), column(ints), column(bool))
    return StepInputs._make([np.zeros(ranks * bucket.tokens, np.int32), batch, draws])


def cache_shapes(model: Model, config: EngineConfig) -> Cache:
    runtime = model.runtime
    rows = runtime.partition.size("tokens") * config.kv_cache.num_pages * config.kv_cache.tokens_per_block
    sharding = runtime.partition.sharding("tokens", "dense")

    def shape(heads: int, dim: int) -> Any:
        return jax.ShapeDtypeStruct((rows, cached_heads(heads, runtime), dim), runtime.dtype, sharding=sharding)

    return [Pages(**{name: shape(*row) for name, row in block.attention.cache_row().items()}) for block in model.layers]


def lower_step(model: Model, config: EngineConfig, bucket: Bucket) -> jax.stages.Lowered:
    """The program `(the model's leaves, cache, inputs) -> (cache, samples)`. The model may be abstract."""
    partition = model.runtime.partition
    weights, structure = jax.tree.flatten(model)
    cache = cache_shapes(model, config)
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=partition.sharding("tokens")),
        blank_inputs(model, config, bucket),
    )

    def step(weights: list[Array], cache: Cache, inputs: StepInputs) -> tuple[Cache, Samples]:
        run = partition.automatic(_step, (partition.spec("tokens", "dense"), partition.spec("tokens")))
        return run(jax.tree.unflatten(structure, weights), cache, inputs)

    return jax.jit(
        step,
        donate_argnums=1,
        out_shardings=(partition.sharding("tokens", "dense"), partition.sharding("tokens")),
        compiler_options=_CPU_COMPILER_OPTIONS if model.runtime.kernels.on_cpu else None,
    ).lower(weights, cache, inputs)


def _step(model: Model, cache: Cache, inputs: StepInputs) -> tuple[Cache, Samples]:
    partition = model.runtime.partition
    tokens = partition.spec("tokens")
    x, cache, _ = run_blocks(model, inputs.tokens, Paged.locate(inputs.batch, len(inputs.tokens), model.runtime), cache)
    if not inputs.batch.decode_only:
        last_of_each = partition.per_rank(lambda x, lens: x[jnp.maximum(jnp.cumsum(lens) - 1, 0)], tokens, tokens)
        x = last_of_each(x, inputs.batch.query_lens)
    return cache, partition.per_rank(sample, tokens, tokens)(score(model, x), inputs.draws)
