"""What GQA and MLA share: the way from a layer's projections, through its cache, to the attended values."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.kernels.cache_write import Heads, Norm, Rotation
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.kernels.paged_attention.batch import FP8
from moe_jax.models.layers import LayerNorm, RMSNorm
from moe_jax.models.mixers.context import Context, Mixed, Paged, Sequences
from moe_jax.models.mixers.state import State, cached_heads, own_rows, pages_in, updated
from moe_jax.moe.replicas import Table
from moe_jax.moe.runtime import Runtime
from moe_jax.sharding import Partition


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


def unfinished(
    x: Float[Array, "tokens heads dim"], norm: RMSNorm | LayerNorm | None, rotation: Rotation | None
) -> Heads:
    """Heads with their norm and RoPE still to be applied, which the kernel that writes the cache does."""
    if norm is None:
        return Heads(x, rotation=rotation)
    weight, bias = (norm.weight[...], norm.bias[...]) if isinstance(norm, LayerNorm) else (norm.scale, None)
    return Heads(x, Norm(len(weight), norm.eps, centred=bias is not None), weight, bias, rotation)


def unweighted(x: Float[Array, "tokens heads dim"], eps: float, rotation: Rotation | None = None) -> Heads:
    """`unfinished`, for an RMS norm that has no weight."""
    return Heads(x, Norm(x.shape[2], eps), jnp.ones(x.shape[2]), rotation=rotation)


def repeated(heads: Heads, runtime: Runtime) -> Heads:
    """As many heads as the cache has."""
    times = cached_heads(heads.x.shape[1], runtime) // heads.x.shape[1]
    return dataclasses.replace(heads, x=jnp.repeat(heads.x, times, axis=1))


def spec_of(heads: Heads | None, of_x: Any, partition: Partition) -> Any:
    return heads and dataclasses.replace(heads, x=of_x, weight=partition.spec(), bias=partition.spec(), cache=of_x)


def with_own_noise(context: Context, partition: Partition) -> Context:
    """On one rank: the context for its share of the heads."""
    if isinstance(context, Sequences) and context.noise:
        return context._replace(noise=context.noise.for_heads(partition.rank("dense")))
    return context


class SoftmaxAttention(nnx.Module):
    """The base of GQA and MLA."""

    def __init__(self, variant: Variant, runtime: Runtime) -> None:
        self.variant, self.runtime = variant, runtime
        self.cache_scales: CacheScales | None = None

    def attend(self, context: Context, given: Projections, state: State, head_weights: Any) -> Mixed:
        """Write any cache and attend, each rank with its own tokens and heads. Values are `[tokens, heads, value_dim]`.

        `head_weights` are arrays for `mix`. The first axis of each runs over the heads.
        """
        if self.cache_scales is None or not state or state["keys"].dtype != FP8:
            return self._on_ranks(context, given, state, head_weights)
        (keys, values, *others), (key_scale, value_scale) = given.entries, self.cache_scales[...]
        assert keys is not None
        stored = _scaled(keys, 1 / key_scale), values and _scaled(values, 1 / value_scale), *others
        given = given._replace(q=_scaled(given.q, key_scale), entries=stored)
        mixed = self._on_ranks(context, given, state, head_weights)
        gain = key_scale if values is None else value_scale  # Latent attention's values are read from its keys.
        return mixed._replace(values=(mixed.values * gain).astype(mixed.values.dtype))

    def mix(self, context: Context, queries: Queries, seen: Pages, sinks: Any) -> Array:
        """Attention on one rank. `seen` is its pages or, if there is no cache, its tokens' own entries."""
        return context.attend(self.variant, self.runtime.kernels, queries, seen, sinks)

    def _on_ranks(self, context: Context, given: Projections, state: State, head_weights: Any) -> Mixed:
        partition = self.runtime.partition
        q, entries, index_q, _ = given
        tokens, by_head = partition.spec("tokens"), partition.spec("tokens", "dense")
        of_chosen = by_head if context.chosen is not None and context.chosen.ndim == 3 else tokens
        of_entries = tuple(spec_of(entry, by_head, partition) for entry in entries)
        specs = Projections._make(
            [spec_of(q, by_head, partition), of_entries, spec_of(index_q, tokens, partition), tokens]
        )
        in_specs = tokens, of_chosen, specs, by_head, partition.spec("dense")
        given = given._replace(entries=tuple(entry and repeated(entry, self.runtime) for entry in entries))
        run = partition.per_rank(self._on_rank, in_specs, (by_head, by_head, of_chosen))
        values, pages, chosen = run(context._replace(chosen=None), context.chosen, given, pages_in(state), head_weights)
        return Mixed(values, updated(state, **pages._asdict()) if pages else state, chosen)

    def _on_rank(
        self, context: Context, chosen: Array | None, given: Projections, pages: Any, head_weights: Any
    ) -> tuple[Array, Pages | None, Array | None]:
        context, kernels = with_own_noise(context, self.runtime.partition), self.runtime.kernels
        q, entries, index_q, index_weights = given
        if isinstance(context, Paged):
            context = _in_own_rows(context, pages, entries[0])
            entries = tuple(entry and _with_cache(entry, pages[i]) for i, entry in enumerate(entries))
        heads, structure = jax.tree.flatten((q, index_q, entries), is_leaf=lambda node: isinstance(node, Heads))
        finished, index_heads, seen = jax.tree.unflatten(
            structure, context.finish(heads, context.positions, None, kernels)
        )
        queries, seen = Queries(finished, index_heads, index_weights), Pages(*seen)

        if not self.variant.selects(context.max_length):
            chosen = None
        elif index_heads is not None:
            chosen = context.choose_keys(self.variant, kernels, queries, seen)
        values = self.mix(context, queries._replace(chosen=chosen), seen, head_weights)
        if pages is None:
            return values, None, chosen
        written = (old if new is None else new.reshape(old.shape) for old, new in zip(pages, seen, strict=True))
        return values, Pages._make(written), chosen


def _with_cache(entry: Heads, cache: Array) -> Heads:
    return dataclasses.replace(entry, cache=cache.reshape(-1, *entry.x.shape[1:]))


def _in_own_rows(context: Paged, pages: Pages, keys: Heads | None) -> Paged:
    """The context for pages that could each hold several of the layer's own. It uses the first of those."""
    assert keys is not None
    times, size = math.prod(pages.keys.shape[1:]) // math.prod(keys.x.shape[1:]), context.batch.page_size
    if times == 1:
        return context
    rows = jnp.where(context.real, own_rows(context.rows, times, size), -1)
    batch = dataclasses.replace(context.batch, page_table=context.batch.page_table * times)
    return context._replace(rows=rows, batch=batch)
