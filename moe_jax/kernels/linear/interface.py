"""What a backend implements to multiply by one matrix."""

from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from moe_jax.kernels.table import Kernel
from moe_jax.quant.packed import Matrix, Storage


class Problem(NamedTuple):
    tokens: int
    inputs: int
    outputs: int
    dtype: str
    storage: Storage


class Linear(Kernel):
    differentiable: ClassVar[bool] = False  # Whether JAX can differentiate `multiply` itself.

    def multiply(self, x: Float[Array, "tokens in"], weight: Matrix, dtype: np.dtype) -> Float[Array, "tokens out"]:
        """`x @ weight.T`, summed in float32 and returned as `dtype`."""
        raise NotImplementedError
