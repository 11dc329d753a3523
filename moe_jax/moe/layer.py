"""`MoE`, the Flax module, and `_forward`, which takes tokens through it from routing to combining."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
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
from moe_jax.kernels.grouped_matmul import LowRank
from moe_jax.kernels.router import OFF
from moe_jax.moe import checks, exchange_choice, lending_choice, replicas
from moe_jax.moe.adapted import with_adapter
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.exchange import RoutedTokens
from moe_jax.moe.experts import (
    DenseParts,
    Experts,
    Gated,
    GatedMLP,
    LatentSpace,
    add_other_parts,
    projections,
    routed_input,
    run_experts,
)
from moe_jax.moe.lending import run_balanced
from moe_jax.moe.routing import Router, Routing, count_choices, routes_to_take, warn_if_it_cannot_learn, widened
from moe_jax.moe.runtime import (
    DEFAULT_MAX_NUM_TOKENS,
    DEFAULT_RUNTIME,
    Runtime,
    as_dtype,
    map_rounds,
    plan_chunks,
    scan_chunks,
)
from moe_jax.moe.weights import DEFAULT_KERNEL_INIT, ShapesOnly, WeightMaker, specs_in_use, summary, values_of
from moe_jax.quant.packed import Storage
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

    @classmethod
    def of(cls, layers: Sequence[MoEAux]) -> "ModelAux":
        """From each layer's, for flat tokens. Where a user's router makes more choices, the others' are padded."""

        def stacked(fields: tuple[Any, ...], fill: float) -> Array | None:
            if any(field is None for field in fields):
                return None
            return jnp.stack([widened(field, max(one.shape[1] for one in fields), fill) for field in fields], 1)

        *by_token, counts, rank_counts = zip(*layers, strict=True)
        return cls._make([*map(stacked, by_token, (-1, 0, OFF, 0)), jnp.stack(counts), jnp.stack(rank_counts)])


class _LayerWeights(NamedTuple):
    """All of a layer's weights but the router's, and its placement tables, as variables, arrays or specs."""

    experts: Gated
    adapters: list[LowRank | None]
    dense: DenseParts
    tables: replicas.Tables | None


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
        exchange: The dispatch and combine: `all_to_all`, `allgather`, `balanced` to lend experts until a machine's
            ranks have equal work, or `auto` for whichever is cheapest in each step.
        moe_max_num_tokens: The most token rows that a rank receives in one chunk. Larger batches run in chunks.
            `balanced` counts a row for each of a token's experts, and allows twice as many.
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
        placed = replicas.first_placement(config.num_experts, layout.ep, num_slots)
        if not isinstance(rngs, ShapesOnly):
            self.runtime.check_devices()
            if router is None:
                warn_if_it_cannot_learn(config)
        maker = WeightMaker(self.runtime, rngs, kernel_init)
        self.experts = Experts(config, np.arange(config.num_experts) if placed is None else placed, maker)
        tables = None if placed is None else replicas.make_tables(placed, config.num_experts, layout.ep)
        self.slots = None if tables is None else replicas.slot_variables(maker.on_devices(tables))
        shared = config.shared_intermediate_size
        self.shared_experts = GatedMLP(config.hidden_size, shared, config.activation, maker) if shared else None
        self.router = Router(config, maker) if router is None else router
        if isinstance(router, type) or not callable(self.router):
            raise MoEJaxError(f"router must be a module instance, called as router(x, mask=mask), not {router!r}.")
        self.shared_gate = maker.matrix((1, config.hidden_size), (None, "stored")) if config.shared_gate else None
        self.latent = LatentSpace(config, maker) if config.latent_size else None

    @property
    def layout(self) -> Layout:
        return self.runtime.layout

    def dense_parts(self) -> DenseParts:
        shared = None if self.shared_experts is None else projections(self.shared_experts)
        latent = () if self.latent is None else self.latent.parts()
        return DenseParts(shared, with_adapter(self, "shared_gate"), *latent)

    def check_resident(self) -> None:
        """Refuse a layer whose experts are not all in memory, as those of an engine with an expert cache are not."""

    def __repr__(self) -> str:
        return summary(self, config=self.config, slots=len(self.experts.up.get_value()), layout=self.layout)

    __str__ = __repr__

    def __call__(
        self,
        x: Float[ArrayLike, "... hidden"],
        *,
        mask: Bool[ArrayLike, "..."] | None = None,
        routed_experts: Int[ArrayLike, "... k"] | None = None,
        router_input: Float[ArrayLike, "... hidden"] | None = None,
        return_aux: bool = False,
    ) -> Any:
        """The layer's output, shaped like `x`; with `return_aux`, also a `MoEAux`.

        Args:
            mask: False for padding, which may hold anything, is sent nowhere and comes back as zeros.
            routed_experts: Ids to use in place of the router's. Their weights are recomputed from its logits, and
                a disabled expert's id counts as -1.
            router_input: What the router sees in place of `x`.
        """
        config, built_in = self.config, type(self.router) is Router
        x = checks.as_tokens(config, "x", x)
        mask = None if mask is None else checks.as_mask(mask, x.shape[:-1])
        if router_input is not None:
            checks.check_shape(
                "router_input", router_input := checks.as_tokens(config, "router_input", router_input), x.shape
            )
        if routed_experts is not None:
            routed_experts = checks.as_array("routed_experts", routed_experts)
            checks.check_replay(routed_experts, config, x.shape[:-1], built_in=built_in)
            routed_experts = routed_experts.astype(jnp.int32)
        tokens, real = _flatten(self.runtime, not built_in, x if router_input is None else router_input, mask)
        router: Any = self.router
        if not built_in:  # It runs in the caller's own trace, so it may draw random numbers or keep state.
            given = {}
            if routed_experts is not None and "routed_experts" in inspect.signature(router).parameters:
                given, routed_experts = {"routed_experts": routed_experts.reshape(len(tokens), -1)}, None
            router = router(tokens, mask=real, **given)
            checks.check_routing(config, router, len(tokens), replaying=routed_experts is not None)
            if routed_experts is not None:
                checks.check_ids("routed_experts", routed_experts, -1, count_choices(config, router))
        tables = None if self.slots is None else replicas.Tables(**self.slots)
        variables = _LayerWeights(projections(self.experts), self.experts.adapters(), self.dense_parts(), tables)
        y, aux, weights_unknown = _run(config, self.runtime, x, variables, router, real, routed_experts, router_input)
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(config: MoEConfig, runtime: Runtime, x: Array, *args: Any) -> tuple[Array, MoEAux, Array | None]:
    """`_forward`, compiled. On a mesh with Explicit axes, its results are sharded as `x` is."""
    partition = runtime.partition
    specs = MoEAux._make([leading_spec(x, x.ndim - 1)] * 4 + [partition.spec()] * 2)
    out_specs = leading_spec(x, x.ndim), specs, partition.spec()
    return partition.automatic(functools.partial(_forward, config, runtime), out_specs)(x, *args)


def _forward(
    config: MoEConfig,
    runtime: Runtime,
    x: Float[Array, "... hidden"],
    variables: _LayerWeights,
    router: Router | Routing,
    real: Bool[Array, " tokens"],
    replayed: Int[Array, "... k"] | None,
    router_input: Float[Array, "... hidden"] | None,
) -> tuple[Array, MoEAux, Array | None]:
    """The layer's output, what was routed, and whether any replayed ids could not be weighted.

    `router` is the built-in router, or what a user's router has returned.
    """
    partition, rows = runtime.partition, x.reshape(-1, x.shape[-1])
    dtype = jnp.promote_types(x.dtype, runtime.param_dtype) if runtime.dtype is None else runtime.dtype
    num_slots, ep = len(variables.experts.up.weight.get_value()), runtime.layout.ep

    # 1. Route: each token gets `top_k` expert ids, and their weights.
    built_in = router if isinstance(router, Router) else None
    seen = rows if router_input is None else router_input.reshape(rows.shape)
    routing = router(seen, mask=real) if isinstance(router, Router) else router
    checks.check_routing(config, routing, len(rows), replaying=replayed is not None)
    routes = routes_to_take(config, routing, replayed, real, built_in)

    def on_rank(runtime: Runtime, own: _LayerWeights, x: Array, real: Array, ids: Array, weights: Array) -> tuple:
        """One rank's tokens through its `own` share of the weights. Returns their outputs, and some `rank_counts`."""
        tables, bits = own.tables, Storage.of(own.experts.up.weight).bits
        step = lending_choice.Step.of(config, runtime, len(x), num_slots, bits, dtype)
        step = step._replace(load=step.load._replace(top_k=min(ids.shape[1], num_slots)))
        adapters, experts = replicas.tie_gradients((own.adapters, own.experts), tables, partition)

        def to_send(x: Array, real: Array, slots: Array, weights: Array) -> RoutedTokens:
            return RoutedTokens(routed_input(x.astype(dtype), real, own.dense, runtime), slots, weights)

        def finish(y: Array, x: Array, real: Array) -> Array:
            return add_other_parts(y, x.astype(dtype), real, own.dense, config, runtime)

        if lending := lending_choice.choose(runtime, step):  # `run_balanced` takes the place of stages 3 to 5.

            def with_loans(rows: Array, x: Array, real: Array, slots: Array, weights: Array) -> tuple[Array, Array]:
                y, more = run_balanced(lending, (experts, adapters), config, runtime, to_send(x, real, slots, weights))
                return rows + more, finish(y, x, real)

            slots = ids if tables is None else replicas.to_slots(ids, tables, runtime)
            chunks = lending_choice.plan_lending_chunks(runtime, step.load)
            run = with_loans if chunks.rounds == 1 else jax.checkpoint(with_loans)  # Or every chunk's rows are kept.
            rows, y = scan_chunks(run, chunks, jnp.int32(0), x, real, slots, weights)
            is_own = (jnp.arange(ep) == partition.rank("experts")) & (partition.rank("expert_width") == 0)
            return y, (rows * is_own)[None]

        chunks = plan_chunks(len(x), runtime)
        exchange = exchange_choice.choose(runtime, step.load._replace(tokens=chunks.tokens))
        # An all-to-all returns only the rows that it brought, and each of those has an expert here.
        compute = functools.partial(
            run_experts, experts, adapters, config, runtime, dtype=dtype, skip_unrouted=exchange.peers is not None
        )

        def in_a_round(x: Array, real: Array, slots: Array, weights: Array) -> Array:
            y = exchange.run(compute, to_send(x, real, slots, weights), in_two=chunks.together == 2)
            return finish(y, x, real)

        # 2. Place: each expert id becomes a slot. After a gather of the whole step, every rank knows every route, so
        # picking whole replicas then saves a collective.
        gathers_all = exchange.peers is None and chunks.tokens == len(x)
        place_later = gathers_all and replicas.picks_whole(tables, runtime, *ids.shape)
        slots = ids if tables is None or place_later else replicas.to_slots(ids, tables, runtime)
        if chunks.tokens < len(x):  # A large step takes stages 3 to 5 a chunk at a time.
            return map_rounds(in_a_round, chunks, x, real, slots, weights), count_by_rank(slots, num_slots, ep)[None]

        # 3. Dispatch: tokens go to the ranks that hold their slots.
        received, receipt = exchange.dispatch(to_send(x, real, slots, weights))
        if tables is not None and place_later:
            received = received._replace(ids=replicas.whole_slots(received.ids, tables, runtime.kernels))
            slots = lax.dynamic_slice_in_dim(received.ids, partition.rank("senders") * len(x), len(x))

        # 4. Experts: this rank's part of each received token's weighted sum.
        y = compute(*received)

        # 5. Combine: the parts go back to each token's rank, where they and the shared experts' are added.
        return finish(exchange.combine(y, receipt), x, real), count_by_rank(slots, num_slots, ep)[None]

    tokens = partition.spec("tokens")
    specs = specs_in_use(variables, partition), tokens, tokens, tokens, tokens
    padded = map(partition.pad_tokens, (rows, real, routes.ids, routes.weights), (0, 0, -1, 0))
    y, by_rank = partition.per_rank(_straight_through(on_rank, runtime), specs, tokens)(values_of(variables), *padded)
    y = y[: len(rows)]
    if routes.kept_share is not None:  # Zero-computation experts return their input.
        y += (routes.kept_share * jnp.where(real[:, None], rows, 0)).astype(y.dtype)

    with jax.named_scope("count"):
        counts = replicas.count_tokens(routes.ids, config.num_experts), by_rank.sum(0, dtype=jnp.int32)
    y, *fields = jax.tree.map(lambda field: field.reshape(*x.shape[:-1], field.shape[-1]), (y, *routes.reported))
    return y, MoEAux._make([*fields, *counts]), routes.weights_unknown


def _straight_through(on_rank: Callable[..., tuple], runtime: Runtime) -> Callable[..., tuple]:
    """`on_rank` with its runtime. Rounding to FP8 has no useful gradient, so the unrounded layer's gradient is used."""
    if runtime.activations is None:
        return functools.partial(on_rank, runtime)
    rounded = jax.custom_vjp(functools.partial(on_rank, runtime))
    unrounded = functools.partial(on_rank, dataclasses.replace(runtime, activations=None))
    rounded.defvjp(lambda *args: (rounded(*args), args), lambda args, grads: jax.vjp(unrounded, *args)[1](grads))
    return rounded


@jax.named_scope("count")
def count_by_rank(slots: Int[Array, "tokens k"], num_slots: int, ep: int) -> Int[Array, " ep"]:
    """The (token, expert) pairs that each expert-parallel rank holds the slot of."""
    return replicas.count_tokens(slots // (num_slots // ep), ep)


def step_of(layer: MoE, tokens: int) -> lending_choice.Step:
    """The size of a layer's step with so many tokens on each rank."""
    runtime, up = layer.runtime, layer.experts.up.get_value()
    dtype = runtime.param_dtype if runtime.dtype is None else runtime.dtype
    return lending_choice.Step.of(layer.config, runtime, tokens, up.shape[0], Storage.of(up).bits, dtype)


type Path = tuple[Any, ...]


def moe_layers(model: nnx.Module, *, allow_stacked: bool = False) -> list[tuple[Path, MoE]]:
    """Every `MoE` in a module, which may itself be one, with its path. They are in the order of those paths."""
    modules = nnx.iter_modules(model) if isinstance(model, nnx.Module) else []
    if not (found := [(path, module) for path, module in modules if isinstance(module, MoE)]):
        raise MoEJaxError(f"There is no MoE layer in this {type(model).__name__}.")
    found[0][1].check_resident()
    if not allow_stacked and any(len(layer.experts.up.get_value().shape) != 3 for _, layer in found):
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
