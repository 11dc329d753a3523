"""The router's auxiliary losses, and loss-free balancing by a bias. Padding is left out.

`aux` is a layer's, a model's, or a stack of either from `nnx.scan`. Each loss is the mean over its layers.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.moe.layer import ModelAux, MoEAux


def _token_axes(aux: MoEAux) -> tuple[int, ...]:
    """The axes of `aux.ids` that run over tokens. Its layer axes are told by the shape of `aux.counts`."""
    layers, shape = aux.counts.shape[:-1], aux.ids.shape[:-1]
    if not isinstance(aux, ModelAux) and shape[: len(layers)] == layers:
        return tuple(range(len(layers), len(shape)))
    if (*shape[: len(layers) - 1], *shape[-1:]) == layers:
        return tuple(range(len(layers) - 1, len(shape) - 1))
    raise MoEJaxError(
        f"aux.ids has shape {aux.ids.shape}, which does not go with aux.counts of shape {aux.counts.shape}. Stack "
        "every field along a new first axis."
    )


def _mean_over_tokens(aux: MoEAux, values: Array) -> Array:
    real, axes = (aux.ids >= 0).any(-1, keepdims=True), _token_axes(aux)
    return jnp.where(real, values, 0).sum(axes) / jnp.maximum(real.sum(axes), 1)


def _field(aux: MoEAux, name: str, loss: str) -> Array:
    if not isinstance(aux, MoEAux):
        raise MoEJaxError(f"{loss} takes the aux of one call with return_aux=True, not a {type(aux).__name__}.")
    if (values := getattr(aux, name)) is None:
        raise MoEJaxError(f"{loss} needs the router's {name}, so its Routing must include them.")
    return values


def mean_probs(aux: MoEAux) -> Float[Array, "*layers experts"]:
    probs = _field(aux, "probs", "balance_loss")[..., : aux.counts.shape[-1]]  # Zero-computation experts have no load.
    probs = probs / jnp.maximum(probs.sum(-1, keepdims=True), 1e-9)  # Sigmoid scores do not sum to one.
    return _mean_over_tokens(aux, probs)


def balance_of(probs: Float[Array, "*layers experts"], counts: Int[Array, "*layers experts"]) -> Float[Array, ""]:
    """`balance_loss`, from each expert's mean probability and token count. The loss is linear in `probs`."""
    shares = counts / jnp.maximum(counts.sum(-1, keepdims=True), 1)
    return counts.shape[-1] * (shares * probs).sum(-1).mean()


def balance_loss(aux: MoEAux) -> Float[Array, ""]:
    """Switch Transformer's load-balancing loss: experts x sum(share of choices x mean probability). 1 if uniform."""
    return balance_of(mean_probs(aux), aux.counts)


def z_loss(aux: MoEAux) -> Float[Array, ""]:
    """The router z-loss: the mean square of the logits' log-sum-exp."""
    logits = _field(aux, "logits", "z_loss")
    return _mean_over_tokens(aux, jax.nn.logsumexp(logits, -1, keepdims=True) ** 2).mean()


def nudged_bias(
    bias: Float[Array, " experts"], counts: Int[Array, " experts"], rate: float
) -> Float[Array, " experts"]:
    """The selection bias, moved by `rate` against each expert's excess load: DeepSeek-V3's loss-free balancing."""
    return bias + rate * jnp.sign(counts.mean(-1, keepdims=True) - counts)
