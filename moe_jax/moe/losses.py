"""What keeps routing healthy in training. `aux` is a layer's or a model's, and padding counts for nothing."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.moe.layer import MoEAux


def _mean_over_tokens(aux: MoEAux, values: Array) -> Array:
    real, axes = (aux.ids >= 0).any(-1, keepdims=True), tuple(range(aux.ids.ndim - aux.counts.ndim))
    return jnp.where(real, values, 0).sum(axes) / jnp.maximum(real.sum(axes), 1)


def balance_loss(aux: MoEAux) -> Float[Array, ""]:
    """The Switch Transformer's: experts x the sum of (share of choices x mean probability). 1 when both are uniform."""
    if aux.probs is None:
        raise MoEJaxError("balance_loss needs the router's probs, so its Routing must include them.")
    probs = aux.probs / jnp.maximum(aux.probs.sum(-1, keepdims=True), 1e-9)  # Sigmoid scores do not sum to one.
    shares = aux.counts / jnp.maximum(aux.counts.sum(-1, keepdims=True), 1)
    return aux.counts.shape[-1] * (shares * _mean_over_tokens(aux, probs)).sum(-1).mean()


def z_loss(aux: MoEAux) -> Float[Array, ""]:
    """The mean square of the logits' log-sum-exp."""
    if aux.logits is None:
        raise MoEJaxError("z_loss needs the router's logits, so its Routing must include them.")
    return _mean_over_tokens(aux, jax.nn.logsumexp(aux.logits, -1, keepdims=True) ** 2).mean()


def nudged_bias(
    bias: Float[Array, " experts"], counts: Int[Array, " experts"], rate: float
) -> Float[Array, " experts"]:
    """DeepSeek-V3's balancing without a loss: the selection bias of an expert moves by `rate` against its excess."""
    return bias + rate * jnp.sign(counts.mean(-1, keepdims=True) - counts)
