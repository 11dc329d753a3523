"""What one rank does with its routed tokens: pick replicas, dispatch, compute, combine, and add the shared expert."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.dense import project
from moe_jax.kernels.grouped_matmul import LowRank
from moe_jax.moe.chunking import map_rounds, plan_chunks
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.exchange import Tokens
from moe_jax.moe.exchange_choice import choose
from moe_jax.moe.exchange_costs import Load
from moe_jax.moe.experts import Gated, run_experts, run_mlp
from moe_jax.moe.padding import zero_padding_for_gradients
from moe_jax.moe.replicas import has_spare_slots, split_rule, tied, to_slots, whole_slots
from moe_jax.moe.runtime import Runtime
from moe_jax.quant.packed import Packed


class LayerWeights(NamedTuple):
    """All of a layer's weights but the router's, and its placement tables, as variables, arrays or specs."""

    experts: Gated
    adapters: list[LowRank]
    shared: Gated | None
    shared_gate: Any
    tables: Any


def apply_on_rank(
    config: MoEConfig,
    runtime: Runtime,
    dtype: jnp.dtype,
    parameters: LayerWeights,
    x: Float[Array, "tokens hidden"],
    real: Bool[Array, " tokens"],
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
) -> tuple[Float[Array, "tokens hidden"], Int[Array, "tokens k"]]:
    """This rank's tokens through the layer, and the slots that they went to. For use under `shard_map`."""
    apply = _apply if runtime.activations is None else _apply_rounded
    return apply(config, runtime, dtype, parameters, x, real, ids, weights)


def _apply(
    config: MoEConfig,
    runtime: Runtime,
    dtype: jnp.dtype,
    parameters: LayerWeights,
    x: Array,
    real: Array,
    ids: Array,
    weights: Array,
) -> tuple[Array, Array]:
    experts, adapters, shared, shared_gate, tables = parameters
    partition, replicated = runtime.partition, tables is not None and has_spare_slots(tables)
    if replicated:
        tie = functools.partial(tied, partition, tables)
        adapters = jax.tree.map(tie, adapters)
        experts = jax.tree.map(
            lambda x: x if isinstance(x, Packed) else tie(x), experts, is_leaf=lambda x: isinstance(x, Packed)
        )
    chunks, num_slots = plan_chunks(len(x), runtime), len(experts.gate.weight) * runtime.layout.ep
    exchange = choose(runtime, Load.of(config, chunks.tokens, num_slots, dtype, runtime.activations))
    # An all-to-all returns only the rows that it brought, and each of those has an expert here.
    compute = functools.partial(
        run_experts, experts, adapters, config, runtime, dtype=dtype, skip_unrouted=exchange.peers is not None
    )

    def finish(routed: Array, x: Array, real: Array) -> Array:
        if shared is not None:
            with jax.named_scope("shared_experts"):
                rows = zero_padding_for_gradients(x.astype(dtype), real)
                y = run_mlp(shared, config.activation, runtime, rows)
                if shared_gate is not None:
                    y = (y * jax.nn.sigmoid(project(rows, shared_gate, matvec=True))).astype(y.dtype)
                routed += jnp.where(real[:, None], y, 0)
        with jax.named_scope("sum_parts"):
            return lax.psum(routed, partition.axes("dense"))  # Ranks that share tokens each hold a part.

    gathers_whole_step = exchange.peers is None and chunks.tokens == len(x)
    if replicated and gathers_whole_step and split_rule(runtime, len(x), config.top_k, num_slots) == "whole":
        # After the gather every rank knows every route, so picking replicas there takes no collective of its own.
        gathered, _ = exchange.dispatch(Tokens(x.astype(dtype), ids, weights))
        all_slots = whole_slots(gathered.ids, tables, runtime.kernels)
        routed = exchange.combine(compute(gathered.x, all_slots, gathered.weights), None)
        return finish(routed, x, real), lax.dynamic_slice_in_dim(all_slots, partition.rank("senders") * len(x), len(x))

    def one_round(x: Array, real: Array, slots: Array, weights: Array) -> Array:
        routed = exchange.run(compute, Tokens(x.astype(dtype), slots, weights), in_two=chunks.together == 2)
        return finish(routed, x, real)

    slots = ids if tables is None else to_slots(ids, tables, runtime)
    return map_rounds(one_round, chunks, x, real, slots, weights), slots


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _apply_rounded(config: MoEConfig, runtime: Runtime, dtype: jnp.dtype, *args: Any) -> tuple[Array, Array]:
    """The layer with FP8 activations. Rounding has no useful gradient, so the unrounded layer's gradient is used."""
    return _apply(config, runtime, dtype, *args)


def _unrounded_gradient(config: MoEConfig, runtime: Runtime, dtype: jnp.dtype, args: tuple, grads: tuple) -> tuple:
    unrounded = functools.partial(_apply, config, dataclasses.replace(runtime, activations=None), dtype)
    return jax.vjp(unrounded, *args)[1](grads)


_apply_rounded.defvjp(
    lambda config, runtime, dtype, *args: (_apply_rounded(config, runtime, dtype, *args), args), _unrounded_gradient
)
