"""The reference: a batched matmul on a slice of the weights. Differentiable."""

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.latent_projection.interface import Blend, LatentProjection


class Xla(LatentProjection):
    backend = "xla"

    def absorb(self, q: Array, kv_up: Array, nope_dim: int, needed: Array | None = None) -> Array:
        absorbed = einsum("thn,hnr->thr", q[..., :nope_dim], kv_up[:, :nope_dim].astype(q.dtype))
        return jnp.concatenate([absorbed.astype(q.dtype), q[..., nope_dim:]], -1)

    def emit(self, mixed: Array, kv_up: Array, nope_dim: int, blend: Blend | None = None) -> Array:
        values = einsum("thr,hvr->thv", mixed, kv_up[:, nope_dim:].astype(mixed.dtype))
        if blend is not None:
            share = blend.latent_share[..., None]
            values = jnp.where(share == 0, 0, share * values) + (1 - share) * blend.values
        return values.astype(mixed.dtype)
