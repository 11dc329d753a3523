"""Checks of an MoE layer's layout, inputs and routing. The models and the trainer use those of arrays too."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.errors import MoEJaxError
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.routing import Routing, count_choices
from moe_jax.sharding import Layout, Partition


def check_layout(config: MoEConfig, layout: Layout) -> None:
    if not isinstance(config, MoEConfig):
        raise MoEJaxError(f"config must be a moe_jax.MoEConfig, not a {type(config).__name__}.")
    partition = Partition(layout)
    partition.check_divides("expert_width", config.intermediate_size, "intermediate_size")
    partition.check_divides("dense", config.shared_intermediate_size, "shared_intermediate_size")
    partition.check_divides("stored", config.hidden_size, "hidden_size")
    partition.check_divides("dense", config.latent_size or 0, "latent_size")
    partition.check_divides("stored", config.latent_size or 0, "latent_size")


def as_array(name: str, value: Any) -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise MoEJaxError(f"{name} must be a rectangular array of numbers: {error}") from None


def check_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise MoEJaxError(f"{name} has shape {array.shape}, but must have shape {shape}.")


def at_hand(array: object) -> bool:
    """Whether this process can read the array's values now: they are not traced, and not on another host."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def _not_flags(mask: Any) -> Any:
    """Where a mask is negative or NaN, as an additive attention mask is. Any positive number counts as true."""
    return ~(mask >= 0)


def check_flags(name: str, mask: Any) -> None:
    if mask.dtype != bool and at_hand(mask) and (faults := (values := np.asarray(mask))[_not_flags(values)]).size:
        raise MoEJaxError(
            f"{name} holds {faults[0]}, but must be True or 1 for the tokens to keep, and False or 0 for the rest. "
            f"For an additive mask, pass `{name} == 0`."
        )


def check_padding_mask(name: str, mask: Array) -> None:
    check_flags(name, mask)
    if jnp.issubdtype(mask.dtype, jnp.floating) and mask.size and at_hand(mask) and not np.asarray(mask).any():
        raise MoEJaxError(
            f"{name} is floats that are all 0, which keeps no token, or as an additive mask all. Pass booleans."
        )


def nan_unless_flags(result: Array, mask: Array | None) -> Array:
    """`result`, or all NaN if `check_flags` would refuse the mask. A traced mask cannot raise an error."""
    if mask is None or mask.dtype == bool:
        return result
    return result * jnp.where(_not_flags(mask).any(), jnp.nan, 1).astype(result.dtype)


def check_ids(name: str, ids: Array, lowest: int, count: int) -> None:
    """Check that the ids are integers and, if their values can be read now, in range."""
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise MoEJaxError(f"{name} must hold integers, not {ids.dtype}.")
    if not at_hand(ids):
        return
    values = np.asarray(ids)
    if (outside := values[(values < lowest) | (values >= count)]).size:
        raise MoEJaxError(f"{name} holds {outside[0]}, but ids must be from {lowest} to {count - 1}.")


def as_tokens(config: MoEConfig, name: str, x: Any) -> Array:
    x = as_array(name, x)
    if x.shape[-1:] != (config.hidden_size,) or not jnp.issubdtype(x.dtype, jnp.floating):
        raise MoEJaxError(
            f"{name} is {x.dtype}{list(x.shape)}, but must be floats of shape [..., {config.hidden_size}]."
        )
    return x


def as_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    check_shape("mask", mask := as_array("mask", mask), shape)
    check_padding_mask("mask", mask)
    return mask


def check_replay(ids: Array, config: MoEConfig, shape: tuple[int, ...], *, built_in: bool) -> None:
    """Check ids to replay. A router of the user's may make any number of choices, among more than the experts."""
    k = ids.shape[-1] if ids.ndim and not built_in else config.top_k
    check_shape("routed_experts", ids, (*shape, k))
    check_ids("routed_experts", ids, -1, config.num_experts if built_in else 2**15)


def check_routing(config: MoEConfig, routing: object, tokens: int, *, replaying: bool) -> None:
    if not isinstance(routing, Routing):
        raise MoEJaxError(f"The router returned a {type(routing).__name__}; it must return a moe_jax.Routing.")
    choices = count_choices(config, routing)
    k = routing.ids.shape[1] if routing.ids.ndim == 2 and 0 < routing.ids.shape[1] <= choices else config.top_k
    check_shape("The router's ids", routing.ids, (tokens, k))
    check_shape("The router's weights", routing.weights, (tokens, k))
    check_ids("The router's ids", routing.ids, -1, choices)
    for name in ("logits", "probs"):
        if (scores := getattr(routing, name)) is not None:
            check_shape(f"The router's {name}", scores, (tokens, choices))
    if replaying and routing.logits is None:
        raise MoEJaxError("routed_experts are weighted from the router's logits, so its Routing must include them.")


def check_replayed(weights_unknown: Array | None) -> None:
    if weights_unknown is not None and at_hand(weights_unknown) and weights_unknown:
        raise MoEJaxError(
            "routed_experts differ from the router's own choices, and its weights do not follow the MoEConfig's rule, "
            "so theirs are unknown. Give the router a routed_experts keyword, and weight them there."
        )
