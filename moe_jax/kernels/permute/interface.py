"""What a backend implements to move rows between the tokens' order and a pairing's."""

from jaxtyping import Array, Float, Shaped

from moe_jax.kernels.pairing import Pairing
from moe_jax.kernels.table import Kernel


class Permute(Kernel):
    def spread(self, x: Shaped[Array, "tokens d"], pairing: Pairing) -> Shaped[Array, "rows d"]:
        """Copy each token to its rows. Other rows may hold anything."""
        raise NotImplementedError

    def collect(self, rows: Float[Array, "rows d"], pairing: Pairing) -> Float[Array, "tokens d"]:
        """Each token's sum of its rows, added up in float32."""
        raise NotImplementedError
