"""The launches that one call of a GPU kernel takes.

With a program for each decoding sequence, a few would leave most of a GPU idle, and a long one would keep the rest
waiting. So one launch attends to the pieces of a `WorkList`, in as many programs as the GPU runs at once, and a second
merges each sequence's segments. In a mixed step, the prompts and the padding have a launch of their own before those.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.paged_attention.batch import PagedBatch, Pages, Variant
from moe_jax.kernels.paged_attention.interface import PagedAttention
from moe_jax.kernels.paged_attention.work import Blocks, every_token, seeing_only_the_past, share_out, single_tokens

# A long sequence may have a segment in every piece. The merge loads this many together, not to wait for each in turn.
MERGED_AT_ONCE = 8


class PagedCall(NamedTuple):
    """The arguments of `PagedAttention.attend`, or with `past_only` those of `attend_to_past`."""

    q: Float[Array, "tokens heads dim"]
    pages: Pages
    batch: PagedBatch
    variant: Variant
    sinks: Float[Array, " heads"] | None = None
    chosen: Int[Array, "tokens top_k"] | None = None
    past_only: bool = False

    @property
    def group(self) -> int:
        """The heads that share a KV head."""
        return self.q.shape[1] // self.pages.keys.shape[1]

    @property
    def value_dim(self) -> int:
        return self.variant.value_dim or self.q.shape[2]

    @property
    def reach(self) -> int:
        """The most keys that a query can see."""
        most = self.variant.window if self.chosen is None else self.chosen.shape[1]
        return min(most or self.batch.max_length, self.batch.max_length)

    def head_blocks(self, tile: "Tile") -> int:
        """The programs that it takes to cover a block's heads."""
        return self.pages.keys.shape[1] * math.ceil(self.group / tile.heads)

    def narrowed(self, blocks: Blocks, tile: "Tile") -> Blocks:
        """The blocks, with only the keys that this call reads."""
        if self.chosen is not None:
            return blocks._replace(end=jnp.minimum(blocks.end, self.reach))
        blocks = blocks._replace(start=self.variant.first_key(blocks.first_position) // tile.align * tile.align)
        return seeing_only_the_past(blocks, self.batch) if self.past_only else blocks


class Tile(NamedTuple):
    """A program's matrix of queries has `tokens * heads` rows: the heads that share a KV head share its loads.

    It takes `keys` in each step, starting from a multiple of `align`.
    """

    tokens: int
    heads: int
    keys: int
    align: int = 1


class Partials(NamedTuple):
    """A launch's results: a row for each token or, if it follows a work list, for each segment."""

    values: Any  # [rows, heads, value_dim]
    lse: Any = None  # [rows, heads, lanes], with the log-sum-exp in the first lane; or None.


@dataclasses.dataclass(frozen=True)
class Launches(PagedAttention):
    """The part of a GPU backend that decides which launches a call takes.

    Attributes:
        least_share: The fewest keys that are worth a program of their own.
        pieces: Those of a work list, or None for as many as fill the GPU.
    """

    flash_prompts = True
    lse_lanes: ClassVar[int] = 1
    least_share: int = 256
    pieces: int | None = None

    def with_few_programs(self) -> Self:
        return dataclasses.replace(self, pieces=2)

    def tile(self, call: PagedCall, *, one_token: bool) -> Tile:
        raise NotImplementedError

    def programs_per_core(self, call: PagedCall) -> int:
        raise NotImplementedError

    def launch(self, call: PagedCall, tile: Tile, blocks: Blocks, by_piece: Array | None, out: Partials) -> Partials:
        """Attend. `out` has the results' shapes.

        A program takes some heads of one block. With `by_piece`, the blocks are a work list's segments, and it takes
        those of one piece in turn.
        """
        raise NotImplementedError

    def merge(self, segments: Partials, blocks: Blocks, by_block: Array, out: Partials) -> Partials:
        """Join each block's segments in its token's row. `out` has the results' shapes, or arrays to write into."""
        raise NotImplementedError

    def attend(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, sinks: Array | None, chosen: Array | None
    ) -> Array:
        return self._attend(PagedCall(q, pages, batch, variant, sinks, chosen)).values

    def attend_with_lse(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, chosen: Array | None
    ) -> tuple[Array, Array]:
        values, lse = self._attend(PagedCall(q, pages, batch, variant, None, chosen), lse=True)
        return values, lse[..., 0]

    def attend_to_past(self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant) -> tuple[Array, Array]:
        values, lse = self._attend(PagedCall(q, pages, batch, variant, past_only=True), lse=True)
        return values, lse[..., 0]

    def _attend(self, call: PagedCall, *, lse: bool = False) -> Partials:
        batch, tokens = call.batch, len(call.q)
        one_token = batch.decode_only or call.chosen is not None  # No two tokens share their chosen keys.
        tile, out = self.tile(call, one_token=one_token), self._shapes(call, tokens, lse=lse)
        blocks = call.narrowed(every_token(batch, tokens, tile.tokens), tile)
        # A prompt's tokens have about as many chosen keys each, so enough of them fill the GPU evenly as they are.
        even = call.chosen is not None and not batch.decode_only and tokens >= self._pieces(call, tile)
        if even or call.reach < 2 * self.least_share:
            return self.launch(call, tile, blocks, None, out)
        if one_token:
            return self._attend_in_pieces(call, tile, blocks, out)
        decodes = (batch.query_lens[blocks.sequence] == 1) & (blocks.end > 0)
        prompts = self.launch(call, tile, blocks.only(~decodes), None, out)
        tile = self.tile(call, one_token=True)
        return self._attend_in_pieces(call, tile, call.narrowed(single_tokens(batch), tile), prompts)

    def _attend_in_pieces(self, call: PagedCall, tile: Tile, blocks: Blocks, out: Partials) -> Partials:
        """For blocks of one token."""
        work = share_out(blocks, self._pieces(call, tile), tile.keys, self.least_share)
        shapes = self._shapes(call, work.segments.size, lse=True)
        return self.merge(self.launch(call, tile, work.segments, work.by_piece, shapes), blocks, work.by_block, out)

    def _pieces(self, call: PagedCall, tile: Tile) -> int:
        """All programs take equally long, so one more than the GPU runs at once would double the time."""
        return self.pieces or max(1, self.target.cores * self.programs_per_core(call) // call.head_blocks(tile))

    def _shapes(self, call: PagedCall, rows: int, *, lse: bool) -> Partials:
        heads = call.q.shape[1]
        return Partials(
            jax.ShapeDtypeStruct((rows, heads, call.value_dim), call.q.dtype),
            jax.ShapeDtypeStruct((rows, heads, self.lse_lanes), jnp.float32) if lse else None,
        )
