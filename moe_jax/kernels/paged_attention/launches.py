"""The launches that one call of a GPU kernel takes.

A few decoding sequences would leave most of a GPU idle, so each one's keys are split among programs, and a second
launch merges their results. In a mixed step, the prompts and the padding have a launch of their own before those two.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU
from moe_jax.kernels.paged_attention import work
from moe_jax.kernels.paged_attention.batch import PagedBatch
from moe_jax.kernels.paged_attention.interface import PagedAttention
from moe_jax.kernels.paged_attention.variant import Pages, Variant
from moe_jax.kernels.paged_attention.work import DecodeRows, Split, Work

_MAX_SPLITS = 32
# A mixed step has room for every sequence, however few of them decode. So it is split as if a quarter did.
_MIXED_STEP_FACTOR = 4


class Call(NamedTuple):
    """The arguments of `PagedAttention.attend`."""

    q: Float[Array, "tokens heads dim"]
    pages: Pages
    batch: PagedBatch
    variant: Variant
    sinks: Float[Array, " heads"] | None = None
    chosen: Int[Array, "tokens top_k"] | None = None

    @property
    def group(self) -> int:
        """The heads that share a KV head."""
        return self.q.shape[1] // self.pages.keys.shape[1]

    @property
    def value_dim(self) -> int:
        return self.variant.value_dim or self.q.shape[2]


class Tile(NamedTuple):
    """A program's matrix of queries has `tokens * heads` rows: the heads that share a KV head share its loads."""

    tokens: int
    heads: int


class Attended(NamedTuple):
    """A launch's results: a row for each token or, if it splits keys, for each share of each block in turn.

    A share that has no keys writes a log-sum-exp of minus infinity, and no values.
    """

    values: Any  # [rows, heads, value_dim]
    lse: Any  # [rows, heads, lanes], with the log-sum-exp in the first lane; or None.


@dataclasses.dataclass(frozen=True)
class Launches(PagedAttention):
    """Attributes:
    least_share: The fewest keys that are worth a program of their own.
    """

    expands_prompts = True
    lse_lanes: ClassVar[int] = 1
    least_share: int = 256

    def tile(self, call: Call, *, one_token: bool) -> Tile:
        raise NotImplementedError

    def programs_at_once(self, call: Call) -> int:
        return PROGRAMS_TO_FILL_A_GPU

    def launch(self, call: Call, blocks: Work, tile: Tile, split: Split, out: Attended) -> Attended:
        """Attend. `out` has the results' shapes."""
        raise NotImplementedError

    def merge(self, shares: Attended, blocks: Work, out: Attended) -> Attended:
        """Join each block's shares in its token's row. `out` has the results' shapes, or arrays to write into."""
        raise NotImplementedError

    def attend(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, sinks: Array | None, chosen: Array | None
    ) -> Array:
        return self._attend(Call(q, pages, batch, variant, sinks, chosen), past_only=False).values

    def attend_to_past(self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant) -> tuple[Array, Array]:
        values, lse = self._attend(Call(q, pages, batch, variant), past_only=True)
        return values, lse[..., 0]

    def _attend(self, call: Call, *, past_only: bool) -> Attended:
        batch, tokens = call.batch, len(call.q)
        out = self._shapes(call, tokens, lse=past_only)
        if batch.decode_only and not past_only:
            rows = DecodeRows(batch.query_lens, batch.kv_lens)
            return self._attend_singly(call, rows, self._split(call, tokens), out)
        if call.chosen is not None:  # No two tokens share their keys.
            return self._attend_singly(call, work.every_token(batch, tokens, 1), self._split(call, tokens), out)

        tile = self.tile(call, one_token=False)
        blocks, singles = work.every_token(batch, tokens, tile.tokens), work.single_tokens(batch)
        if past_only:
            blocks, singles = (work.seeing_only_the_past(some, batch) for some in (blocks, singles))
        split = self._split(call, pl.cdiv(singles.size, _MIXED_STEP_FACTOR))
        if split.shares == 1:
            return self.launch(call, blocks, tile, split, out)
        decodes = (batch.query_lens[blocks.sequence] == 1) & (blocks.end > 0)
        return self._attend_singly(call, singles, split, self.launch(call, blocks.only(~decodes), tile, Split(), out))

    def _attend_singly(self, call: Call, blocks: Work, split: Split, out: Attended) -> Attended:
        """For blocks of one token."""
        tile = self.tile(call, one_token=True)
        if split.shares == 1:
            return self.launch(call, blocks, tile, split, out)
        shares = self.launch(call, blocks, tile, split, self._shapes(call, blocks.size * split.shares, lse=True))
        return self.merge(shares, blocks, out)

    def _split(self, call: Call, rows: int) -> Split:
        """One that gives so many rows enough programs to fill the GPU."""
        programs = rows * call.pages.keys.shape[1] * pl.cdiv(call.group, self.tile(call, one_token=True).heads)
        reach = (call.variant.window or call.batch.max_length) if call.chosen is None else call.chosen.shape[1]
        count = min(_MAX_SPLITS, self.programs_at_once(call) // programs, reach // self.least_share)
        return Split(count, self.least_share) if count > 1 else Split()

    def _shapes(self, call: Call, rows: int, *, lse: bool) -> Attended:
        heads = call.q.shape[1]
        return Attended(
            jax.ShapeDtypeStruct((rows, heads, call.value_dim), call.q.dtype),
            jax.ShapeDtypeStruct((rows, heads, self.lse_lanes), jnp.float32) if lse else None,
        )
