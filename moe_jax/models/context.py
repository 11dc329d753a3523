"""What a packed batch of tokens attends to: whole sequences with no cache, or cached pages."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.cache_write import Heads, Norm, Rotation, finish, write_cache
from moe_jax.kernels.paged_attention import (
    PagedBatch,
    Pages,
    Queries,
    Variant,
    choose_keys,
    locate_tokens,
    paged_attention,
)
from moe_jax.kernels.paged_attention.batch import FP8
from moe_jax.models.norms import LayerNorm, RMSNorm
from moe_jax.models.sequences import Sequences
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.slots import Table


class Paged(NamedTuple):
    """The attention context of an engine step: each rank's new tokens, and the KV cache pages of their sequences."""

    positions: Int[Array, " tokens"]
    rows: Int[Array, " tokens"]  # Where each token is cached on its rank; -1 for padding.
    batch: PagedBatch
    slots: Int[Array, " sequences"] | None = None  # Each sequence's row of recurrent state; -1 for padding.
    chosen: Int[Array, "tokens top_k"] | None = None  # As in `Mixed`, from an earlier layer.

    @classmethod
    def locate(cls, batch: PagedBatch, tokens: int, runtime: Runtime) -> "Paged":
        partition = runtime.partition
        local = functools.partial(locate_tokens, tokens=tokens // partition.size("tokens"))
        positions, rows = partition.per_rank(local, (partition.spec("tokens"),), partition.spec("tokens"))(batch)
        return cls(positions, rows, batch)

    @property
    def real(self) -> Bool[Array, " tokens"]:
        return self.rows >= 0


type Context = Sequences | Paged


class Mixed(NamedTuple):
    """What a layer's attention (its mixer) returns.

    Attributes:
        state: The layer's cache pages or recurrent state, updated with these tokens; or None with no cache.
        chosen: The positions that an indexer let each token see, if later layers are to see the same.
    """

    values: Array
    state: Any
    chosen: Int[Array, "tokens top_k"] | None = None


class Projections(NamedTuple):
    """A layer's projected queries, keys and values, and its indexer's, before any per-head norm or RoPE."""

    q: Heads
    entries: tuple[Heads | None, ...]  # For the fields of `Pages`, in order.
    index_q: Heads | None = None
    index_weights: Float[Array, "tokens index_heads"] | None = None


class CacheScales(Table):
    """A checkpoint's `k_scale` and `v_scale`: FP8 pages hold the keys and the values divided by these."""


def _scaled(heads: Heads, factor: Array) -> Heads:
    """Heads that come out `factor` times as large after their norm and RoPE. A norm's weight is scaled for that."""
    if heads.norm is None:
        return dataclasses.replace(heads, x=(heads.x * factor).astype(heads.x.dtype))
    beyond_norm = jnp.where(jnp.arange(heads.x.shape[2]) < heads.norm.lanes, 1, factor)
    return dataclasses.replace(heads, x=(heads.x * beyond_norm).astype(heads.x.dtype), weight=heads.weight * factor)


def unfinished(x: Float[Array, "tokens heads dim"], norm: RMSNorm | LayerNorm | None, rotation: Rotation) -> Heads:
    """Heads with their norm and RoPE still to be applied, which the kernel that writes the cache does."""
    if norm is None:
        return Heads(x, rotation=rotation)
    weight, bias = (norm.weight[...], norm.bias[...]) if isinstance(norm, LayerNorm) else (norm.scale, None)
    return Heads(x, Norm(len(weight), norm.eps, centred=bias is not None), weight, bias, rotation)


def attend(
    context: Context,
    runtime: Runtime,
    variant: Variant,
    projections: Projections,
    pages: Pages | None,
    mix: Callable[[Context, Queries, Pages, Any], Array],
    head_weights: Array | None,
    scales: CacheScales | None,
) -> Mixed:
    """Write any cache and attend, each rank with its own tokens and heads. Values are `[tokens, heads, value_dim]`.

    A rank calls `mix(context, queries, seen, head_weights)`, where `seen` is its pages or, if there is no cache, its
    tokens' own entries. The first axis of `head_weights` runs over the heads.
    """
    partition = runtime.partition
    tokens, by_head = partition.spec("tokens"), partition.spec("tokens", "dense")

    def repeated(heads: Heads) -> Heads:
        count = heads.x.shape[1]
        return dataclasses.replace(heads, x=jnp.repeat(heads.x, cached_heads(count, runtime) // count, axis=1))

    def spec(heads: Heads | None, of_x: Any) -> Any:
        return heads and dataclasses.replace(heads, x=of_x, weight=partition.spec(), bias=partition.spec())

    def local(context: Context, projections: Projections, pages: Any, head_weights: Any) -> Mixed:
        if isinstance(context, Sequences) and context.noise:
            context = context._replace(noise=context.noise.for_heads(partition.rank("dense")))
        queries, seen = _finish(context, runtime.kernels, projections, pages)
        queries = queries._replace(chosen=_choose_keys(variant, runtime.kernels, context, queries, seen))
        values = mix(context, queries, seen, head_weights)
        return Mixed(values, seen if isinstance(context, Paged) else None, queries.chosen)

    if scales is not None and pages is not None and pages.keys.dtype == FP8:
        (keys, values, *others), (key_scale, value_scale) = projections.entries, scales[...]
        assert keys is not None
        stored = _scaled(keys, 1 / key_scale), values and _scaled(values, 1 / value_scale), *others
        projections = projections._replace(q=_scaled(projections.q, key_scale), entries=stored)
        mixed = attend(context, runtime, variant, projections, pages, mix, head_weights, None)
        gain = key_scale if values is None else value_scale  # Latent attention's values are read from its keys.
        return mixed._replace(values=(mixed.values * gain).astype(mixed.values.dtype))

    q, entries, index_q, _ = projections
    specs = Projections._make(
        [spec(q, by_head), tuple(spec(entry, by_head) for entry in entries), spec(index_q, tokens), tokens]
    )
    run = partition.per_rank(
        local, (tokens, specs, by_head, partition.spec("dense")), Mixed._make([by_head, by_head, tokens])
    )
    projections = projections._replace(entries=tuple(entry and repeated(entry) for entry in entries))
    return run(context, projections, pages, head_weights)


def _finish(context: Context, kernels: Kernels, projections: Projections, pages: Any) -> tuple[Queries, Pages]:
    """Apply the norms and RoPE, and write any cache. Returns the queries, and the keys and values to attend to."""
    q, entries, index_q, index_weights = projections
    if isinstance(context, Paged):
        entries = tuple(entry and dataclasses.replace(entry, cache=pages[i]) for i, entry in enumerate(entries))
    given, structure = jax.tree.flatten((q, index_q, entries), is_leaf=lambda node: isinstance(node, Heads))
    if isinstance(context, Paged):
        results = write_cache(given, context.positions, context.rows, kernels)
    else:
        results = [finish(heads, context.positions) for heads in given]
    heads, index_heads, seen = jax.tree.unflatten(structure, results)
    return Queries(heads, index_heads, index_weights), Pages(*seen)


def _choose_keys(variant: Variant, kernels: Kernels, context: Context, queries: Queries, seen: Pages) -> Array | None:
    """The positions that sparse attention lets each query see, or None if it sees all its keys."""
    length = context.batch.max_length if isinstance(context, Paged) else context.segments.shape[1]
    if not variant.selects(length):
        return None
    if queries.index_heads is None:
        return context.chosen
    if isinstance(context, Paged):
        return choose_keys(queries, seen, context.batch, variant=variant, kernels=kernels)
    return context.choose_keys(variant, queries, seen)


def mix_values(
    variant: Variant, kernels: Kernels, context: Context, queries: Queries, seen: Pages, sinks: Array | None = None
) -> Float[Array, "tokens heads value_dim"]:
    """Attention on one rank."""
    if isinstance(context, Paged):
        return paged_attention(queries, seen, context.batch, sinks, variant=variant, kernels=kernels)
    return context.attend(variant, kernels, queries, seen, sinks)


def cached_heads(kv_heads: int, runtime: Runtime) -> int:
    """The KV heads in the cache over all ranks: `kv_heads`, repeated until the tensor-parallel ranks divide them."""
    return math.lcm(kv_heads, runtime.partition.size("dense"))
