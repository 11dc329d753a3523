"""Routing in one native call."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.router import LeftOut, Rule, TopK, switch_off


class Native(TopK):
    """The native top-k and weights."""

    backend = "native"

    def route(
        self, logits: Array, bias: Array | None, rule: Rule, left_out: LeftOut | None = None
    ) -> tuple[Array, Array]:
        if left_out is not None:
            logits, bias = switch_off(logits, bias, left_out.disabled, rule)
        ids, weights = native.call(
            "route",
            [jax.ShapeDtypeStruct((len(logits), rule.top_k), dtype) for dtype in (jnp.int32, jnp.float32)],
            logits.astype(jnp.float32),
            None if bias is None else bias.astype(jnp.float32),
            jnp.zeros(0, bool) if left_out is None else left_out.real,
            softmax=rule.scoring == "softmax",
            sqrt_softplus=rule.scoring == "sqrtsoftplus",
            renormalize=bool(rule.renormalize),
            ranks_by_logit=rule.ranks_by_logit(bias is not None),
            sums_two=rule.sums_two(logits.shape[1] // rule.num_groups),
            groups=rule.num_groups,
            kept_groups=rule.top_k_groups,
            scale=np.float32(rule.scale),
        )
        return ids, weights
