"""Paged attention on the native CPU kernels, which read the pages where they lie."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.paged_attention.batch import PagedBatch, Pages, Variant, zero_padding
from moe_jax.kernels.paged_attention.interface import Xla


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, Xla):
    """The native attention. The indexer's choice of keys is the reference's."""

    def attend(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, sinks: Array | None, chosen: Array | None
    ) -> Array:
        out = native.call(
            "paged_attention",
            native.result((*q.shape[:2], variant.value_dim or q.shape[2]), q.dtype),
            q,
            pages.keys,
            pages.keys if pages.values is None else pages.values,
            batch.page_table,
            batch.query_lens,
            batch.kv_lens,
            jnp.zeros(0, jnp.int32) if chosen is None else chosen,
            None if sinks is None else sinks.astype(jnp.float32),
            page_size=batch.page_size,
            window=variant.window or 0,
            scale=np.float32(variant.scale),
            decode_only=batch.decode_only,
            path=self.path,
        )
        return zero_padding(out.astype(q.dtype), batch)
