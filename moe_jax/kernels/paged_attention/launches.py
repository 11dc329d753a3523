"""The launches that one call of a GPU kernel takes, and what each program of them does.

A few decoding sequences would leave most of a GPU idle, so each one's keys are split among programs, and a second
launch merges their results. In a mixed step, the prompts and the padding have a launch of their own before those two.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU
from moe_jax.kernels.paged_attention.batch import PagedBatch, Pages, Variant, query_blocks
from moe_jax.kernels.paged_attention.interface import PagedAttention

_MAX_SPLITS = 32
# A mixed step has room for every sequence, however few of them decode. So it is split as if a quarter did.
_MIXED_STEP_FACTOR = 4


class Blocks(NamedTuple):
    """Runs of consecutive queries, each within one sequence. A block of length 0 has no work."""

    sequence: Int[Array, "*blocks"]
    first_token: Int[Array, "*blocks"]
    first_position: Int[Array, "*blocks"]
    length: Int[Array, "*blocks"]
    end: Int[Array, "*blocks"]  # One past the last key that it sees. Padding tokens see none, and so get zeros.

    @property
    def size(self) -> int:
        return self.length.shape[0]

    def read(self, block: Array) -> "Blocks":
        """One block's scalars. In a kernel, the fields are references."""
        return Blocks._make(field[block] for field in self)

    def only(self, wanted: Bool[Array, " blocks"]) -> "Blocks":
        return self._replace(length=jnp.where(wanted, self.length, 0))


class DecodeRows(NamedTuple):
    """A decode step's blocks, which a kernel can work out from the batch's own arrays, with no launch before it."""

    query_lens: Int[Array, " tokens"]
    kv_lens: Int[Array, " tokens"]

    @property
    def size(self) -> int:
        return self.kv_lens.shape[0]

    def read(self, block: Array) -> Blocks:
        end = self.kv_lens[block] * self.query_lens[block]
        return Blocks(sequence=block, first_token=block, first_position=end - 1, length=jnp.int32(1), end=end)


type Work = Blocks | DecodeRows


def every_token(batch: PagedBatch, tokens: int, size: int) -> Blocks:
    """Blocks of at most `size` tokens that cover the step, its padding included."""
    # The padding is cut up as one more sequence, whose positions are all below zero.
    padded = dataclasses.replace(
        batch,
        query_lens=jnp.append(batch.query_lens, tokens - batch.query_lens.sum()),
        kv_lens=jnp.append(batch.kv_lens, 0),
        decode_only=False,
    )
    blocks = query_blocks(padded, tokens, size)
    sequence = jnp.minimum(blocks.sequence, len(batch.query_lens) - 1)
    return Blocks(sequence, blocks.first_token, blocks.first_position, blocks.length, jnp.maximum(blocks.end, 0))


def single_tokens(batch: PagedBatch) -> Blocks:
    """A block for each sequence. Only those that add one token have work."""
    lens = batch.query_lens
    sequence = jnp.arange(len(lens), dtype=jnp.int32)
    return Blocks(sequence, jnp.cumsum(lens) - lens, batch.kv_lens - 1, lens, batch.kv_lens).only(lens == 1)


def seeing_only_the_past(blocks: Blocks, batch: PagedBatch) -> Blocks:
    """The blocks, with their keys cut off before this step's. One that is left with no key has no work."""
    end = jnp.minimum(blocks.end, (batch.kv_lens - batch.query_lens)[blocks.sequence])
    return blocks._replace(end=end).only(end > 0)


class KeySplit(NamedTuple):
    """How a block's keys are shared among `shares` programs. Each takes at least `least`, so some may take none."""

    shares: int = 1
    least: int = 0

    def steps(self, keys: Array, keys_per_step: int, share: Array) -> tuple[Array, Array]:
        """The first step that a share takes, and how many it takes."""
        total = _divide_up(keys, keys_per_step)
        each = jnp.maximum(_divide_up(total, self.shares), self.least // keys_per_step)
        return share * each, jnp.clip(total - share * each, 0, each)


def _divide_up(x: Array, divisor: int) -> Array:
    return lax.div(x + (divisor - 1), jnp.int32(divisor))


def divide(x: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` for what is never negative, which spares a kernel the correction for signs."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))


class PagedCall(NamedTuple):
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


class Partials(NamedTuple):
    """A launch's results: a row for each token or, if it splits keys, for each share of each block in turn.

    A share that has no keys writes a log-sum-exp of minus infinity, and no values.
    """

    values: Any  # [rows, heads, value_dim]
    lse: Any = None  # [rows, heads, lanes], with the log-sum-exp in the first lane; or None.


@dataclasses.dataclass(frozen=True)
class Launches(PagedAttention):
    """The part of a GPU backend that decides which launches a call takes.

    Attributes:
        least_share: The fewest keys that are worth a program of their own.
    """

    expands_prompts = True
    lse_lanes: ClassVar[int] = 1
    least_share: int = 256

    def tile(self, call: PagedCall, *, one_token: bool) -> Tile:
        raise NotImplementedError

    def programs_at_once(self, call: PagedCall) -> int:
        return PROGRAMS_TO_FILL_A_GPU

    def launch(self, call: PagedCall, blocks: Work, tile: Tile, split: KeySplit, out: Partials) -> Partials:
        """Attend. `out` has the results' shapes."""
        raise NotImplementedError

    def merge(self, shares: Partials, blocks: Work, out: Partials) -> Partials:
        """Join each block's shares in its token's row. `out` has the results' shapes, or arrays to write into."""
        raise NotImplementedError

    def attend(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, sinks: Array | None, chosen: Array | None
    ) -> Array:
        return self._attend(PagedCall(q, pages, batch, variant, sinks, chosen), past_only=False).values

    def attend_to_past(self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant) -> tuple[Array, Array]:
        values, lse = self._attend(PagedCall(q, pages, batch, variant), past_only=True)
        return values, lse[..., 0]

    def _attend(self, call: PagedCall, *, past_only: bool) -> Partials:
        batch, tokens = call.batch, len(call.q)
        out = self._shapes(call, tokens, lse=past_only)
        if batch.decode_only and not past_only:
            rows = DecodeRows(batch.query_lens, batch.kv_lens)
            return self._attend_singly(call, rows, self._split(call, tokens), out)
        if call.chosen is not None:  # No two tokens share their keys.
            return self._attend_singly(call, every_token(batch, tokens, 1), self._split(call, tokens), out)

        tile = self.tile(call, one_token=False)
        blocks, singles = every_token(batch, tokens, tile.tokens), single_tokens(batch)
        if past_only:
            blocks, singles = (seeing_only_the_past(some, batch) for some in (blocks, singles))
        split = self._split(call, math.ceil(singles.size / _MIXED_STEP_FACTOR))
        if split.shares == 1:
            return self.launch(call, blocks, tile, split, out)
        decodes = (batch.query_lens[blocks.sequence] == 1) & (blocks.end > 0)
        prompts = self.launch(call, blocks.only(~decodes), tile, KeySplit(), out)
        return self._attend_singly(call, singles, split, prompts)

    def _attend_singly(self, call: PagedCall, blocks: Work, split: KeySplit, out: Partials) -> Partials:
        """For blocks of one token."""
        tile = self.tile(call, one_token=True)
        if split.shares == 1:
            return self.launch(call, blocks, tile, split, out)
        shares = self.launch(call, blocks, tile, split, self._shapes(call, blocks.size * split.shares, lse=True))
        return self.merge(shares, blocks, out)

    def _split(self, call: PagedCall, rows: int) -> KeySplit:
        """One that gives so many rows enough programs to fill the GPU."""
        programs = rows * call.pages.keys.shape[1] * math.ceil(call.group / self.tile(call, one_token=True).heads)
        reach = (call.variant.window or call.batch.max_length) if call.chosen is None else call.chosen.shape[1]
        count = min(_MAX_SPLITS, self.programs_at_once(call) // programs, reach // self.least_share)
        return KeySplit(count, self.least_share) if count > 1 else KeySplit()

    def _shapes(self, call: PagedCall, rows: int, *, lse: bool) -> Partials:
        heads = call.q.shape[1]
        return Partials(
            jax.ShapeDtypeStruct((rows, heads, call.value_dim), call.q.dtype),
            jax.ShapeDtypeStruct((rows, heads, self.lse_lanes), jnp.float32) if lse else None,
        )
