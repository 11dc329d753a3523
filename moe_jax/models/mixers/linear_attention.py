"""Linear attention: Gated DeltaNet, KDA and Mamba-2.

Each projects its input, runs a short convolution and the rule of `kernels/gated_delta`, and gates and norms the result.
Their weights are as checkpoints have them. Queries and keys are repeated for each value head, so that tensor-parallel
ranks need not divide the key heads.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from moe_jax.kernels.activation import activation_named
from moe_jax.kernels.add_norm import rms_norm
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.gated_delta import DeltaInputs, over_sequence, update_memories
from moe_jax.kernels.paged_attention.batch import query_blocks
from moe_jax.kernels.pairing import take
from moe_jax.models.config import ModelConfig
from moe_jax.models.layers import Linear, RMSNorm, apply_together
from moe_jax.models.mixers.config import GatedDeltaConfig, KDAConfig, LinearAttentionConfig, Mamba2Config
from moe_jax.models.mixers.context import Context, Mixed, Paged, Ring
from moe_jax.models.mixers.state import State, updated
from moe_jax.moe.weights import WeightMaker


def convolve(
    context: Context, x: Float[Array, "tokens heads lanes"], taps: Array, ring: Ring | None, *, spacing: int = 1
) -> tuple[Array, Ring | None]:
    """A causal convolution of each lane on one rank, and the new ring. `taps` is `[width, heads, lanes]`."""
    out = taps[-1] * x
    for lag in range(1, len(taps)):
        out += taps[-1 - lag] * context.look_back(x, ring, jnp.arange(len(x)), lag * spacing)
    return context.remember(x, ring, out)


def _recur(kernels: Kernels, context: Context, tokens: DeltaInputs, state: State) -> tuple[Array, State]:
    """The rule on one rank. Returns its results, and the new state, which is empty if there is no cache."""
    if isinstance(context, Paged):
        if "settled" in state:
            return _recur_with_drafts(kernels, context, tokens, state)
        assert context.slots is not None
        values, memories = update_memories(tokens, state["memory"], context.slots, context.batch, kernels)
        return values, {"memory": memories}
    order = context.order
    in_order = jax.tree.map(lambda x: x.at[order].get(unique_indices=True), (tokens, context.offsets == 0))
    values = jax.vmap(over_sequence)(*context.by_sequence(in_order))
    return values.reshape(-1, *values.shape[2:]).at[jnp.argsort(order)].get(unique_indices=True), state


def _recur_with_drafts(kernels: Kernels, context: Paged, tokens: DeltaInputs, state: State) -> tuple[Array, State]:
    """The rule in an engine whose steps may end with wrong tokens.

    A memory cannot forget a token. So a run of tokens that is short enough to hold drafts leaves it as it was, and
    keeps its inputs. The sequence's next step starts after the last accepted token, and first adds those before it.
    """
    slots, batch, ring = context.slots, context.batch, state["unsettled"]
    assert slots is not None
    starts, size = batch.kv_lens - batch.query_lens, ring.shape[2]
    settled = jnp.where(starts > 0, take(state["settled"], slots)[:, 0, 0, 0], 0)
    accepted = dataclasses.replace(batch, query_lens=starts - settled, kv_lens=starts, decode_only=False)
    places = query_blocks(accepted, len(slots) * size, 1)
    rows = ring[slots[places.sequence], :, places.first_position % size]
    _, memories = update_memories(_inputs_in(rows, like=tokens), state["memory"], slots, accepted, kernels)

    stores = (batch.query_lens == 1) | (batch.query_lens > size)
    values, memories = update_memories(tokens, memories, slots, batch, kernels, stores)
    (values, memories), ring = context.remember(_as_rows(tokens), ring, (values, memories))
    ends = jnp.where(stores, batch.kv_lens, starts)[:, None, None, None]
    ends = state["settled"].at[slots].set(ends, mode="drop", wrap_negative_indices=False)
    return values, {"memory": memories, "unsettled": ring, "settled": ends}


def _as_rows(tokens: DeltaInputs) -> Float[Array, "tokens heads lanes"]:
    """What a memory takes from each token, side by side in float32."""
    beta = [] if tokens.beta is None else [tokens.beta[..., None]]
    return jnp.concatenate([tokens.k, tokens.v, tokens.log_decay, *beta], -1, dtype=jnp.float32)


def _inputs_in(rows: Float[Array, "tokens heads lanes"], like: DeltaInputs) -> DeltaInputs:
    """The inverse of `_as_rows`. The keys stand in for the queries."""
    k, v, log_decay, beta = jnp.split(rows, np.cumsum([x.shape[2] for x in (like.k, like.v, like.log_decay)]), -1)
    return DeltaInputs(k, k, v, log_decay, None if like.beta is None else beta[..., 0])


class _LinearAttention(nnx.Module):
    """The convolution and the rule, which all three share."""

    def __init__(self, config: LinearAttentionConfig, maker: WeightMaker) -> None:
        self.sizes, self.runtime = config, maker.runtime

    def _log_rates(self, maker: WeightMaker) -> nnx.Variable:
        return maker.vector((self.sizes.num_heads,), (None,), exact=True, draw="log_rates")

    def _conv_weight(self, channels: int, maker: WeightMaker) -> nnx.Variable:
        width = self.sizes.conv_width
        return maker.vector((channels, 1, width), (None, None, None), fill=1 / width, draw="normal")

    def _wide(self, inputs: int, outputs: int, maker: WeightMaker, *, bias: bool = False) -> Linear:
        divides = outputs % maker.runtime.partition.size("dense") == 0
        return Linear(inputs, outputs, maker, split="out" if divides else None, bias=bias)

    def _by_head(self, q: Array, k: Array, v: Array) -> Float[Array, "rows heads lanes"]:
        sizes = self.sizes
        group = sizes.num_heads // sizes.num_key_heads
        q, k = (jnp.repeat(y.reshape(len(y), -1, sizes.key_dim), group, axis=1) for y in (q, k))
        return jnp.concatenate([q, k, v.reshape(len(v), -1, sizes.value_dim)], -1)

    def _convolved(
        self, qkv: Array, taps: Array, context: Context, state: State, bias: Array | float = 0
    ) -> tuple[list[Array], State]:
        """The activated queries, keys and values in float32. The arrays that come in are arranged by `_by_head`."""
        partition, key_dim = self.runtime.partition, self.sizes.key_dim
        by_head = partition.spec("tokens", "dense")
        specs = partition.spec("tokens"), by_head, partition.spec(None, "dense"), by_head
        run = partition.per_rank(convolve, specs, by_head)
        out, ring = run(context, qkv, taps.astype(jnp.float32), state.get("unconvolved"))
        activated = activation_named(self.sizes.activation)(out + bias, jnp.float32(1))  # It gives act(gate) * up.
        return jnp.split(activated, [key_dim, 2 * key_dim], axis=-1), updated(state, unconvolved=ring)

    def _through_rule(self, tokens: DeltaInputs, context: Context, state: State) -> tuple[Array, State]:
        partition = self.runtime.partition
        by_head, local = partition.spec("tokens", "dense"), functools.partial(_recur, self.runtime.kernels)
        run = partition.per_rank(local, (partition.spec("tokens"), by_head, by_head), by_head)
        own = {name: state[name] for name in ("memory", "unsettled", "settled") if name in state}
        values, own = run(context, tokens, own)
        return values, state | own

    def _delta_rule(
        self, qkv: Array, taps: Array, log_decay: Array, beta: Array, context: Context, state: State
    ) -> tuple[Array, State]:
        def unit(x: Array) -> Array:
            return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)

        (q, k, v), state = self._convolved(qkv, taps, context, state)
        q, k, v = (x.astype(qkv.dtype) for x in (unit(q) * self.sizes.key_dim**-0.5, unit(k), v))
        return self._through_rule(DeltaInputs(q, k, v, log_decay, beta), context, state)


class GatedDelta(_LinearAttention):
    """A Gated DeltaNet layer: `z` gates the output, `b` gives beta, and `a` the decay."""

    def __init__(self, config: GatedDeltaConfig, model: ModelConfig, maker: WeightMaker) -> None:
        super().__init__(config, maker)
        self.config, hidden, heads = config, model.hidden_size, config.num_heads
        values = heads * config.value_dim
        channels = 2 * config.num_key_heads * config.key_dim + values
        if config.fused:
            self.qkvz = self._wide(hidden, channels + values, maker)
            self.ba = Linear(hidden, 2 * heads, maker, kind=None)
        else:
            self.qkv, self.z = self._wide(hidden, channels, maker), self._wide(hidden, values, maker)
            self.b, self.a = Linear(hidden, heads, maker, kind=None), Linear(hidden, heads, maker, kind=None)
        self.conv = self._conv_weight(channels, maker)
        self.log_rate = self._log_rates(maker)
        self.step_bias = maker.vector((heads,), (None,), fill=1)
        self.norm = RMSNorm(config.value_dim, model.norm_eps, maker)
        self.out = Linear(values, hidden, maker, split="in")

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, state: State) -> Mixed:
        qkv, z, b, a = self._project(x)
        log_decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(a + self.step_bias[...].astype(jnp.float32))
        taps = self._by_head(*self._split(self.conv[...][:, 0].T))
        values, state = self._delta_rule(qkv, taps, log_decay[..., None], jax.nn.sigmoid(b), context, state)
        gate = jax.nn.sigmoid if self.config.output_gate == "sigmoid" else jax.nn.silu
        gated = self.norm(values) * gate(z.astype(jnp.float32)).reshape(values.shape)
        return Mixed(self.out(gated.astype(x.dtype).reshape(len(x), -1)), state)

    def _project(self, x: Array) -> tuple[Array, Array, Array, Array]:
        """The input projections: the queries, keys and values by head, then `z`, then `b` and `a` in float32."""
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


class KDA(_LinearAttention):
    """A KDA layer: `b` gives beta, `decay_down` and `decay` the decays, and `gate_down` and `gate` the gate."""

    def __init__(self, config: KDAConfig, model: ModelConfig, maker: WeightMaker) -> None:
        super().__init__(config, maker)
        self.config, hidden, heads = config, model.hidden_size, config.num_heads
        keys, values = heads * config.key_dim, heads * config.value_dim
        self.q, self.k, self.v = (self._wide(hidden, width, maker) for width in (keys, keys, values))
        self.q_conv, self.k_conv, self.v_conv = (self._conv_weight(width, maker) for width in (keys, keys, values))
        self.b = Linear(hidden, heads, maker, kind=None)
        self.decay_down = Linear(hidden, config.key_dim, maker, kind=None)
        self.decay = Linear(config.key_dim, keys, maker, split="out", kind=None)
        self.log_rate = self._log_rates(maker)
        self.step_bias = maker.vector((keys,), (None,), exact=True, draw="step_biases")
        low_rank = config.low_rank_gate
        self.gate_down = Linear(hidden, config.value_dim, maker, kind=None) if low_rank else None
        inputs = config.value_dim if low_rank else hidden
        self.gate = Linear(inputs, values, maker, split="out", kind=None if low_rank else "dense")
        self.norm = RMSNorm(config.value_dim, model.norm_eps, maker)
        self.out = Linear(values, hidden, maker, split="in")

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, state: State) -> Mixed:
        config = self.config
        qkv = self._by_head(*apply_together(x, [self.q, self.k, self.v]))
        b, for_decay, *for_gate = apply_together(
            x, [self.b, self.decay_down, *filter(None, [self.gate_down])], jnp.float32
        )
        steps = self.decay(for_decay.astype(x.dtype), jnp.float32) + self.step_bias[...]
        steps, rate = steps.reshape(len(x), config.num_heads, -1), jnp.exp(self.log_rate[...])[:, None]
        if config.strongest_decay is None:
            log_decay = -rate * jax.nn.softplus(steps)
        else:
            log_decay = -config.strongest_decay * jax.nn.sigmoid(rate * steps)
        taps = self._by_head(*(conv[...][:, 0].T for conv in (self.q_conv, self.k_conv, self.v_conv)))
        values, state = self._delta_rule(qkv, taps, log_decay, jax.nn.sigmoid(b), context, state)
        gate = self.gate(for_gate[0].astype(x.dtype) if for_gate else x).astype(jnp.float32)
        gated = self.norm(values).reshape(gate.shape) * jax.nn.sigmoid(gate)
        return Mixed(self.out(gated.astype(x.dtype)), state)


class Mamba2(_LinearAttention):
    """A Mamba-2 layer. `project` gives the output's gate, the values, the keys, the queries and each head's step."""

    def __init__(self, config: Mamba2Config, model: ModelConfig, maker: WeightMaker) -> None:
        super().__init__(config, maker)
        self.config, hidden, heads = config, model.hidden_size, config.num_heads
        values = heads * config.value_dim
        channels = values + 2 * config.num_key_heads * config.key_dim
        self.project = self._wide(hidden, values + channels + heads, maker, bias=config.bias)
        self.conv = self._conv_weight(channels, maker)
        self.conv_bias = maker.vector((channels,), (None,)) if config.conv_bias else None
        self.log_rate = self._log_rates(maker)
        self.step_bias = maker.vector((heads,), (None,), exact=True, draw="step_biases")
        self.skip = maker.vector((heads,), (None,), fill=1, exact=True)
        self.norm = RMSNorm(values, model.norm_eps, maker)
        self.out = Linear(values, hidden, maker, split="in", bias=config.bias)

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context, state: State) -> Mixed:
        config, width = self.config, self.config.num_heads * self.config.value_dim
        gate, channels, steps = jnp.split(self.project(x), [width, width + len(self.conv[...])], axis=-1)
        steps = jax.nn.softplus(steps + self.step_bias[...])[..., None]
        bias = 0 if self.conv_bias is None else self._arranged(self.conv_bias[...][None])
        taps = self._arranged(self.conv[...][:, 0].T)
        (q, k, v), state = self._convolved(self._arranged(channels), taps, context, state, bias)
        log_decay = -jnp.exp(self.log_rate[...])[:, None] * steps
        tokens = DeltaInputs(q.astype(x.dtype), k.astype(x.dtype), (v * steps).astype(x.dtype), log_decay, None)
        values, state = self._through_rule(tokens, context, state)
        gated = (values + self.skip[...][:, None] * v).reshape(gate.shape) * jax.nn.silu(gate.astype(jnp.float32))
        groups = config.num_key_heads, -1  # Each is normed by itself.
        normed = rms_norm(gated.reshape(len(x), *groups), self.norm.scale.reshape(groups), self.norm.eps)
        return Mixed(self.out(normed.astype(x.dtype).reshape(len(x), -1)), state)

    def _arranged(self, channels: Float[Array, "rows channels"]) -> Float[Array, "rows heads lanes"]:
        size = self.config.num_key_heads * self.config.key_dim
        v, k, q = jnp.split(channels, [channels.shape[1] - 2 * size, channels.shape[1] - size], axis=-1)
        return self._by_head(q, k, v)
