"""What each program of a GPU kernel does: a block of queries, and a share of the keys that they see."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.paged_attention.batch import PagedBatch, query_blocks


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


class Split(NamedTuple):
    """A block's keys are shared among `shares` programs. Each takes at least `least` keys, so some may take none."""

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
