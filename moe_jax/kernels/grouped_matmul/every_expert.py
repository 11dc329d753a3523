"""The experts' MLP with no sorting: every expert takes every row. It is slow, but JAX can take any derivative of it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.dense import Activation, einsum
from moe_jax.kernels.grouped_matmul.low_rank import LowRank
from moe_jax.kernels.grouped_matmul.tiles import Projection
from moe_jax.quant.packed import expand


def every_expert_mlp(
    activation: Activation,
    x: Float[Array, "tokens hidden"],
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    mlp: Sequence[Projection],
    adapters: Sequence[LowRank],
) -> Float[Array, "tokens hidden"]:
    """`expert_mlp`, with an adapter on each of its projections if there are any."""

    def multiply(rows: Array, matrices: Array) -> Array:
        return einsum("eti,eoi->eto", rows.astype(x.dtype), matrices.astype(x.dtype))

    def project(rows: Array, i: int) -> Array:
        weight, bias = mlp[i]
        out = multiply(rows, jax.vmap(lambda matrix: expand(matrix, x.dtype))(weight))
        if adapters:
            out += adapters[i].scale * multiply(multiply(rows, adapters[i].a), adapters[i].b)
        return out if bias is None else out + bias[:, None].astype(jnp.float32)

    chosen = ids == jnp.arange(len(mlp[0].weight))[:, None, None]  # [experts, tokens, k]
    used = chosen.any(2, keepdims=True)
    rows = jnp.where(used, x, 0)
    out = project(activation(*(project(rows, i) for i in range(len(mlp) - 1))), -1)
    shares = jnp.where(chosen, weights, 0).sum(2, keepdims=True)
    return (jnp.where(used, out, 0) * shares).sum(0).astype(x.dtype)
