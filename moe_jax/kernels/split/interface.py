"""What a backend implements to level the ranks' loads."""

from jaxtyping import Array, Bool, Int

from moe_jax.kernels.table import Kernel


class Split(Kernel):
    def level(
        self, fixed: Int[Array, " ranks"], counts: Int[Array, " experts"], holds: Bool[Array, "experts ranks"]
    ) -> Int[Array, "experts ranks"]:
        raise NotImplementedError
