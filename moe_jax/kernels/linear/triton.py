"""A packed matrix on a GPU: the grouped matmul runs it as a single expert, and unpacks it in registers."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Array

from moe_jax.kernels import grouped_matmul
from moe_jax.kernels.devices import Target
from moe_jax.kernels.grouped_matmul import triton
from moe_jax.kernels.linear import DenseMatmul, DenseProblem
from moe_jax.kernels.pairing import one_expert_tiles
from moe_jax.quant.packed import Matrix


@dataclasses.dataclass(frozen=True)
class Triton(DenseMatmul):
    """The grouped matmul, with its tiles, on one expert."""

    backend = "triton"
    grouped: triton.Triton = triton.Triton()  # noqa: RUF009 - It is frozen.

    @classmethod
    def suits(cls, problem: DenseProblem, target: Target) -> bool:
        return problem.tokens > 0 and problem.storage.block is not None  # cuBLAS is faster on plain weights.

    @classmethod
    def is_likely_faster(cls, problem: DenseProblem) -> bool:
        return not problem.repays_unpacking

    @classmethod
    def default(cls, problem: DenseProblem, target: Target) -> Self:
        # An MLP's programs are counted by the narrower of its two matmuls. Here there is only one.
        width = min(problem.widths)
        as_expert = grouped_matmul.GroupedProblem(problem.tokens, 1, 1, 1, width, width, problem.dtype, problem.storage)
        return cls(triton.Triton.default(as_expert, target), target=target)

    def multiply(self, x: Array, weight: Matrix, dtype: np.dtype) -> Array:
        kernel, tiles = self.grouped.changed({"target": self.target}), one_expert_tiles(len(x), self.grouped.rows)
        return kernel.matmul(x, [grouped_matmul.Projection(weight[None])], tiles, gather=True)[: len(x)].astype(dtype)
