"""A packed matrix on a GPU: the grouped matmul runs it as a single expert, and unpacks it in registers."""

import dataclasses
from typing import ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array

from moe_jax.kernels.grouped_matmul import interface, pallas
from moe_jax.kernels.grouped_matmul.tiles import Projection, one_expert_tiles
from moe_jax.kernels.linear.interface import Linear, Problem
from moe_jax.quant.packed import Matrix


@dataclasses.dataclass(frozen=True)
class Pallas(Linear):
    backend = "pallas"
    grouped_class: ClassVar[type[pallas.Pallas]] = pallas.Pallas
    grouped: pallas.Pallas = pallas.Pallas()  # noqa: RUF009 - It is frozen.

    @classmethod
    def suits(cls, problem: Problem, device: jax.Device) -> bool:
        return problem.tokens > 0 and problem.storage.block is not None  # cuBLAS is faster on plain weights.

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        # An MLP's programs are counted by the narrower of its two matmuls. Here there is only one.
        width = min(problem.widths)
        as_expert = interface.Problem(problem.tokens, 1, 1, 1, width, width, problem.dtype, problem.storage)
        return cls(cls.grouped_class.default(as_expert, device))

    def multiply(self, x: Array, weight: Matrix, dtype: np.dtype) -> Array:
        tiles = one_expert_tiles(len(x), self.grouped.rows)
        return self.grouped.matmul(x, [Projection(weight[None])], tiles, gather=True)[: len(x)].astype(dtype)


@dataclasses.dataclass(frozen=True)
class Interpreted(Pallas):
    backend = "interpret"
    grouped_class = pallas.Interpreted
    grouped: pallas.Pallas = pallas.Interpreted()  # noqa: RUF009
