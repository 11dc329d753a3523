"""What a backend implements to share replicated experts' work among their ranks."""

from jaxtyping import Array, Bool, Int

from moe_jax.kernels.table import Kernel


class Split(Kernel):
    def level(
        self, fixed: Int[Array, " ranks"], counts: Int[Array, " experts"], holds: Bool[Array, "experts ranks"]
    ) -> Int[Array, "experts ranks"]:
        raise NotImplementedError

    def assign(
        self,
        fixed: Int[Array, " ranks"],
        costs: Int[Array, " experts"],
        holds: Bool[Array, "experts ranks"],
        start: Int[Array, " experts"],
    ) -> Int[Array, " experts"]:
        raise NotImplementedError
