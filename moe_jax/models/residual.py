"""The residual stream, and the ways in which a sublayer may read it and write to it other than by a plain sum."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.add_norm import add, rms_norm
from moe_jax.kernels.dense import project
from moe_jax.kernels.sinkhorn import SinkhornProblem, sinkhorn
from moe_jax.models.config import AttentionResiduals, GatedStreams, ModelConfig, SinkhornStreams
from moe_jax.models.layers import Linear, RMSNorm, apply_together, decoder_norm
from moe_jax.moe.offload import ExpertCache
from moe_jax.moe.weights import WeightMaker


class Residual(NamedTuple):
    """What one sublayer hands to the next.

    Attributes:
        stream: `[tokens, hidden]`, or `[tokens, streams, hidden]` if there are several.
        update: It is still to be added. The next sublayer does that, where the sum and its norm are one pass.
        chosen: The keys that a sparse-attention indexer chose, if the next block may need them.
        earlier: With attention residuals, the streams of the blocks of layers that have ended.
        experts: The cache that all the blocks share, if their experts are offloaded.
    """

    stream: Float[Array, "tokens ... hidden"]
    update: Float[Array, "tokens hidden"] | None = None
    chosen: Int[Array, "tokens top_k"] | None = None
    earlier: tuple[Float[Array, "tokens hidden"], ...] = ()
    experts: ExpertCache | None = None

    def summed(self, scale: float) -> "Residual":
        if self.update is None:
            return self
        return self._replace(stream=add(self.stream, self.update, scale), update=None)


type Write = Callable[[Float[Array, "tokens hidden"]], Residual]


class Connection(nnx.Module):
    """A sublayer's or the head's way to the residual stream. Each is given one that has no pending update."""

    def read(self, residual: Residual) -> Float[Array, "tokens hidden"]:
        """For the head."""
        return self(residual)[0]

    def __call__(self, residual: Residual) -> tuple[Float[Array, "tokens hidden"], Write]:
        """The sublayer's input before its norm, and the function that takes its output."""
        raise NotImplementedError


def _weighted_sum(weights: Float[Array, "tokens streams"], streams: Float[Array, "tokens streams hidden"]) -> Array:
    """Spelled a stream at a time, so that XLA makes it part of its neighbours and not a matmul or a reduction."""
    return functools.reduce(jnp.add, (weights[:, i, None] * streams[:, i] for i in range(streams.shape[1])))


class GatedConnection(Connection):
    """For `GatedStreams`. `down` and `up` give a gate for each lane of each stream, and `inject` their weights."""

    def __init__(self, config: GatedStreams, model: ModelConfig, maker: WeightMaker, *, writes: bool) -> None:
        width, self.scale = config.count * model.hidden_size, model.residual_scale
        self.norm = decoder_norm(width, model, maker)
        self.down, self.up = Linear(width, config.rank, maker), Linear(config.rank, width, maker)
        self.inject = Linear(width, config.count, maker, kind=None) if writes else None

    def __call__(self, residual: Residual) -> tuple[Array, Write]:
        streams = residual.stream
        (tokens, count, _), dtype = streams.shape, streams.dtype
        normed = rms_norm(streams, self.norm.scale.reshape(count, -1), self.norm.eps)
        low, *injected = apply_together(
            normed.reshape(tokens, -1), [self.down, *filter(None, [self.inject])], jnp.float32
        )
        gates = jax.nn.sigmoid(self.up(jax.nn.silu(low / count).astype(dtype)).astype(jnp.float32))

        def write(update: Array) -> Residual:
            weights = 2 * self.scale * jax.nn.sigmoid(injected[0] / count)
            return residual._replace(stream=(streams + weights[:, :, None] * update[:, None]).astype(dtype))

        return (gates.reshape(streams.shape) * normed).mean(1).astype(dtype), write


class SinkhornConnection(Connection):
    """For `SinkhornStreams`. `mix` maps a token's streams to logits: for reading, for writing and for mixing them.

    Each of those three has one `scale`, and each logit a `base`. The head's has only the first.
    """

    def __init__(self, config: SinkhornStreams, model: ModelConfig, maker: WeightMaker, *, writes: bool) -> None:
        self.config, self.runtime, self.eps, self.factor = config, maker.runtime, model.norm_eps, model.residual_scale
        logits = (2 + config.count) * config.count if writes else config.count
        self.mix = maker.matrix((logits, config.count * model.hidden_size), (None, "stored"), exact=True)
        self.base = maker.vector((logits,), (None,), exact=True)
        self.scale = maker.vector((3 if writes else 1,), (None,), fill=1, exact=True)

    def __call__(self, residual: Residual) -> tuple[Array, Write]:
        config, partition, streams = self.config, self.runtime.partition, residual.stream
        count, flat = config.count, streams.reshape(len(streams), -1).astype(jnp.float32)
        raw = project(flat, self.mix[...]) * lax.rsqrt(jnp.mean(flat * flat, -1, keepdims=True) + self.eps)

        def logits(which: int, size: int) -> Array:
            own = slice(which * count, which * count + size)
            return raw[:, own] * self.scale[...][which] + self.base[...][own]

        def write(update: Array) -> Residual:
            problem, tokens = SinkhornProblem(count, config.rounds, config.eps), partition.spec("tokens")
            balance = partition.per_rank(lambda x: sinkhorn(x, problem, self.runtime.kernels), (tokens,), tokens)
            mixing = balance(logits(2, count**2).reshape(-1, count, count))
            added = 2 * self.factor * jax.nn.sigmoid(logits(1, count))[:, :, None] * update[:, None]
            mixed = functools.reduce(jnp.add, (mixing[:, i, :, None] * streams[:, i, None] for i in range(count)))
            return residual._replace(stream=(mixed + added).astype(streams.dtype))

        return _weighted_sum(jax.nn.sigmoid(logits(0, count)) + config.eps, streams).astype(streams.dtype), write


class MeanOfStreams(Connection):
    """For the head."""

    def read(self, residual: Residual) -> Array:
        return residual.stream.mean(1, jnp.float32).astype(residual.stream.dtype)


class DepthAttention(Connection):
    """For `AttentionResiduals`: one learned `query` attends to the normed streams. It may also start a new stream."""

    def __init__(self, model: ModelConfig, maker: WeightMaker, *, starts_stream: bool) -> None:
        self.starts_stream = starts_stream
        self.norm = RMSNorm(model.hidden_size, model.norm_eps, maker)
        self.query = maker.matrix((1, model.hidden_size), (None, "stored"))

    def __call__(self, residual: Residual) -> tuple[Array, Write]:
        sources = *residual.earlier, residual.stream
        query = self.query[...][0].astype(jnp.float32) * self.norm.scale

        def score(x: Array) -> Array:
            wide = x.astype(jnp.float32)
            return (wide * query).sum(-1) * lax.rsqrt(jnp.mean(wide * wide, -1) + self.norm.eps)

        weights = jax.nn.softmax(jnp.stack([score(x) for x in sources]), 0)
        x = functools.reduce(jnp.add, (weight[:, None] * x for weight, x in zip(weights, sources, strict=True)))
        if self.starts_stream:
            residual = residual._replace(stream=jnp.zeros_like(residual.stream), earlier=sources)
        return x.astype(residual.stream.dtype), lambda update: residual._replace(update=update)


def make_connection(model: ModelConfig, maker: WeightMaker, layer: int | None, *, is_first: bool) -> Connection | None:
    """That of one of a layer's sublayers, or with no `layer` that of the head. None for a plain residual stream."""
    match config := model.residual:
        case GatedStreams():
            return GatedConnection(config, model, maker, writes=layer is not None)
        case SinkhornStreams(learned_merge=False) if layer is None:
            return MeanOfStreams()
        case SinkhornStreams():
            return SinkhornConnection(config, model, maker, writes=layer is not None)
        case AttentionResiduals():
            starts = is_first and layer is not None and layer % config.block_size == 0
            return DepthAttention(model, maker, starts_stream=starts)
    return None


def input_norm(model: ModelConfig, maker: WeightMaker) -> RMSNorm | None:
    """The norm of a sublayer's or the head's input, unless its connection has done that."""
    return None if isinstance(model.residual, GatedStreams) else decoder_norm(model.hidden_size, model, maker)
