"""The residual sum and its norm in one native call."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.add_norm import AddNorm, NormProblem
from moe_jax.kernels.devices import Target


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, AddNorm):
    """The native sum and norm."""

    @classmethod
    def suits(cls, problem: NormProblem, target: Target) -> bool:
        return problem.dtype != jnp.float16  # The native kernels cannot write it.

    def apply(self, stream: Array, update: Array, weight: Array, *, scale: float, eps: float) -> tuple[Array, Array]:
        outs = [native.result(stream.shape, stream.dtype)] * 2
        options = {"scale": np.float32(scale), "eps": np.float32(eps), "path": self.path}
        total, normed = native.call("add_and_norm", outs, stream, update, weight, **options)
        return total, normed
