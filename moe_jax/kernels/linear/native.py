"""The native CPU kernel, which reads the weights where they lie and skips rows of zeros."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.devices import Target, cpu_has
from moe_jax.kernels.linear import DenseMatmul, DenseProblem
from moe_jax.quant.packed import Matrix

_ROWS_WORTH_AMX = 64


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, DenseMatmul):
    """The native matmul, for plain and packed weights."""

    @classmethod
    def obstacle(cls, problem: DenseProblem) -> str | None:
        return native.matmul_obstacle(problem.storage)

    @classmethod
    def suits(cls, problem: DenseProblem, target: Target) -> bool:
        return problem.tokens > 0

    @classmethod
    def is_likely_faster(cls, problem: DenseProblem) -> bool:
        # XLA's bfloat16 matmul uses Intel's matrix unit where there is one, and the native kernels do not.
        plain_bfloat16 = problem.dtype == problem.storage.format == "bfloat16"
        return not (plain_bfloat16 and problem.tokens >= _ROWS_WORTH_AMX and cpu_has("amx_bf16"))

    def multiply(self, x: Array, weight: Matrix, dtype: np.dtype) -> Array:
        return self.multiply_each(x, [weight], dtype)[0]

    def multiply_each(self, x: Array, weights: Sequence[Matrix], dtype: np.dtype) -> list[Array]:
        outs = [native.result((len(x), weight.shape[0]), dtype) for weight in weights]
        operands = (array for weight in weights for array in native.matmul_operands(weight))
        products = native.call("linear", outs, x, *operands, path=self.path, **native.matmul_attributes(weights[0]))
        return [product.astype(dtype) for product in products]
