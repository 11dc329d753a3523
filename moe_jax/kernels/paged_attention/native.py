"""Paged attention on the native CPU kernels, which read the pages where they lie."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.paged_attention.batch import PagedBatch, Pages, Variant
from moe_jax.kernels.paged_attention.interface import Xla


def with_positive_scale(q: Array, scale: float) -> tuple[Array, np.float32]:
    """Queries and a scale that give the same scores. The kernels find the largest score before they scale it."""
    return q if scale > 0 else -q if scale else 0 * q, np.float32(abs(scale) or 1)


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, Xla):
    """The native attention. The indexer's choice of keys is the reference's."""

    def attend(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, sinks: Array | None, chosen: Array | None
    ) -> Array:
        return self._attend(q, pages, batch, variant, sinks, chosen, lse_shape=(0,))[0]

    def attend_with_lse(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, chosen: Array | None
    ) -> tuple[Array, Array]:
        return self._attend(q, pages, batch, variant, None, chosen, lse_shape=q.shape[:2])

    def _attend(
        self,
        q: Array,
        pages: Pages,
        batch: PagedBatch,
        variant: Variant,
        sinks: Array | None,
        chosen: Array | None,
        lse_shape: tuple[int, ...],
    ) -> tuple[Array, Array]:
        assert pages.values is None or pages.values.dtype == pages.keys.dtype
        q, scale = with_positive_scale(q, variant.scale)
        out = jax.ShapeDtypeStruct((*q.shape[:2], variant.value_dim or q.shape[2]), q.dtype)
        values, lse = native.call(
            "paged_attention",
            [out, jax.ShapeDtypeStruct(lse_shape, jnp.float32)],
            q,
            pages.keys,
            pages.keys if pages.values is None else pages.values,
            batch.page_table,
            batch.query_lens,
            batch.kv_lens,
            jnp.zeros(0, jnp.int32) if chosen is None else chosen,
            sinks,
            page_size=batch.page_size,
            window=variant.window or 0,
            scale=scale,
            decode_only=batch.decode_only,
            path=self.path,
        )
        return values, lse
