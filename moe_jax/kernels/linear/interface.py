"""What a backend implements to multiply by matrices. Only `multiply` is required."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from moe_jax.kernels.table import Kernel
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.packed import Matrix, Storage, expand


class Problem(NamedTuple):
    """`tokens` rows meet some matrices that are stored alike, and have these `widths`."""

    tokens: int
    inputs: int
    widths: tuple[int, ...]
    dtype: str
    storage: Storage
    fp8_activations: bool = False


class Linear(Kernel):
    differentiable: ClassVar[bool] = False  # Whether JAX can differentiate `multiply` itself.

    def multiply(self, x: Float[Array, "tokens in"], weight: Matrix, dtype: np.dtype) -> Float[Array, "tokens out"]:
        """`x @ weight.T`, summed in float32 and returned as `dtype`."""
        raise NotImplementedError

    def multiply_each(self, x: Float[Array, "tokens in"], weights: Sequence[Matrix], dtype: np.dtype) -> list[Array]:
        return [self.multiply(x, weight, dtype) for weight in weights]

    def multiply_fp8(self, x: Float[Array, "tokens in"], weights: Sequence[Matrix], dtype: np.dtype) -> list[Array]:
        """`multiply_each` of `x`, rounded to FP8, with FP8 weights. Without FP8 tensor cores, it is widened again."""
        return self.multiply_each(expand(quantize_rows(x), x.dtype), weights, dtype)
