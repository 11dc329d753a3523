"""Flash attention's forward pass on the native CPU kernels. It is the code that attends over pages."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.devices import Target
from moe_jax.kernels.flash_attention import Attended, FlashProblem
from moe_jax.kernels.flash_attention.blockwise import Blockwise
from moe_jax.kernels.paged_attention.native import with_positive_scale


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, Blockwise):
    """It leaves the backward pass to the reference."""

    @classmethod
    def suits(cls, problem: FlashProblem, target: Target) -> bool:
        return not problem.backward

    def forward_runs(self, q: Array, k: Array, v: Array, first_key: Array, scale: float) -> Attended:
        assert k.dtype == v.dtype
        out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), v.dtype)
        results = out, jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
        q, positive = with_positive_scale(q, scale)
        return Attended(*native.call("flash_attention", results, q, k, v, first_key, scale=positive, path=self.path))
