"""What a backend implements to attend over pages."""

from jaxtyping import Array, Float, Int

from moe_jax.kernels.paged_attention.batch import PagedBatch
from moe_jax.kernels.paged_attention.variant import Pages, Variant
from moe_jax.kernels.table import Kernel


class PagedAttention(Kernel):
    def attend(
        self,
        q: Float[Array, "tokens heads dim"],
        pages: Pages,
        batch: PagedBatch,
        variant: Variant,
        sinks: Float[Array, " heads"] | None,
        chosen: Int[Array, "tokens top_k"] | None,
    ) -> Float[Array, "tokens heads value_dim"]:
        """`chosen` has the only positions that each token sees, then -1s. Padding tokens may get anything."""
        raise NotImplementedError
