"""The rule of linear attention in one native call, which updates each memory where it lies."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.gated_delta import DeltaInputs, GatedDeltaRule
from moe_jax.kernels.paged_attention.batch import PagedBatch


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, GatedDeltaRule):
    """A thread takes one head of one sequence through all its new tokens, while that memory stays in its cache."""

    def update(
        self, tokens: DeltaInputs, pool: Array, slots: Array, batch: PagedBatch, stores: Array | None = None
    ) -> tuple[Array, Array]:
        results = native.result(tokens.v.shape, tokens.v.dtype), jax.ShapeDtypeStruct(pool.shape, pool.dtype)
        beta = None if tokens.beta is None else tokens.beta[..., None]
        targets = slots if stores is None else jnp.where(stores, slots, -1)
        arrays = *tokens._replace(beta=beta), pool, slots, targets, batch.query_lens, batch.kv_lens
        out, pool = native.call("delta_rule", results, *arrays, aliases={len(tokens): 1}, path=self.path)
        return out.astype(tokens.v.dtype), pool
