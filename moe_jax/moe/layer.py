"""`MoE`: the Flax module."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.dense import project
from moe_jax.kernels.grouped_matmul import LowRank
from moe_jax.kernels.pairing import repeats
from moe_jax.moe import checks
from moe_jax.moe.config import MoEConfig, routing_rule
from moe_jax.moe.exchange import RoutedTokens
from moe_jax.moe.exchange_choice import Load, choose
from moe_jax.moe.experts import Experts, Gated, GatedMLP, projections, run_experts, run_mlp
from moe_jax.moe.replicas import (
    Tables,
    first_placement,
    has_spare_slots,
    make_tables,
    split_rule,
    tied,
    to_slots,
    whole_slots,
)
from moe_jax.moe.routing import (
    Router,
    Routing,
    by_rule,
    by_unknown_rule,
    takes_routes,
    warn_if_it_cannot_learn,
    zero_padding_for_gradients,
)
from moe_jax.moe.runtime import DEFAULT_MAX_NUM_TOKENS, DEFAULT_RUNTIME, Runtime, as_dtype, map_rounds, plan_chunks
from moe_jax.moe.weights import (
    DEFAULT_KERNEL_INIT,
    ShapesOnly,
    WeightMaker,
    slot_variables,
    specs_in_use,
    summary,
    values_of,
)
from moe_jax.quant.packed import Packed
from moe_jax.sharding import Layout
from moe_jax.sharding.layout import as_layout
from moe_jax.sharding.partition import leading_spec


class MoEAux(NamedTuple):
    """The routing of one call. Padding has ids of -1 and weights of 0, and is not counted."""

    ids: Int[Array, "... k"]
    weights: Float[Array, "... k"]
    logits: Float[Array, "... experts"] | None
    probs: Float[Array, "... experts"] | None
    counts: Int[Array, " experts"]  # The tokens that each expert got.
    rank_counts: Int[Array, " ep"]  # The (token, expert) pairs that each expert-parallel rank computed.


class ModelAux(MoEAux):
    """A whole model's `MoEAux`. Per-token fields are `[..., moe_layers, n]`, where `nnx.scan` puts layers first."""

    __slots__ = ()


class LayerWeights(NamedTuple):
    """All of a layer's weights but the router's, and its placement tables, as variables, arrays or specs."""

    experts: Gated
    adapters: list[LowRank]
    shared: Gated | None
    shared_gate: Any
    tables: Any


class MoE(nnx.Module):
    """A dropless mixture-of-experts layer of gated MLPs (SwiGLU by default), on one device or on a mesh.

    Args:
        config: Sizes and routing.
        layout: A `Layout` or its name. One device by default.
        router: A module of your own, called as `router(x, mask=mask)` with `[tokens, hidden]` and `[tokens]` arrays,
            that returns a `Routing`. If it has a `routed_experts` keyword, ids to replay are passed to it.
        dtype: The compute type. By default, the wider of the input's and the parameters'.
        param_dtype: The parameters' type. By default `dtype`, or else float32.
        kernel_init: Draws each `[in, out]` matrix.
        kernels: `auto`, `xla`, `native`, `triton`, `tokamax`, `mosaic`, `interpret` for GPU kernels on a CPU, or
            `unsorted` for `jax.jvp` and second derivatives. `auto,router=xla` makes an exception of one operation.
        exchange: The dispatch and combine: `all_to_all`, `allgather`, or `auto` for whichever is cheaper in each step.
        moe_max_num_tokens: The most token rows that a rank receives in one chunk. Larger batches run in chunks.
        num_slots: Places for experts over all `ep` ranks. Spare ones hold replicas; see `moe_jax.balance`.
        replica_split: How an expert's tokens go to its replicas. `level` evens out the ranks from each step's counts,
            `whole` gives each expert to one replica and evens out the experts that ranks read, and `even` takes the
            replicas in turn. `auto` is `whole` for small steps, and otherwise `level`.
        activations: `fp8` rounds the experts' inputs to FP8. By default they keep the compute type.
        runtime: The `Runtime` of another layer or model, in place of the options that it holds, such as `layout`.
    """

    def __init__(
        self,
        config: MoEConfig,
        *,
        rngs: nnx.Rngs,
        layout: Layout | str | None = None,
        router: Callable[..., Routing] | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        kernel_init: Initializer = DEFAULT_KERNEL_INIT,
        kernels: str = "auto",
        exchange: str = "auto",
        moe_max_num_tokens: int = DEFAULT_MAX_NUM_TOKENS,
        num_slots: int | None = None,
        replica_split: str = "auto",
        activations: str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        compute = None if dtype is None else as_dtype("dtype", dtype)
        stored = as_dtype("param_dtype", next(d for d in (param_dtype, dtype, jnp.float32) if d is not None))
        own = Runtime(
            as_layout(layout), compute, stored, kernels, exchange, moe_max_num_tokens, replica_split, activations
        )
        if runtime is not None and own != DEFAULT_RUNTIME:
            raise MoEJaxError("A runtime holds the layout, the types and the other options. Give it, or give those.")
        self.config, self.runtime = config, runtime or own
        layout = self.runtime.layout
        checks.check_layout(config, layout)
        placed = first_placement(config.num_experts, layout.ep, num_slots)
        if not isinstance(rngs, ShapesOnly):
            self.runtime.check_devices()
            if router is None:
                warn_if_it_cannot_learn(config)
        maker = WeightMaker(self.runtime, rngs, kernel_init)
        self.experts = Experts(config, np.arange(config.num_experts) if placed is None else placed, maker)
        tables = None if placed is None else make_tables(placed, config.num_experts, layout.ep)
        self.slots = None if tables is None else slot_variables(maker.on_devices(tables))
        shared = config.shared_intermediate_size
        self.shared_experts = GatedMLP(config.hidden_size, shared, maker) if shared else None
        self.router = Router(config, maker) if router is None else checks.as_router(router)
        self.shared_gate = maker.matrix((1, config.hidden_size), (None, "stored")) if config.shared_gate else None

    @property
    def layout(self) -> Layout:
        return self.runtime.layout

    def __nnx_repr__(self) -> Iterator[Any]:
        return summary(self, config=self.config, slots=len(self.experts.gate.get_value()), layout=str(self.layout))

    def __call__(
        self,
        x: Float[ArrayLike, "... hidden"],
        *,
        mask: Bool[ArrayLike, "..."] | None = None,
        routed_experts: Int[ArrayLike, "... k"] | None = None,
        return_aux: bool = False,
    ) -> Any:
        """The layer's output, shaped like `x`; with `return_aux`, also a `MoEAux`.

        Args:
            mask: False for padding, which may hold anything, is sent nowhere and comes back as zeros.
            routed_experts: Ids to use in place of the router's. Their weights are recomputed from its logits, and
                a disabled expert's id counts as -1.
        """
        x, mask, routed_experts = checks.as_inputs(self.config, x, mask, routed_experts)
        # The router runs in the caller's own trace, so one that draws random numbers or keeps state works as usual.
        built_in = type(self.router) is Router
        tokens, real = _flatten(self.runtime, not built_in, x, mask)
        if routed_experts is not None and takes_routes(self.router):
            given = routed_experts.reshape(len(tokens), self.config.top_k)
            routing, routed_experts = self.router(tokens, mask=real, routed_experts=given), None  # type: ignore[call-arg]
        else:
            routing = self.router(tokens, mask=real)
        checks.check_routing(self.config, routing, len(tokens), replaying=routed_experts is not None)
        shared = None if self.shared_experts is None else projections(self.shared_experts)
        tables = None if self.slots is None else Tables(**self.slots)
        variables = LayerWeights(projections(self.experts), self.experts.adapters(), shared, self.shared_gate, tables)
        y, aux, weights_unknown = _apply_layer(
            self.config, self.runtime, built_in, variables, x, real, routing, routed_experts
        )
        checks.check_replayed(weights_unknown)
        y = y if mask is None or checks.at_hand(mask) else checks.nan_unless_flags(y, mask)
        return (y, aux) if return_aux else y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _flatten(runtime: Runtime, zero_padding: bool, x: Array, mask: Array | None) -> tuple[Array, Array]:
    """The flat tokens and mask for the router. A custom router gets zeros for padding, which may hold NaN."""

    def run(x: Array, mask: Array | None) -> tuple[Array, Array]:
        tokens = x.reshape(-1, x.shape[-1])
        real = jnp.ones(len(tokens), bool) if mask is None else mask.reshape(-1).astype(bool)
        return jnp.where(real[:, None], tokens, 0) if zero_padding else tokens, real

    partition = runtime.partition
    even = x.size // x.shape[-1] % partition.size("tokens") == 0
    return partition.automatic(run, partition.spec("tokens" if even else None))(x, mask)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _apply_layer(
    config: MoEConfig,
    runtime: Runtime,
    built_in_router: bool,
    variables: LayerWeights,
    x: Array,
    real: Array,
    routing: Routing,
    replayed: Array | None,
) -> tuple[Array, MoEAux, Array | None]:
    """The output, what was routed, and whether any replayed ids could not be weighted."""
    partition = runtime.partition

    def run(variables: Any, x: Array, real: Array, routing: Routing, replayed: Array | None) -> tuple:
        weights_unknown = None
        if replayed is not None:
            ids = replayed.reshape(len(real), replayed.shape[-1])
            if built_in_router:
                routing = by_rule(routing, ids, routing_rule(config))
            else:
                routing, weights_unknown = by_unknown_rule(routing, ids, routing_rule(config), real)
        routes = ids, weights = routing.ids, routing.weights
        if not built_in_router or replayed is not None:
            ids = jnp.where(real[:, None], ids.astype(jnp.int32), -1)
            weights = jnp.where(ids >= 0, weights.astype(jnp.float32), 0)
            routes = _made_safe(ids, weights, config.num_experts)

        dtype = jnp.promote_types(x.dtype, runtime.param_dtype) if runtime.dtype is None else runtime.dtype
        rows, tokens = x.reshape(-1, x.shape[-1]), partition.spec("tokens")
        local = functools.partial(apply_on_rank, config, runtime, dtype)
        y, slots = partition.per_rank(local, (specs_in_use(variables, partition), *[tokens] * 4), tokens)(
            values_of(variables), *map(partition.pad_tokens, (rows, real, routes[0], routes[1]), (0, 0, -1, 0))
        )

        with jax.named_scope("count"):
            counts = (routes[0][:, :, None] == jnp.arange(config.num_experts)).sum((0, 1), dtype=jnp.int32)
            held = len(variables.experts.gate.weight.get_value()) // runtime.layout.ep
            places = slots[:, :, None] - held * jnp.arange(runtime.layout.ep)
            rank_counts = ((places >= 0) & (places < held)).sum((0, 1), dtype=jnp.int32)
        by_token = (y[: len(rows)], ids, weights, routing.logits, routing.probs)
        y, *fields = jax.tree.map(lambda field: field.reshape(*x.shape[:-1], field.shape[-1]), by_token)
        return y, MoEAux._make([*fields, counts, rank_counts]), weights_unknown

    specs = MoEAux._make([leading_spec(x, x.ndim - 1)] * 4 + [partition.spec()] * 2)
    out_specs = leading_spec(x, x.ndim), specs, partition.spec()
    return partition.automatic(run, out_specs)(variables, x, real, routing, replayed)


def _made_safe(ids: Array, weights: Array, num_experts: int) -> tuple[Array, Array]:
    """Custom or replayed routes, with each token's ids made distinct and in range, as the buffers' sizes assume.

    A repeated id's weights are added. A traced id out of range cannot raise, so it makes its token's output NaN.
    """
    invalid = (ids < -1) | (ids >= num_experts)
    ids, weights = jnp.where(invalid, 0, ids), jnp.where(invalid, jnp.nan, weights)
    merged = jnp.where(ids[:, :, None] == ids[:, None, :], weights[:, None, :], 0).sum(-1)
    return jnp.where(repeats(ids), -1, ids), merged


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
        gathered, _ = exchange.dispatch(RoutedTokens(x.astype(dtype), ids, weights))
        all_slots = whole_slots(gathered.ids, tables, runtime.kernels)
        routed = exchange.combine(compute(gathered.x, all_slots, gathered.weights), None)
        return finish(routed, x, real), lax.dynamic_slice_in_dim(all_slots, partition.rank("senders") * len(x), len(x))

    def one_round(x: Array, real: Array, slots: Array, weights: Array) -> Array:
        routed = exchange.run(compute, RoutedTokens(x.astype(dtype), slots, weights), in_two=chunks.together == 2)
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


type Path = tuple[Any, ...]


def moe_layers(model: nnx.Module, *, allow_stacked: bool = False) -> list[tuple[Path, MoE]]:
    """Every `MoE` in a module, which may itself be one, in the order of their paths."""
    modules = nnx.iter_modules(model) if isinstance(model, nnx.Module) else []
    if not (found := [(path, module) for path, module in modules if isinstance(module, MoE)]):
        raise MoEJaxError(f"There is no MoE layer in this {type(model).__name__}.")
    if not allow_stacked and any(len(layer.experts.gate.get_value().shape) != 3 for _, layer in found):
        raise MoEJaxError(
            "These MoE layers are stacked along a first axis. Balancing, tuning and add_lora need each as a module of "
            "its own, as in an nnx.List."
        )
    return sorted(found, key=lambda pair: [(isinstance(key, str), key) for key in pair[0]])


def slots_of(layer: MoE) -> np.ndarray:
    if layer.slots is None:
        return np.arange(layer.config.num_experts)
    return np.asarray(layer.slots["slot_to_expert"].get_value())


def disabled_experts(layer: MoE) -> list[int]:
    """What `layer.router.disable_experts` was last given, in order. A caller's own router has none."""
    if not isinstance(layer.router, Router):
        return []
    flags = np.asarray(layer.router.disabled.get_value())
    return np.flatnonzero(flags.reshape(-1, flags.shape[-1])[0]).tolist()  # Stacked layers all have the same.
