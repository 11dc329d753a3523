"""Weighting the expert ids that a caller gives in place of the router's."""

import inspect
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.router import OFF, Rule, weigh
from moe_jax.moe.routing import Routing


def takes_routes(router: Callable[..., Routing]) -> bool:
    """Whether a caller's router weights given ids itself."""
    return "routed_experts" in inspect.signature(router).parameters


def by_rule(routing: Routing, ids: Int[Array, "tokens k"], rule: Rule) -> Routing:
    """The ids, weighted from the router's logits. One that names a disabled expert becomes -1."""
    assert routing.logits is not None
    disabled = jnp.take_along_axis(routing.logits, ids, 1, mode="fill", fill_value=0) <= OFF
    ids = jnp.where((ids >= 0) & disabled, -1, ids)
    return routing._replace(ids=ids, weights=weigh(routing.logits, ids, rule))


def by_unknown_rule(
    routing: Routing, ids: Int[Array, "tokens k"], rule: Rule, real: Bool[Array, " tokens"]
) -> tuple[Routing, Bool[Array, ""]]:
    """`by_rule` for a custom router. Also returns whether any token's weights are unknown, and so set to NaN.

    A token that is given the router's own choices, in any order, gets the router's own weights. Others follow `rule`,
    provided that it gives the weights that the router gave to its own choices.
    """
    own_weights = jnp.where(routing.ids >= 0, routing.weights, 0)
    same_choices = (jnp.sort(ids) == jnp.sort(routing.ids)).all(1, keepdims=True)
    places = jnp.take_along_axis(jnp.argsort(routing.ids), jnp.argsort(jnp.argsort(ids)), 1)
    reordered = jnp.take_along_axis(own_weights, places, 1)

    error = jnp.abs(by_rule(routing, routing.ids, rule).weights - own_weights)
    rounding = 4 * float(jnp.finfo(jnp.result_type(own_weights, 1.0)).eps)
    has_other_rule = (real[:, None] & (error > max(rounding, 1e-4) * rule.scale)).any()

    ruled = by_rule(routing, ids, rule)
    unknown = has_other_rule & ~same_choices & real[:, None] & (ruled.ids >= 0)
    weights = jnp.where(same_choices, reordered, jnp.where(unknown, jnp.nan, ruled.weights))
    return routing._replace(ids=jnp.where(same_choices, ids, ruled.ids), weights=weights), unknown.any()
