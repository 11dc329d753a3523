"""Embeddings of the n-grams that end at each token, from a hashed table that is too large for a device."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.add_norm import rms_norm
from moe_jax.models.config import ModelConfig, NgramConfig
from moe_jax.models.layers import Linear, RMSNorm, apply_together, decoder_norm
from moe_jax.models.mixers.context import Context, Ring
from moe_jax.models.mixers.linear_attention import convolve
from moe_jax.models.mixers.state import State, updated
from moe_jax.moe.weights import WeightMaker


@dataclasses.dataclass(frozen=True, eq=False)
class NgramTable:
    """The table and its hashes, on the host. It is not trained.

    Attributes:
        multipliers: One for each token of the longest n-gram, the latest first. An n-gram's products are XORed.
        sizes: Each hash takes that number modulo its size.
        offsets: Each hash's first row.
        read: Gives the rows of some numbers, in float32. It runs inside a step, so it must not call JAX.
        digest: What tells this table's rows from another's.
    """

    multipliers: Int[np.ndarray, " longest"]
    sizes: Int[np.ndarray, " hashes"]
    offsets: Int[np.ndarray, " hashes"]
    read: Callable[[np.ndarray], np.ndarray] = dataclasses.field(repr=False)
    digest: str

    @classmethod
    def random(cls, config: NgramConfig, vocab_size: int, seed: int, spread: float) -> "NgramTable":
        """A table that takes no memory, since each row is drawn from its own number when it is read."""
        odd = 2 * np.random.default_rng(seed).integers(1, 2**62 // vocab_size, config.longest) + 1
        sizes, read = np.array(config.hash_sizes), functools.partial(_drawn_rows, seed, spread, config.head_dim)
        return cls(odd, sizes, np.cumsum(sizes) - sizes, read, f"seed {seed}, spread {spread}")

    def look_up(self, ids: Int[np.ndarray, "tokens longest"]) -> Float[np.ndarray, "tokens width"]:
        """The rows of every hash, side by side, for each token's id and those before it."""
        mixed = np.bitwise_xor.accumulate(np.asarray(ids, np.int64) * self.multipliers, axis=1)[:, 1:]
        rows = mixed.repeat(len(self.sizes) // mixed.shape[1], axis=1) % self.sizes + self.offsets
        return self.read(rows.ravel()).reshape(len(ids), -1)


def _drawn_rows(seed: int, spread: float, width: int, numbers: np.ndarray) -> np.ndarray:
    """Normal values, each from a hash (SplitMix64) of its place in the table."""
    places = (numbers[:, None] * width + np.arange(width)).astype(np.uint64)
    bits = (places + np.uint64(seed << 40 & 2**64 - 1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    radius, angle = ((half + 0.5) / 2**32 for half in np.divmod(bits ^ bits >> np.uint64(31), np.uint64(2**32)))
    return (spread * np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)).astype(np.float32)


class NgramEmbedding(nnx.Module):
    """Adds a value from a token's n-grams to each residual stream, as far as a key from them matches that stream.

    A convolution of those additions over the earlier tokens is added too.

    Attributes:
        table: None while the model's weights are only shapes.
    """

    def __init__(self, config: NgramConfig, model: ModelConfig, maker: WeightMaker) -> None:
        self.config, self.runtime = config, maker.runtime
        found, width = config.num_hashes * config.head_dim, math.prod(model.stream_shape)
        self.table: NgramTable | None = None
        self.key, self.value = Linear(found, width, maker), Linear(found, model.hidden_size, maker)
        self.key_norm, self.query_norm, self.conv_norm = (decoder_norm(width, model, maker) for _ in range(3))
        self.conv = maker.vector((width, 1, config.conv_width), (None, None, None))

    def __call__(
        self, stream: Float[Array, "tokens ... hidden"], context: Context, state: State
    ) -> tuple[Array, State]:
        """The new stream, and the new state."""
        partition, tokens = self.runtime.partition, len(stream)
        own, by_head = partition.spec("tokens"), partition.spec("tokens", "dense")
        found, ids = partition.per_rank(self._look_up, (own, by_head), (own, by_head))(context, state.get("ngram_ids"))
        key, value = apply_together(found.astype(stream.dtype), [self.key, self.value])
        streams = stream.reshape(tokens, -1, stream.shape[-1]).astype(jnp.float32)

        def normed(x: Array, norm: RMSNorm) -> Array:
            return rms_norm(
                x.reshape(streams.shape).astype(jnp.float32), norm.scale.reshape(streams.shape[1:]), norm.eps
            )

        match = (normed(key, self.key_norm) * normed(streams, self.query_norm)).sum(-1) * streams.shape[2] ** -0.5
        added = (
            jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))[..., None] * value[:, None]
        )
        spaced = functools.partial(convolve, spacing=self.config.longest)
        run = partition.per_rank(spaced, (own, own, partition.spec(), by_head), (own, by_head))
        inputs = normed(added, self.conv_norm).reshape(tokens, 1, -1)
        convolved, ring = run(context, inputs, self.conv[...].T.astype(jnp.float32), state.get("ngram_values"))
        total = streams + added + jax.nn.silu(convolved).reshape(streams.shape)
        return total.reshape(stream.shape).astype(stream.dtype), updated(state, ngram_ids=ids, ngram_values=ring)

    def _look_up(self, context: Context, ring: Ring | None) -> tuple[Float[Array, "tokens width"], Ring | None]:
        assert context.token_ids is not None
        config, tokens = self.config, jnp.arange(len(context.real))[:, None]
        ids, lags = context.token_ids[:, None, None], jnp.arange(config.longest)
        recent, ring = context.remember(ids, ring, context.look_back(ids, ring, tokens, lags)[..., 0, 0])
        is_cut = (lags > context.offsets[:, None]) | ((recent == config.separator_id) & (lags > 0))
        recent = jnp.where(jnp.cumsum(is_cut, 1) > 0, config.separator_id, recent)
        shape = len(recent), config.num_hashes * config.head_dim
        if self.table is None:  # Such a model is compiled for, and never run.
            return lax.empty(shape, jnp.float32), ring
        like = jax.ShapeDtypeStruct(shape, jnp.float32)
        found = jax.pure_callback(self.table.look_up, like, recent, vmap_method="sequential")
        return jnp.where(context.real[:, None], found, 0), ring
