"""The experts on the native CPU kernels. The gradients of their weights, and through packed weights, are XLA's."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.devices import Target
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, GroupedProblem, Projection, Xla
from moe_jax.kernels.pairing import Tiles
from moe_jax.quant.packed import Packed


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, GroupedMatmul):
    """The forward pass skips padding and joins an expert's tiles, so `rows` matters only to the gradients."""

    @classmethod
    def obstacle(cls, problem: GroupedProblem) -> str | None:
        return next(filter(None, map(native.matmul_obstacle, problem.storages)), None)

    @classmethod
    def default(cls, problem: GroupedProblem, target: Target) -> Self:
        return cls(rows=min(problem.busy_rows, 32), target=target)

    @classmethod
    def candidates(cls, problem: GroupedProblem, target: Target) -> list[Self]:
        return cls.default(problem, target).variants()[:2]

    def matmul(
        self, x: Array, projections: Sequence[Projection], tiles: Tiles, *, gather: bool, activation: str | None = None
    ) -> Array:
        k = tiles.pairing.row.shape[1] if gather else 0
        return self._multiply(x, projections, tiles, activation, k=k, by_input=False)

    def input_gradient(self, grads: Sequence[Array], projections: Sequence[Projection], tiles: Tiles) -> Array:
        if any(isinstance(weight, Packed) for weight, _ in projections):
            return Xla().input_gradient(grads, projections, tiles)
        parts = [
            self._multiply(grad, [Projection(weight)], tiles, None, k=0, by_input=True)
            for grad, (weight, _) in zip(grads, projections, strict=True)
        ]
        return sum(parts[1:], parts[0])

    def _multiply(
        self,
        x: Array,
        projections: Sequence[Projection],
        tiles: Tiles,
        activation: str | None,
        *,
        k: int,
        by_input: bool,
    ) -> Array:
        """With `k`, `x` has a row for each token. With `by_input`, it is multiplied by the weights untransposed."""
        return native.call(
            "grouped_matmul",
            native.result((tiles.total_rows, projections[0].weight.shape[2 if by_input else 1]), x.dtype),
            x,
            tiles.pairing.pair,
            tiles.expert,
            tiles.occupied,
            *(array for projection in projections for array in native.matmul_operands(*projection)),
            k=k,
            by_input=by_input,
            path=self.path,
            **native.matmul_attributes(projections[0].weight, activation),
        ).astype(x.dtype)

    def projection_gradient(self, x: Array, grad: Array, like: Projection, tiles: Tiles, *, gather: bool) -> tuple:
        return Xla().projection_gradient(x, grad, like, tiles, gather=gather)
