"""Gated DeltaNet, Qwen's linear attention: a short convolution, the gated delta rule, and a gated norm."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import ACTIVATIONS
from moe_jax.kernels.gated_delta import DeltaInputs, over_sequence, update_memories
from moe_jax.kernels.paged_attention.batch import PagedBatch, query_blocks
from moe_jax.kernels.pairing import take
from moe_jax.models.config import GatedDeltaConfig
from moe_jax.models.layers import Linear, RMSNorm, apply_together
from moe_jax.models.mixers.context import Context, Mixed, Paged, Sequences
from moe_jax.moe.weights import WeightMaker


class _Projected(NamedTuple):
    """The projected inputs by value head. Queries and keys are repeated, so ranks need not divide the key heads."""

    qkv: Float[Array, "tokens heads lanes"]  # Before the convolution.
    log_decay: Float[Array, "tokens heads"]
    beta: Float[Array, "tokens heads"]


class GatedDelta(nnx.Module):
    """A Gated DeltaNet layer, with weights as in checkpoints: `z` gates the output, `b` gives beta, `a` the decay."""

    def __init__(self, config: GatedDeltaConfig, hidden: int, eps: float, maker: WeightMaker) -> None:
        self.config, self.runtime, heads = config, maker.runtime, config.num_heads
        values = heads * config.value_dim
        channels = 2 * config.num_key_heads * config.key_dim + values

        def wide(outputs: int) -> Linear:
            divides = outputs % maker.runtime.partition.size("dense") == 0
            return Linear(hidden, outputs, maker, split="out" if divides else None)

        if config.fused:
            self.qkvz, self.ba = wide(channels + values), Linear(hidden, 2 * heads, maker, kind=None)
        else:
            self.qkv, self.z = wide(channels), wide(values)
            self.b, self.a = Linear(hidden, heads, maker, kind=None), Linear(hidden, heads, maker, kind=None)
        self.conv = maker.vector((channels, 1, config.conv_width), (None, None, None), fill=1 / config.conv_width)
        self.log_rate = maker.vector((heads,), (None,), dtype=jnp.float32)
        self.step_bias = maker.vector((heads,), (None,), fill=1)
        self.norm = RMSNorm(config.value_dim, eps, maker)
        self.out = Linear(values, hidden, maker, split="in")

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, state: Any) -> Mixed:
        partition = self.runtime.partition
        qkv, z, b, a = self._project(x)
        log_decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(a + self.step_bias[...].astype(jnp.float32))
        taps = self._by_head(*self._split(self.conv[...][:, 0].T)).astype(jnp.float32)

        by_head, local = partition.spec("tokens", "dense"), functools.partial(_mix, self.config, self.runtime.kernels)
        specs = partition.spec("tokens"), by_head, partition.spec(None, "dense"), by_head
        values, state = partition.per_rank(local, specs, by_head)(
            context, _Projected(qkv, log_decay, jax.nn.sigmoid(b)), taps, state
        )
        gate = jax.nn.sigmoid if self.config.output_gate == "sigmoid" else jax.nn.silu
        gated = self.norm(values) * gate(z.astype(jnp.float32)).reshape(values.shape)
        return Mixed(self.out(gated.astype(x.dtype).reshape(len(x), -1)), state)

    def _project(self, x: Array) -> tuple[Array, Array, Array, Array]:
        """The input projections: `_Projected.qkv`, then `z`, then `b` and `a` in float32."""
        config = self.config
        if not config.fused:
            qkv, z = apply_together(x, [self.qkv, self.z])
            b, a = apply_together(x, [self.b, self.a], jnp.float32)
            return self._by_head(*self._split(qkv)), z, b, a
        by_key_head = len(x), config.num_key_heads, -1
        q, k, vz = jnp.split(self.qkvz(x).reshape(by_key_head), [config.key_dim, 2 * config.key_dim], axis=-1)
        v, z = jnp.split(vz, 2, axis=-1)
        b, a = jnp.split(self.ba(x, jnp.float32).reshape(by_key_head), 2, axis=-1)
        return self._by_head(q, k, v), z, b.reshape(len(x), -1), a.reshape(len(x), -1)

    def _split(self, channels: Float[Array, "rows channels"]) -> list[Array]:
        """All the queries, all the keys, and all the values."""
        size = self.config.num_key_heads * self.config.key_dim
        return jnp.split(channels, [size, 2 * size], axis=-1)

    def _by_head(self, q: Array, k: Array, v: Array) -> Float[Array, "rows heads lanes"]:
        config = self.config
        group = config.num_heads // config.num_key_heads
        q, k = (jnp.repeat(y.reshape(len(y), -1, config.key_dim), group, axis=1) for y in (q, k))
        return jnp.concatenate([q, k, v.reshape(len(v), -1, config.value_dim)], -1)


def _mix(
    config: GatedDeltaConfig, kernels: Kernels, context: Context, inputs: _Projected, taps: Array, state: Any
) -> tuple[Float[Array, "tokens heads value_dim"], Any]:
    """The convolution and the delta rule on one rank. Returns the outputs, and the new state or None."""
    if not isinstance(context, Paged):
        return _mix_sequences(config, context, inputs, taps), None
    assert context.slots is not None
    memories, tails = state
    convolved, tails = convolve_step(inputs.qkv, taps, tails, context.slots, context.batch)
    tokens = _rule_inputs(config, convolved, inputs)
    values, memories = update_memories(tokens, memories, context.slots, context.batch, kernels)
    return values, (memories, tails)


def _mix_sequences(config: GatedDeltaConfig, context: Sequences, inputs: _Projected, taps: Array) -> Array:
    def one(inputs: _Projected, segments: Array, real: Array) -> Array:
        # Segments may interleave, and padding may lie inside them. Sorted, each is one run, and the padding is last.
        order = jnp.lexsort((segments, ~real))
        inputs, segments = jax.tree.map(lambda x: x.at[order].get(unique_indices=True), (inputs, segments))
        tokens = _rule_inputs(config, _convolve_sequence(inputs.qkv, taps, segments), inputs)
        values = over_sequence(tokens, starts=segments != jnp.roll(segments, 1))
        return values.at[jnp.argsort(order)].get(unique_indices=True)

    values = jax.vmap(one)(context.by_sequence(inputs), context.segments, context.by_sequence(context.real))
    return values.reshape(-1, *values.shape[2:])


def _rule_inputs(config: GatedDeltaConfig, convolved: Array, inputs: _Projected) -> DeltaInputs:
    def unit(x: Array) -> Array:
        return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)

    activated = ACTIVATIONS[config.activation](convolved, 1.0)  # These compute act(gate) * up, so `up` is 1.
    q, k, v = jnp.split(activated, [config.key_dim, 2 * config.key_dim], axis=-1)
    q, k, v = (x.astype(inputs.qkv.dtype) for x in (unit(q) * config.key_dim**-0.5, unit(k), v))
    return DeltaInputs(q, k, v, inputs.log_decay, inputs.beta)


type Taps = Float[Array, "width heads lanes"]


def _convolve_sequence(x: Float[Array, "length heads lanes"], taps: Taps, segments: Int[Array, " length"]) -> Array:
    """Convolve one packed sequence. Each segment must be contiguous, and is convolved as if zeros came before it."""
    out = taps[-1] * x
    for lag in range(1, len(taps)):
        within = (jnp.arange(len(x)) >= lag) & (jnp.roll(segments, lag) == segments)
        out += taps[-1 - lag] * jnp.where(within[:, None, None], jnp.roll(x, lag, 0), 0)
    return out


def convolve_step(
    x: Float[Array, "tokens heads lanes"],
    taps: Taps,
    pool: Float[Array, "rows heads width_less_one lanes"],
    slots: Int[Array, " sequences"],
    batch: PagedBatch,
) -> tuple[Array, Array]:
    """Convolve an engine step's tokens. Also returns `pool`, with each sequence's last inputs updated in its slot."""
    lens, kept = batch.query_lens, len(taps) - 1
    firsts, tails = jnp.cumsum(lens) - lens, take(pool, jnp.where(batch.kv_lens > lens, slots, -1))

    def input_at(sequence: Array, offset: Array) -> Array:
        """`offset` counts from the sequence's first new token."""
        earlier = tails.at[sequence, :, kept + offset].get(mode="clip")
        return jnp.where((offset >= 0)[..., None, None], take(x, firsts[sequence] + offset), earlier)

    owner = query_blocks(batch, len(x), 1).sequence
    offset = jnp.zeros_like(owner) if batch.decode_only else jnp.arange(len(x)) - firsts[owner]
    out = taps[-1] * x
    for lag in range(1, len(taps)):
        out += taps[-1 - lag] * input_at(owner, offset - lag)
    last_inputs = input_at(jnp.arange(len(lens))[:, None], lens[:, None] - kept + jnp.arange(kept))
    return out, pool.at[slots].set(last_inputs.swapaxes(1, 2), mode="drop", wrap_negative_indices=False)
