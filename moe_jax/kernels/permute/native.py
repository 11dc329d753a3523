"""The sort and the weighted sum on the native CPU kernels."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.pairing import Pairing, Tiles, count_tiles
from moe_jax.kernels.permute import Xla


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, Xla):
    """The native sort and sum. The other steps are the reference's."""

    def sort(self, ids: Array, num_experts: int, rows: int) -> Tiles:
        capacity = count_tiles(len(ids), ids.shape[1], num_experts, rows)
        out = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (ids.shape, (capacity * rows,), (capacity,), ())]
        row, pair, expert, occupied = native.call("sort_into_tiles", out, ids, experts=num_experts)
        return Tiles(Pairing(row, pair), expert, occupied, rows)

    def collect(
        self, rows: Array, pairing: Pairing, weights: Array | None = None, skip_unrouted: bool = False
    ) -> Array:
        weights = jnp.ones(pairing.row.shape, jnp.float32) if weights is None else weights.astype(jnp.float32)
        out = native.result((len(pairing.row), rows.shape[1]), rows.dtype)
        return native.call("combine", out, rows, pairing.row, weights, path=self.path).astype(rows.dtype)
