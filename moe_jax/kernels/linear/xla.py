"""The reference: XLA's own matmul, after any unpacking."""

import dataclasses
from typing import Self

import jax
import numpy as np
from jaxtyping import Array

from moe_jax.kernels.dense import project
from moe_jax.kernels.linear.interface import Linear, Problem
from moe_jax.quant.packed import Matrix, expand


@dataclasses.dataclass(frozen=True)
class Xla(Linear):
    backend = "xla"
    differentiable = True
    matvec: bool = False  # See `project`.

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        return cls(matvec=device.platform == "cpu" and problem.tokens == 1)

    def multiply(self, x: Array, weight: Matrix, dtype: np.dtype) -> Array:
        return project(x, expand(weight, x.dtype), matvec=self.matvec).astype(dtype)
