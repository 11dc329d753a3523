"""The sort, the weighted sum and training's activation on the native CPU kernels."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.pairing import Pairing, Tiles, count_tiles
from moe_jax.kernels.permute import Xla


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, Xla):
    """The native sort, sum and activation. The other steps are the reference's."""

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

    def activate(self, name: str, gate: Array, up: Array, tiles: Tiles) -> Array:
        return self._activate(name, gate, up, tiles, None)[0]

    def activate_gradient(self, name: str, gate: Array, up: Array, tiles: Tiles, grad: Array) -> list[Array]:
        return self._activate(name, gate, up, tiles, grad)

    def _activate(self, name: str, gate: Array, up: Array, tiles: Tiles, grad: Array | None) -> list[Array]:
        outs = [native.result(gate.shape, gate.dtype)] * (1 if grad is None else 2)
        attributes = native.activation_attributes(name)
        found = native.call("activate", outs, gate, up, grad, tiles.pairing.pair, path=self.path, **attributes)
        return [out.astype(gate.dtype) for out in found]
