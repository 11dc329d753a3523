"""Attention to a short window of tokens and to compressed keys, each of which stands for a pool of earlier tokens.

In an engine step the window is read from a ring and the compressed keys from pages, by one call of the paged kernel
each. Every token is a sequence of its own to that kernel. The two softmaxes and the sink are then merged.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moe_jax.kernels.cache_write import Heads, Rotation, finish
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.paged_attention import PagedBatch, Pages, Queries, Variant, attend_with_lse
from moe_jax.kernels.pairing import take
from moe_jax.models.config import ModelConfig
from moe_jax.models.layers import Linear, RMSNorm, apply_together
from moe_jax.models.mixers.config import CompressedAttentionConfig
from moe_jax.models.mixers.context import Context, Mixed, Paged, Ring, Row, Sequences
from moe_jax.models.mixers.pooling import PooledIndexer, Pooler
from moe_jax.models.mixers.softmax import repeated, spec_of, unfinished, unweighted, with_own_noise
from moe_jax.models.mixers.state import State, updated
from moe_jax.moe.weights import WeightMaker


class CompressedAttention(nnx.Module):
    """The layer that `CompressedAttentionConfig` describes. `out_down` has a matrix for each group of the outputs."""

    def __init__(self, config: CompressedAttentionConfig, model: ModelConfig, maker: WeightMaker) -> None:
        self.config, self.runtime, self.eps = config, maker.runtime, model.norm_eps
        hidden, dim, width = model.hidden_size, config.head_dim, config.num_heads * config.head_dim
        self.q_down, self.q_norm = Linear(hidden, config.q_rank, maker), RMSNorm(config.q_rank, self.eps, maker)
        self.q = Linear(config.q_rank, width, maker, split="out")
        self.kv, self.kv_norm = Linear(hidden, dim, maker), RMSNorm(dim, self.eps, maker)
        self.sinks = maker.vector((config.num_heads,), ("dense",), exact=True)
        narrow = config.out_groups * config.out_rank
        self.out_down = maker.matrix((narrow, width // config.out_groups), ("dense", None))
        self.out = Linear(narrow, hidden, maker, split="in")
        self.compressor = _Compressor(config, model, maker) if config.pool else None
        own = config.indexer
        self.indexer = PooledIndexer(own, config.q_rank, self._rotation(own.head_dim), model, maker) if own else None

    def _rotation(self, dim: int) -> Rotation:
        return self.config.rope.rotation(self.config.rope_dim, dim - self.config.rope_dim)

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, state: State) -> Mixed:
        config, partition, rotation = self.config, self.runtime.partition, self._rotation(self.config.head_dim)
        latent, kv = apply_together(x, [self.q_down, self.kv])
        latent, compressed, chosen = self.q_norm(latent), None, None
        if self.compressor is not None:
            keys = self.compressor.kv(x, jnp.float32)
            compressed, state = self.compressor.pooler(x, keys, rotation, context, state)
        if self.indexer is not None:
            chosen, state = self.indexer(x, latent, context, state)

        q = unweighted(self.q(latent).reshape(len(x), config.num_heads, -1), self.eps, rotation)
        heads = [q, repeated(unfinished(kv[:, None], self.kv_norm, rotation), self.runtime)]
        tokens, by_head = partition.spec("tokens"), partition.spec("tokens", "dense")
        of_heads = [spec_of(one, by_head, partition) for one in heads]
        run = partition.per_rank(
            self._on_rank, (tokens, of_heads, by_head, tokens, partition.spec("dense"), by_head), by_head
        )
        values, window = run(context, heads, compressed, chosen, self.sinks[...], state.get("window"))

        groups = _turned_back(values, rotation, context.positions).reshape(len(x), config.out_groups, -1)
        matrices = self.out_down[...].reshape(config.out_groups, config.out_rank, -1).astype(x.dtype)
        # Unless the groups come first, JAX 0.11.2 cannot run this in bfloat16 on a CPU.
        narrow = einsum("gti,goi->gto", groups.swapaxes(0, 1), matrices).swapaxes(0, 1).astype(x.dtype)
        return Mixed(self.out(narrow.reshape(len(x), -1)), updated(state, window=window))

    def _on_rank(
        self, context: Context, heads: list[Heads], compressed: Any, chosen: Array | None, sinks: Array, window: Any
    ) -> tuple[Array, Ring | None]:
        context = with_own_noise(context, self.runtime.partition)
        q, kv = context.finish(heads, context.positions, None, self.runtime.kernels)
        if isinstance(context, Sequences):
            return self._over_sequences(context, Queries(q, chosen=chosen), kv, compressed, sinks), None
        parts = [self._to_window(context, q, kv, window)]
        if compressed is not None:
            parts.append(self._to_compressed(context, Queries(q, chosen=chosen), compressed))
        shares = jax.nn.softmax(jnp.stack([*(lse for _, lse in parts), jnp.broadcast_to(sinks, q.shape[:2])]), 0)
        weighted = (
            jnp.where(share > 0, share * values, 0)
            for share, (values, _) in zip(shares[..., None], parts, strict=False)
        )
        return context.remember(kv, window, jnp.where(context.real[:, None, None], sum(weighted), 0).astype(q.dtype))

    @property
    def _variant(self) -> Variant:
        return Variant(self.config.head_dim**-0.5, value_dim=self.config.head_dim)

    def _over_sequences(self, context: Sequences, queries: Queries, kv: Array, compressed: Any, sinks: Array) -> Array:
        window, pool = self.config.window, self.config.pool
        if pool is None:
            return context.attend(
                self._variant._replace(window=window), self.runtime.kernels, queries, Pages(kv), sinks
            )

        def sees(row: Row, query: Array, chosen: Array | None) -> Array:
            return jnp.concatenate([row.sees(window, query), row.sees_pools(pool, query, chosen)])

        both = jnp.concatenate(context.by_sequence([kv, compressed]), 1).reshape(-1, *kv.shape[1:])
        return context.attend_where(sees, self._variant, queries, Pages(both, both), sinks)

    def _to_window(self, context: Paged, q: Array, kv: Array, ring: Ring) -> tuple[Array, Array]:
        """The pages are single tokens: the step's own, and then those in its sequences' rings."""
        assert context.slots is not None
        tokens, size, lags = len(q), ring.shape[2], jnp.arange(self.config.window)
        keys = jnp.concatenate([kv, take(ring, context.slots).reshape(-1, *kv.shape[1:]).astype(kv.dtype)])
        in_ring = tokens + context.owners[:, None] * size + (context.positions[:, None] - lags) % size
        table = jnp.where(lags <= context.new_before[:, None], jnp.arange(tokens)[:, None] - lags, in_ring)
        batch = _token_by_token(context, table.clip(0), jnp.minimum(context.positions + 1, len(lags)), page_size=1)
        return attend_with_lse(Queries(q), Pages(keys), batch, variant=self._variant, kernels=self.runtime.kernels)

    def _to_compressed(self, context: Paged, queries: Queries, compressed: Array) -> tuple[Array, Array]:
        assert self.config.pool is not None
        pool, chosen = self.config.pool, queries.chosen
        count, table = (context.positions + 1) // pool, context.batch.page_table[context.owners]
        # A kernel wants at least one key. That one may not have been written yet, so its result is then dropped.
        batch = _token_by_token(context, table, count.clip(1), context.batch.page_size // pool)
        variant = self._variant._replace(top_k=None if chosen is None else chosen.shape[1])
        values, lse = attend_with_lse(queries, Pages(compressed), batch, variant=variant, kernels=self.runtime.kernels)
        return values, jnp.where(count[:, None] > 0, lse, -jnp.inf)


class _Compressor(nnx.Module):
    """The projection that gives each token its part of a compressed key, and the pooling of those."""

    def __init__(self, config: CompressedAttentionConfig, model: ModelConfig, maker: WeightMaker) -> None:
        assert config.pool is not None
        assert config.pooling is not None
        self.pooler = Pooler("keys", config.pool, config.pooling, config.head_dim, model, maker, normed=True)
        self.kv = Linear(model.hidden_size, self.pooler.width, maker, kind=None)


def _token_by_token(context: Paged, table: Array, lengths: Array, page_size: int) -> PagedBatch:
    """A batch in which each token is the last of a sequence that has these pages and this length."""
    real = context.real.astype(jnp.int32)
    return PagedBatch(table.astype(jnp.int32), real, real * lengths, page_size, decode_only=True)


def _turned_back(values: Float[Array, "tokens heads dim"], rotation: Rotation, positions: Array) -> Array:
    """The values without their queries' rotation. Each pair's lanes, which `Rotation` moved apart, are rejoined."""
    x = finish(Heads(values, rotation=rotation._replace(interleaved=False)), -positions)
    if not rotation.interleaved:
        return x
    pairs = jnp.stack(jnp.split(x[..., rotation.start :], 2, axis=-1), -1)
    return jnp.concatenate([x[..., : rotation.start], pairs.reshape(*x.shape[:2], -1)], -1)
