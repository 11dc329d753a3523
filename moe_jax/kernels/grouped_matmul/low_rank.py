"""Experts with LoRA adapters. The weights, packed or not, are never merged with them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.dense import Activation, einsum
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul
from moe_jax.kernels.grouped_matmul.mlp import combine, matmul
from moe_jax.kernels.grouped_matmul.tiles import Projection
from moe_jax.kernels.permute import spread
from moe_jax.kernels.permute.xla import Xla


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """It adds `scale * b @ a` to each expert's matrix."""

    a: Any  # [experts, rank, in]
    b: Any  # [experts, out, rank]
    scale: float = dataclasses.field(metadata={"static": True})


def adapted_mlp(
    kernel: GroupedMatmul,
    activation: Activation,
    x: Float[Array, "tokens hidden"],
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
    mlp: Sequence[Projection],
    adapters: Sequence[LowRank],
) -> Float[Array, "tokens hidden"]:
    """`expert_mlp`, with an adapter on each of its projections."""
    tiles = kernel.sort(ids, len(mlp[0].weight))
    # Picked by a matmul, because the gradient of a gather would be a scatter-add, whose order varies.
    owner = jax.nn.one_hot(tiles.expert, len(mlp[0].weight), dtype=x.dtype)

    def project(rows: Array, i: int) -> Array:
        base = matmul(kernel, rows, [mlp[i]], tiles)
        change = rows.reshape(len(owner), tiles.rows, -1)
        for factor in (adapters[i].a, adapters[i].b):
            each = einsum("te,eoi->toi", owner, factor.astype(x.dtype)).astype(x.dtype)
            change = einsum("tri,toi->tro", change.astype(x.dtype), each)
        return jnp.where((tiles.pairing.pair >= 0)[:, None], base + adapters[i].scale * change.reshape(base.shape), 0)

    rows = spread(Xla(), x, tiles.pairing)  # The adapters multiply padding too, so it must be zeros.
    inner = activation(*(project(rows, i) for i in range(len(mlp) - 1))).astype(x.dtype)
    return combine(kernel, project(inner, -1).astype(x.dtype), tiles, weights)
