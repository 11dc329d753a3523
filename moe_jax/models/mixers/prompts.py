"""Attention in an engine step that has prompts.

Flash attention takes the step's own tokens, and the paged kernel those of earlier steps. The two softmaxes are then
merged by their log-sum-exps.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from moe_jax.kernels import paged_attention
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.flash_attention import flash_attention
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.kernels.paged_attention.batch import Blend, QueryBlocks, query_blocks
from moe_jax.kernels.paged_attention.interface import PagedAttention
from moe_jax.kernels.pairing import take
from moe_jax.models.mixers.context import Context, Paged


class PromptStep(NamedTuple):
    """One layer's attention on one rank. `pages` already hold the step's tokens."""

    context: Paged
    pages: Pages
    variant: Variant
    kernels: Kernels
    paged: PagedAttention

    @classmethod
    def of(
        cls, context: Context, queries: Queries, pages: Pages, sinks: Array | None, variant: Variant, kernels: Kernels
    ) -> Self | None:
        """None if there is no cache or no prompt, if keys are chosen, or if the paged kernel is as good alone."""
        if not isinstance(context, Paged) or context.batch.decode_only or queries.chosen is not None:
            return None
        paged = paged_attention.choose(queries, pages, context.batch, variant, sinks, kernels)
        return cls(context, pages, variant, kernels, paged) if paged.flash_prompts else None

    @property
    def has_past(self) -> Bool[Array, " tokens"]:
        """Whether a token sees any of an earlier step."""
        batch, tokens = self.context.batch, self._tokens
        earlier = (batch.kv_lens - batch.query_lens)[tokens.sequence]
        return self.context.real & (self.variant.first_key(tokens.first_position) < earlier)

    def own_entries(self, dtype: DTypeLike) -> Pages:
        """The step's tokens, read back from the cache so that they are rounded as later steps will see them."""
        cached = Pages(self.pages.keys, self.pages.values)
        return jax.tree.map(lambda field: take(field, self.context.rows).astype(dtype), cached)

    def attend(
        self, q: Array, own: Pages, sinks: Array | None, q_for_pages: Array
    ) -> tuple[Float[Array, "tokens heads value_dim"], Blend]:
        """The attention of `q_for_pages` to earlier steps, and that of `q` to `own`, with which to blend it."""
        context, variant = self.context, self.variant
        assert own.values is not None
        one_row = q[None], own.keys[None], own.values[None], self._tokens.sequence[None], context.real[None]
        values, lse = flash_attention(
            *one_row,
            sinks,
            scale=variant.scale,
            kernels=self.kernels,
            window=variant.window,
            contiguous=True,
            return_lse=True,
        )
        past, past_lse = self.paged.attend_to_past(q_for_pages, self.pages, context.batch, variant)
        return past, Blend(values[0], jnp.where(self.has_past[:, None], jax.nn.sigmoid(past_lse - lse[0]), 0))

    @property
    def _tokens(self) -> QueryBlocks:
        return query_blocks(self.context.batch, len(self.context.rows), 1)
