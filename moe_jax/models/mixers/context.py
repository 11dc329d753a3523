"""What a packed batch attends to, whole sequences or cached pages, and the steps of attention that mixers share."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.cache_write import Heads, Norm, Rotation, finish, write_cache
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.flash_attention import attend_masked, flash_attention, visible_keys
from moe_jax.kernels.paged_attention import Pages, Queries, Variant, choose_keys, index_scores, paged_attention
from moe_jax.kernels.paged_attention.batch import FP8, PagedBatch, locate_tokens
from moe_jax.models.layers import LayerNorm, RMSNorm
from moe_jax.moe.replicas import Table
from moe_jax.moe.runtime import Runtime

_SCORED_AT_ONCE = 128  # Queries.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """One layer's router jitter and attention dropout. Seeds are per token, so no layout changes the noise."""

    jitter_seeds: UInt32[Array, " tokens"]
    dropout_seeds: UInt32[Array, " tokens"]
    jitter: float = dataclasses.field(metadata={"static": True})
    dropout: float = dataclasses.field(metadata={"static": True})

    def jittered(self, x: Float[Array, "tokens hidden"]) -> Array:
        """`x` with multiplicative jitter. As in transformers, the experts get the same input as the router."""

        def factors(seed: Array) -> Array:
            return jax.random.uniform(jax.random.key(seed), x.shape[1:], jnp.float32, 1 - self.jitter, 1 + self.jitter)

        return (x * jax.vmap(factors)(self.jitter_seeds)).astype(x.dtype) if self.jitter else x

    def for_heads(self, share: Array) -> "Noise":
        """The noise for one rank's `share` of the heads, so that tensor-parallel ranks drop different weights."""
        return dataclasses.replace(self, dropout_seeds=self.dropout_seeds + share.astype(jnp.uint32))


class Sequences(NamedTuple):
    """The attention context with no cache: equally long sequences, end to end. Its attention is differentiable."""

    positions: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]
    segments: Int[Array, "batch length"]  # A token sees only its own segment.
    chosen: Int[Array, "tokens top_k"] | None = None  # The keys that an earlier layer's indexer chose.
    noise: Noise | None = None

    def attend(self, variant: Variant, kernels: Kernels, queries: Queries, new: Pages, sinks: Array | None) -> Array:
        if new.values is None:
            new = new._replace(values=new.keys[..., : variant.value_dim])
        queries, new, real = self.by_sequence((queries, new, self.real))
        rate = self.noise.dropout if self.noise else 0

        def with_own_mask(queries: Queries, new: Any, segments: Array, real: Array, seeds: Array) -> Array:
            """One sequence, with dropout or with only the chosen keys, neither of which the flash kernels have."""
            sees, about = functools.partial(_sees, variant, segments, real), (queries.chosen, jnp.arange(len(real)))
            if rate:
                return _attend_with_dropout(new, sinks, variant.scale, rate, sees, (queries.heads, seeds, about))
            return attend_masked(queries.heads, new.keys, new.values, sinks, variant.scale, sees, about).out

        if rate or queries.chosen is not None:
            seeds = self.by_sequence(self.noise and self.noise.dropout_seeds)
            out = jax.vmap(with_own_mask)(queries, new, self.segments, real, seeds)
        else:
            assert new.values is not None
            operands = queries.heads, new.keys, new.values, self.segments, real, sinks
            out = flash_attention(*operands, scale=variant.scale, window=variant.window, kernels=kernels)
        return out.reshape(-1, *out.shape[2:])

    def choose_keys(self, variant: Variant, queries: Queries, new: Pages) -> Int[Array, "tokens top_k"]:
        """The `top_k` positions that the indexer scores highest. An early token's include some that it cannot see."""
        queries, index_keys, real = lax.stop_gradient(self.by_sequence((queries, new.index_keys, self.real)))
        choose = jax.vmap(functools.partial(_choose_keys_of_row, variant))
        return choose(queries, index_keys, real, self.segments).reshape(len(self.real), -1)

    def by_sequence(self, arrays: PyTree) -> PyTree:
        """From `[tokens, ...]` to `[batch, length, ...]`."""
        return jax.tree.map(lambda x: x.reshape(*self.segments.shape, *x.shape[1:]), arrays)


def _choose_keys_of_row(variant: Variant, queries: Queries, index_keys: Array, real: Array, segments: Array) -> Array:
    def of_one(about: tuple[Queries, Array]) -> Array:
        assert variant.top_k is not None
        query, place = about
        worth = index_scores(jax.tree.map(lambda x: x[None], query), index_keys[:, 0])[0]
        visible = visible_keys(segments, real, variant.window, place)
        return lax.top_k(jnp.where(visible, worth, -jnp.inf), variant.top_k)[1]

    return lax.map(of_one, (queries, jnp.arange(len(segments))), batch_size=min(_SCORED_AT_ONCE, len(segments)))


def _sees(variant: Variant, segments: Array, real: Array, about: tuple[Array | None, Array]) -> Array:
    """The mask of keys that one query sees. `about` is the keys chosen for it, if any, and its position."""
    chosen, place = about
    visible = visible_keys(segments, real, variant.window, place)
    return visible if chosen is None else visible & jnp.zeros_like(visible).at[chosen].set(True)


def _attend_with_dropout(
    past: Pages, sinks: Array | None, scale: float, rate: float, sees: Callable[..., Array], by_query: tuple
) -> Array:
    """Attention with dropout on one sequence. `by_query` has each query's heads, its seed, and what `sees` takes."""
    keys, values = past.keys, past.values
    assert values is not None
    length, kv_heads, dim = keys.shape

    @jax.checkpoint
    def of_one(args: tuple[Array, Array, Any]) -> Array:
        heads, seed, about = args
        scores = einsum("hgd,khd->hgk", heads.reshape(kv_heads, -1, dim), keys) * scale
        scores = jnp.where(sees(about), scores, -jnp.inf)
        total = jax.nn.logsumexp(scores, -1, keepdims=True)
        total = total if sinks is None else jnp.logaddexp(total, sinks.reshape(total.shape))
        kept = jax.random.bernoulli(jax.random.key(seed), 1 - rate, scores.shape)
        weights = (jnp.exp(scores - total) * kept / (1 - rate)).astype(values.dtype)
        return einsum("hgk,khd->hgd", weights, values).astype(values.dtype).reshape(len(heads), -1)

    return lax.map(of_one, by_query, batch_size=min(_SCORED_AT_ONCE, length))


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

    def attend(self, variant: Variant, kernels: Kernels, queries: Queries, pages: Pages, sinks: Array | None) -> Array:
        return paged_attention(queries, pages, self.batch, sinks, variant=variant, kernels=kernels)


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


class SoftmaxAttention(nnx.Module):
    """What GQA and MLA share: the way from a layer's projections, through its cache, to the attended values."""

    def __init__(self, variant: Variant, runtime: Runtime) -> None:
        self.variant, self.runtime = variant, runtime
        self.cache_scales: CacheScales | None = None

    def attend(self, context: Context, given: Projections, pages: Pages | None, head_weights: Array | None) -> Mixed:
        """Write any cache and attend, each rank with its own tokens and heads. Values are `[tokens, heads, value_dim]`.

        `head_weights` are for `mix`. Their first axis runs over the heads.
        """
        if self.cache_scales is None or pages is None or pages.keys.dtype != FP8:
            return self._on_ranks(context, given, pages, head_weights)
        (keys, values, *others), (key_scale, value_scale) = given.entries, self.cache_scales[...]
        assert keys is not None
        stored = _scaled(keys, 1 / key_scale), values and _scaled(values, 1 / value_scale), *others
        given = given._replace(q=_scaled(given.q, key_scale), entries=stored)
        mixed = self._on_ranks(context, given, pages, head_weights)
        gain = key_scale if values is None else value_scale  # Latent attention's values are read from its keys.
        return mixed._replace(values=(mixed.values * gain).astype(mixed.values.dtype))

    def mix(self, context: Context, queries: Queries, seen: Pages, sinks: Any) -> Array:
        """Attention on one rank. `seen` is its pages or, if there is no cache, its tokens' own entries."""
        return context.attend(self.variant, self.runtime.kernels, queries, seen, sinks)

    def _on_ranks(self, context: Context, given: Projections, pages: Pages | None, head_weights: Array | None) -> Mixed:
        partition = self.runtime.partition
        q, entries, index_q, _ = given
        tokens, by_head = partition.spec("tokens"), partition.spec("tokens", "dense")

        def repeated(heads: Heads) -> Heads:
            times = cached_heads(heads.x.shape[1], self.runtime) // heads.x.shape[1]
            return dataclasses.replace(heads, x=jnp.repeat(heads.x, times, axis=1))

        def spec(heads: Heads | None, of_x: Any) -> Any:
            return heads and dataclasses.replace(heads, x=of_x, weight=partition.spec(), bias=partition.spec())

        specs = spec(q, by_head), tuple(spec(entry, by_head) for entry in entries), spec(index_q, tokens), tokens
        in_specs = tokens, Projections._make(specs), by_head, partition.spec("dense")
        given = given._replace(entries=tuple(entry and repeated(entry) for entry in entries))
        run = partition.per_rank(self._on_rank, in_specs, Mixed._make([by_head, by_head, tokens]))
        return run(context, given, pages, head_weights)

    def _on_rank(self, context: Context, given: Projections, pages: Any, head_weights: Array | None) -> Mixed:
        if isinstance(context, Sequences) and context.noise:
            context = context._replace(noise=context.noise.for_heads(self.runtime.partition.rank("dense")))
        queries, seen = _finish(context, self.runtime.kernels, given, pages)
        queries = queries._replace(chosen=_choose_keys(self.variant, self.runtime.kernels, context, queries, seen))
        values = self.mix(context, queries, seen, head_weights)
        return Mixed(values, seen if isinstance(context, Paged) else None, queries.chosen)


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


def cached_heads(kv_heads: int, runtime: Runtime) -> int:
    """The KV heads in the cache over all ranks: `kv_heads`, repeated until the tensor-parallel ranks divide them."""
    return math.lcm(kv_heads, runtime.partition.size("dense"))
