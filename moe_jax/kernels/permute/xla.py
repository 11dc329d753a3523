"""The reference: gathers, which visit every row of the buffer and leave zeros in those that hold no pair."""

from jaxtyping import Array

from moe_jax.kernels.pairing import Pairing, collect, spread
from moe_jax.kernels.permute.interface import Permute


class Xla(Permute):
    backend = "xla"

    def spread(self, x: Array, pairing: Pairing) -> Array:
        return spread(x, pairing)

    def collect(self, rows: Array, pairing: Pairing) -> Array:
        return collect(rows, pairing)
