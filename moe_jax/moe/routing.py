"""The built-in router, what any router returns, and how replayed expert ids are weighted."""

import functools
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.kernels import router as kernel
from moe_jax.kernels.pairing import repeats
from moe_jax.kernels.router import OFF, Rule, weigh
from moe_jax.moe.adapted import base_of, product, with_adapter
from moe_jax.moe.config import MoEConfig, routing_rule
from moe_jax.moe.replicas import Table
from moe_jax.moe.runtime import Runtime, map_rounds, plan_chunks
from moe_jax.moe.weights import WeightMaker, specs_in_use, values_of
from moe_jax.sharding import hosts
from moe_jax.sharding.partition import leading_spec


class Routing(NamedTuple):
    """A router's choices. An id of -1 leaves that choice unrouted. Replaying routes needs `logits`.

    `k` need not be the config's `top_k`, and `logits` may be wider than the layer's experts. The further ids are then
    zero-computation experts, which are sent nowhere, and return their input.
    """

    ids: Int[Array, "tokens k"]
    weights: Float[Array, "tokens k"]
    logits: Float[Array, "tokens experts"] | None = None
    probs: Float[Array, "tokens experts"] | None = None


class SelectionBias(nnx.Variable):
    """A per-expert bias that affects only which experts are chosen. It has no gradient, so it is not a `Param`."""


class Router(nnx.Module):
    """The built-in router: a linear map to float32 logits, then the top-k routing that the config describes."""

    def __init__(self, config: MoEConfig, maker: WeightMaker) -> None:
        self.rule, self.runtime = routing_rule(config), maker.runtime
        experts = config.num_experts
        self.weight = maker.matrix((experts, config.hidden_size), (None, "stored"))
        self.bias = maker.vector((experts,), (None,), draw="normal") if config.router_bias else None
        selects = config.selection_bias
        self.selection_bias = maker.vector((experts,), (None,), exact=True, holder=SelectionBias) if selects else None
        self.expert_scales = maker.vector((experts,), (None,), fill=1) if config.expert_scales else None
        # 1 for each disabled expert. The flags are floats so that `jax.grad` accepts a whole layer.
        self.disabled = Table(maker.on_devices(np.zeros(experts, np.float32)), dims=())

    def disable_experts(self, experts: Iterable[int]) -> None:
        """Route around these experts, and no others, from now on. An empty list restores all. Nothing recompiles."""
        if not isinstance(experts, Iterable):
            raise MoEJaxError(f"disable_experts takes a list of ids, such as [3], not {experts!r}.")
        flags = np.zeros(self.disabled.shape[-1], np.float32)
        for expert in experts:
            if isinstance(expert, bool) or not isinstance(expert, Integral) or not 0 <= int(expert) < len(flags):
                raise MoEJaxError(f"There is no expert {expert!r}. Ids are from 0 to {len(flags) - 1}.")
            flags[expert] = 1
        if len(flags) - flags.sum() < self.rule.top_k:
            raise MoEJaxError(f"At least top_k = {self.rule.top_k} of the {len(flags)} experts must stay on.")
        if self.rule.grouped:
            self._check_groups(flags == 0)
        flags = np.broadcast_to(flags, self.disabled.shape).copy()  # Stacked layers have a row each.
        self.disabled.set_value(hosts.put(flags, self.runtime.partition.sharding()))

    def _check_groups(self, on: np.ndarray) -> None:
        """Require `top_k` enabled experts in any groups that a token can choose. Empty groups are chosen last."""
        rule = self.rule
        counts = on.reshape(rule.num_groups, -1).sum(1)
        fewest = np.sort(counts[counts > 0])[: rule.top_k_groups].sum()
        if fewest < rule.top_k:
            raise MoEJaxError(
                f"The {rule.top_k_groups} group(s) that a token chooses could have only {fewest} expert(s) on, but "
                f"top_k = {rule.top_k}. Disable fewer in each group, or whole groups."
            )
        if self.selection_bias is not None and rule.sums_two(len(on) // rule.num_groups) and (counts == 1).any():
            raise MoEJaxError(
                f"Group {np.argmax(counts == 1)} would have one expert on, but a group is scored by the biased scores "
                "of its best two. Leave two on, or disable the whole group."
            )

    def __call__(self, x: Float[Array, "tokens hidden"], *, mask: Bool[Array, " tokens"] | None = None) -> Routing:
        """Rows where `mask` is false are never read: their ids are -1, and the rest of their routing is zero."""
        return _route(self, x, mask)


def warn_if_it_cannot_learn(config: MoEConfig) -> None:
    if config.top_k == 1 and config.renormalize and config.num_experts > 1:
        warnings.warn(
            "With top_k=1, renormalising makes every weight a constant, so the router gets no gradient from the "
            "output. Give MoEConfig renormalize=False to train it.",
            stacklevel=2,
        )


@jax.jit
@jax.named_scope("route")
def _route(router: Router, x: Array, mask: Array | None) -> Routing:
    partition = router.runtime.partition

    def run(variables: tuple, x: Array, mask: Array | None) -> Routing:
        tokens = partition.spec("tokens")
        local = functools.partial(_route_locally, router.rule, router.runtime)
        route = partition.per_rank(local, (specs_in_use(variables, partition), tokens, tokens), tokens)
        mask = jnp.ones(len(x), bool) if mask is None else mask.astype(bool)
        routing = route(values_of(variables), partition.pad_tokens(x), partition.pad_tokens(mask))
        return jax.tree.map(lambda field: field[: len(x)], routing)

    weight = with_adapter(router, "weight")
    variables = weight, router.bias, router.selection_bias, router.expert_scales, router.disabled
    return partition.automatic(run, leading_spec(x, 1))(variables, x, mask)


def _route_locally(rule: Rule, runtime: Runtime, parameters: tuple, x: Array, mask: Array) -> Routing:
    weight, bias, selection_bias, expert_scales, disabled = parameters
    # Products of 16-bit floats are exact in float32, so equal types need no widening.
    dtype = jnp.promote_types(x.dtype, base_of(weight).dtype)

    def multiply(x: Array, mask: Array) -> Array:
        return product(zero_padding_for_gradients(x, mask).astype(dtype), weight, runtime.kernels)

    logits = map_rounds(multiply, plan_chunks(len(x), runtime), x, mask)
    if bias is not None:
        logits += bias.astype(jnp.float32)
    ids, weights = kernel.route(logits, selection_bias, rule, runtime.kernels, kernel.LeftOut(disabled, mask))
    logits, weights = jnp.where(disabled > 0, OFF, logits), _scaled(weights, ids, expert_scales)
    probs = kernel.scores(logits, rule)
    return Routing(ids, weights, jnp.where(mask[:, None], logits, 0), jnp.where(mask[:, None], probs, 0))


def _scaled(weights: Float[Array, "tokens k"], ids: Array, scales: Float[Array, " experts"] | None) -> Array:
    if scales is None:
        return weights
    # The gradient of a gather would be a scatter-add, whose order varies.
    return weights * jnp.where(ids[..., None] == jnp.arange(len(scales)), scales.astype(jnp.float32), 0).sum(-1)


class RoutesTaken(NamedTuple):
    """What a layer does with a router's choices.

    Attributes:
        reported: For `MoEAux`.
        ids: The experts that compute, each at most once for a token, and -1s.
        kept_share: The sum of each token's weights for zero-computation experts, if there are any.
        weights_unknown: Whether any replayed ids have no known weight.
    """

    reported: Routing
    ids: Int[Array, "tokens k"]
    weights: Float[Array, "tokens k"]
    kept_share: Float[Array, "tokens 1"] | None = None
    weights_unknown: Bool[Array, ""] | None = None


def routes_to_take(
    config: MoEConfig, routing: Routing, replayed: Array | None, real: Bool[Array, " tokens"], router: Router | None
) -> RoutesTaken:
    """`router` is the one that gave `routing`, if that is the built-in one."""
    if router is not None and replayed is None:
        return RoutesTaken(routing, routing.ids, routing.weights)
    weights_unknown, kept_share, choices = None, None, count_choices(config, routing)
    if replayed is not None:
        ids = replayed.reshape(len(real), replayed.shape[-1])
        if router is not None:
            routing = _by_rule(routing, ids, routing_rule(config))
            scales = None if router.expert_scales is None else router.expert_scales[...]
            routing = routing._replace(weights=_scaled(routing.weights, routing.ids, scales))
        else:
            routing, weights_unknown = _by_unknown_rule(routing, ids, routing_rule(config), real)
    ids = jnp.where(real[:, None], routing.ids.astype(jnp.int32), -1)
    weights = jnp.where(ids >= 0, routing.weights.astype(jnp.float32), 0)
    routing = routing._replace(ids=ids, weights=weights)
    if choices > config.num_experts:
        is_free = (ids >= config.num_experts) & (ids < choices)
        kept_share = jnp.where(is_free, weights, 0).sum(1, keepdims=True)
        ids, weights = jnp.where(is_free, -1, ids), jnp.where(is_free, 0, weights)
    return RoutesTaken(routing, *_made_safe(ids, weights, config.num_experts), kept_share, weights_unknown)


def count_choices(config: MoEConfig, routing: Routing) -> int:
    """The experts that a router chooses among, with any zero-computation ones."""
    widths = [np.shape(scores)[-1:] for scores in (routing.logits, routing.probs) if scores is not None]
    return max((config.num_experts,), *widths or [()])[0]


def _made_safe(ids: Array, weights: Array, num_experts: int) -> tuple[Array, Array]:
    """Custom or replayed routes, with each token's ids made distinct and in range, as the buffers' sizes assume.

    A repeated id's weights are added. A traced id out of range cannot raise, so it makes its token's output NaN.
    """
    invalid = (ids < -1) | (ids >= num_experts)
    ids, weights = jnp.where(invalid, 0, ids), jnp.where(invalid, jnp.nan, weights)
    merged = jnp.where(ids[:, :, None] == ids[:, None, :], weights[:, None, :], 0).sum(-1)
    return jnp.where(repeats(ids), -1, ids), merged


def _by_rule(routing: Routing, ids: Int[Array, "tokens k"], rule: Rule) -> Routing:
    """The ids, weighted from the router's logits. One that names a disabled expert becomes -1."""
    assert routing.logits is not None
    disabled = jnp.take_along_axis(routing.logits, ids, 1, mode="fill", fill_value=0) <= OFF
    ids = jnp.where((ids >= 0) & disabled, -1, ids)
    return routing._replace(ids=ids, weights=weigh(routing.logits, ids, rule))


def _by_unknown_rule(
    routing: Routing, ids: Int[Array, "tokens k"], rule: Rule, real: Bool[Array, " tokens"]
) -> tuple[Routing, Bool[Array, ""]]:
    """`_by_rule` for a custom router. Also returns whether any token's weights are unknown, and so set to NaN.

    A token that is given the router's own choices, in any order, gets the router's own weights. Others follow `rule`,
    provided that it gives the weights that the router gave to its own choices.
    """
    k = max(ids.shape[1], routing.ids.shape[1])
    ids, routing = widened(ids, k, -1), Routing(widened(routing.ids, k, -1), widened(routing.weights, k), *routing[2:])
    own_weights = jnp.where(routing.ids >= 0, routing.weights, 0)
    same_choices = (jnp.sort(ids) == jnp.sort(routing.ids)).all(1, keepdims=True)
    places = jnp.take_along_axis(jnp.argsort(routing.ids), jnp.argsort(jnp.argsort(ids)), 1)
    reordered = jnp.take_along_axis(own_weights, places, 1)

    error = jnp.abs(_by_rule(routing, routing.ids, rule).weights - own_weights)
    rounding = 4 * float(jnp.finfo(jnp.result_type(own_weights, 1.0)).eps)
    has_other_rule = (real[:, None] & (error > max(rounding, 1e-4) * rule.scale)).any()

    ruled = _by_rule(routing, ids, rule)
    unknown = has_other_rule & ~same_choices & real[:, None] & (ruled.ids >= 0)
    weights = jnp.where(same_choices, reordered, jnp.where(unknown, jnp.nan, ruled.weights))
    return routing._replace(ids=jnp.where(same_choices, ids, ruled.ids), weights=weights), unknown.any()


def widened(x: Array, width: int, fill: float = 0) -> Array:
    """`x`, with `fill` in more places at the end of its last axis."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])], constant_values=fill)


@jax.custom_jvp
def zero_padding_for_gradients(x: Float[Array, "tokens d"], real: Bool[Array, " tokens"]) -> Float[Array, "tokens d"]:
    """`x`, with its padding rows zeroed only when differentiated.

    In the forward pass rows are independent and the caller masks its results. A weight's gradient sums over rows.
    """
    return x


@zero_padding_for_gradients.defjvp
def _zero_padding(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, real), (change, _) = primals, tangents
    return jnp.where(real[:, None], x, 0), jnp.where(real[:, None], change, 0)
