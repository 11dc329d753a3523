"""Keys that each stand for a pool of consecutive tokens, and the indexer that chooses among them."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.cache_write import Heads, Rotation, finish
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.kernels.pairing import take
from moe_jax.models.config import ModelConfig
from moe_jax.models.layers import LayerNorm, Linear, decoder_norm
from moe_jax.models.mixers.config import IndexerConfig, Pooling
from moe_jax.models.mixers.context import Context, Paged, Ring
from moe_jax.models.mixers.softmax import repeated, spec_of, unfinished
from moe_jax.models.mixers.state import State, updated
from moe_jax.moe.runtime import Runtime
from moe_jax.moe.weights import WeightMaker

LAYER_NORM_EPS = 1e-6  # Of an indexer's keys, whatever the config's rms_norm_eps.


class _Pools(NamedTuple):
    """The pools that a batch's tokens finish. Those that are padding have a `row` of -1."""

    members: list[
        Float[Array, "pools pool lanes"]
    ]  # Each pool's own tokens, after the previous pool's if they overlap.
    is_first: Array
    positions: Int[Array, " pools"]  # Of their first tokens.
    rows: Int[Array, " pools"]


class Pooler(nnx.Module):
    """Makes one key of each `pool` tokens' keys, norms and turns it, and writes it to the cache's `field`.

    A gated pool is a softmax, for each lane, of a projection `gate` and a bias for each place in the pool. If pools
    overlap, a token has two keys: the second for its own pool, and the first for the next.
    """

    def __init__(
        self, field: str, pool: int, pooling: Pooling, dim: int, model: ModelConfig, maker: WeightMaker, *, normed: bool
    ) -> None:
        self.field, self.pool, self.pooling, self.runtime = field, pool, pooling, maker.runtime
        self.width = 2 * dim if pooling == "overlapping" else dim
        gated = pooling in ("gated", "overlapping")
        self.gate = Linear(model.hidden_size, self.width, maker, kind=None) if gated else None
        self.position_bias = maker.vector((pool, self.width), (None, None), exact=True) if gated else None
        self.norm = decoder_norm(dim, model, maker) if normed else None

    def __call__(
        self, x: Array, keys: Float[Array, "tokens width"], rotation: Rotation | None, context: Context, state: State
    ) -> tuple[Array, State]:
        """The cache's field or, with no cache, a key for each of the context's `pool_ends`; and the new state."""
        partition, name = self.runtime.partition, f"unpooled_{self.field}"
        tokens, by_head = partition.spec("tokens"), partition.spec("tokens", "dense")
        if self.gate is not None:
            keys = jnp.concatenate([keys, self.gate(x, jnp.float32)], -1)
        gather = partition.per_rank(self._gather, (tokens, tokens, by_head), (tokens, by_head))
        pools, ring = gather(context, keys.astype(jnp.float32), state.get(name))
        heads = unfinished(self._pooled(pools).astype(x.dtype)[:, None], self.norm, rotation)
        state = updated(state, **{name: ring})
        return write_keys(heads, pools.positions, pools.rows, self.field, context, state, self.runtime)

    def _gather(self, context: Context, keys: Array, ring: Ring | None) -> tuple[_Pools, Ring | None]:
        pool, keys = self.pool, keys[:, None]
        # With no cache, an indexer of single tokens has a key for every token.
        ends = context.pool_ends(pool) if pool > 1 else jnp.arange(len(keys))
        backs = (2 * pool, pool) if self.pooling == "overlapping" else (pool,)
        members = [context.look_back(keys, ring, ends[:, None], back - 1 - jnp.arange(pool))[:, :, 0] for back in backs]
        members, ring = context.remember(keys, ring, members)
        rows = take(context.rows, ends, -1) // pool if isinstance(context, Paged) else ends
        return _Pools(
            members, take(context.offsets, ends) < pool, take(context.positions, ends) - (pool - 1), rows
        ), ring

    def _pooled(self, pools: _Pools) -> Float[Array, "pools dim"]:
        if self.position_bias is None:
            return pools.members[0].mean(1)
        keys, gates, dim = [], [], self.width // len(pools.members)
        for i, members in enumerate(pools.members):
            lanes = slice(i * dim, (i + 1) * dim)
            keys.append(members[..., : self.width][..., lanes])
            gates.append((members[..., self.width :] + self.position_bias[...])[..., lanes])
        if len(gates) == 2:
            gates[0] = jnp.where(pools.is_first[:, None, None], -jnp.inf, gates[0])
        return (jnp.concatenate(keys, 1) * jax.nn.softmax(jnp.concatenate(gates, 1), 1)).sum(1)


def write_keys(
    keys: Heads, positions: Array, rows: Array | None, field: str, context: Context, state: State, runtime: Runtime
) -> tuple[Array, State]:
    """One head of keys, finished and copied for each tensor-parallel rank, or the cache's `field` with them."""
    partition, keys = runtime.partition, dataclasses.replace(repeated(keys, runtime), cache=state.get(field))
    tokens, by_head = partition.spec("tokens"), partition.spec("tokens", "dense")

    def local(context: Context, keys: Heads, positions: Array, rows: Array | None) -> Array:
        return context.finish([keys], positions, rows, runtime.kernels)[0]

    specs = tokens, spec_of(keys, by_head, partition), tokens, tokens
    written = partition.per_rank(local, specs, by_head)(context, keys, positions, rows)
    return written, updated(state, **{field: written})


class PooledIndexer(nnx.Module):
    """An indexer over pools of tokens. Its weights are never split by head, so tensor-parallel ranks choose alike."""

    def __init__(
        self, config: IndexerConfig, query_width: int, rotation: Rotation | None, model: ModelConfig, maker: WeightMaker
    ) -> None:
        assert config.pooling is not None
        self.config, self.rotation, self.runtime = config, rotation, maker.runtime
        hidden, dim, width = model.hidden_size, config.head_dim, config.num_heads * config.head_dim
        pools_keys, sizes = config.pooling != "scores", (config.pool, config.pooling, dim)
        self.pooler = Pooler("index_keys", *sizes, model, maker, normed=not config.layer_norm) if pools_keys else None
        rms_norm = None if pools_keys or config.layer_norm else decoder_norm(dim, model, maker)
        self.k_norm = LayerNorm(dim, LAYER_NORM_EPS, maker) if config.layer_norm else rms_norm
        key_width = dim if self.pooler is None else self.pooler.width
        if config.fused:
            self.qk = Linear(hidden, width + key_width, maker)
        else:
            self.q = Linear(query_width, width, maker)
            self.k = Linear(hidden, key_width, maker, kind=None if self.pooler else "dense")
        self.q_norm = None if config.weighted else decoder_norm(dim, model, maker)
        self.head_weights = Linear(hidden, config.num_heads, maker, kind=None) if config.weighted else None

    def __call__(self, x: Array, for_queries: Array, context: Context, state: State) -> tuple[Array | None, State]:
        """The numbers of the pools that each token sees, and -1s; or None if no sequence can have more than those.

        With `scores`, each of the cache's KV heads has its own: `[tokens, kv_heads, top_k]`.
        """
        config, partition = self.config, self.runtime.partition
        x, for_queries = lax.stop_gradient((x, for_queries))
        if config.fused:
            q, keys = jnp.split(self.qk(x), [config.num_heads * config.head_dim], axis=-1)
        else:
            q, keys = self.q(for_queries), self.k(x, jnp.float32 if self.pooler else None)
        if self.pooler is None:
            heads = unfinished(keys[:, None], self.k_norm, self.rotation)
            keys, state = write_keys(heads, context.positions, None, "index_keys", context, state, self.runtime)
        else:
            if self.k_norm is not None:  # Each of a token's keys by itself.
                each = unfinished(keys.reshape(len(x), -1, config.head_dim), self.k_norm, None)
                keys = finish(each, context.positions).reshape(keys.shape)
            keys, state = self.pooler(x, keys, self.rotation, context, state)
        if context.max_length <= config.most_seen:
            return None, state

        queries = unfinished(q.reshape(len(x), -1, config.head_dim), self.q_norm, self.rotation)
        weights = jnp.ones(queries.x.shape[:2]) if self.head_weights is None else self.head_weights(x, jnp.float32)
        tokens, by_head = partition.spec("tokens"), partition.spec("tokens", "dense")
        if self.pooler is None:
            choose, spec, queries = self._choose_blocks, by_head, repeated(queries, self.runtime)
        else:
            choose, spec = self._choose_pools, tokens
        run = partition.per_rank(choose, (tokens, spec_of(queries, spec, partition), tokens, by_head), spec)
        return run(context, *lax.stop_gradient((queries, weights, keys))), state

    def _choose_pools(self, context: Context, queries: Heads, weights: Array, keys: Array) -> Array:
        config, kernels = self.config, self.runtime.kernels
        (q,) = context.finish([queries], context.positions, None, kernels)
        variant = Variant(1.0, value_dim=config.head_dim, top_k=config.top_k, pool=config.pool)
        return context.choose_keys(variant, kernels, Queries(q, q, weights), Pages(keys, None, keys))

    def _choose_blocks(self, context: Context, queries: Heads, weights: Array, keys: Array) -> Array:
        config, kernels = self.config, self.runtime.kernels
        (q,) = context.finish([queries], context.positions, None, kernels)
        scores = context.score_blocks(q, keys, config.pool, kernels)
        age = (context.offsets // config.pool)[:, None, None] - jnp.arange(scores.shape[2])
        scores = jnp.where(age < 0, -jnp.inf, jnp.where(age < config.local_pools, jnp.inf, scores))
        return lax.top_k(scores, config.top_k)[1]  # A token with fewer blocks sees all of its tokens anyway.

    def tokens_seen(self, x: Array, for_queries: Array, context: Context, state: State) -> tuple[Context, State]:
        """The context, with the tokens of the chosen pools as its `chosen`; and the new state."""
        pools, state = self(x, for_queries, context._replace(chosen=None), state)
        if pools is None:
            return context._replace(chosen=None), state
        partition = self.runtime.partition
        tokens, spec = partition.spec("tokens"), partition.spec("tokens", "dense" if pools.ndim == 3 else None)
        expand = partition.per_rank(functools.partial(_tokens_in, self.config), (tokens, spec), spec)
        return context._replace(chosen=expand(context._replace(chosen=None), pools)), state


def _tokens_in(config: IndexerConfig, context: Context, pools: Int[Array, "tokens ... top_k"]) -> Array:
    """The offsets of the tokens that each query sees, as `PagedAttention.attend` takes them."""
    own, width = context.offsets.reshape(-1, *[1] * (pools.ndim - 1)), config.most_seen
    if config.pooling != "scores":
        pools = jnp.concatenate([pools, (own + 1) // config.pool], -1)  # Its unfinished pool.
    tokens = (pools[..., None] * config.pool + jnp.arange(config.pool)).reshape(*pools.shape[:-1], -1)[..., :width]
    tokens = jnp.where(own < width, jnp.arange(width), tokens)
    return jnp.where(tokens <= own, tokens, -1)
