"""What the programs of a GPU kernel are given to do: blocks of queries, and a list that shares their keys out evenly.

All of it depends only on a step's lengths, and on nothing of one layer's. So XLA computes it once for all the layers.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.paged_attention.batch import PagedBatch, query_blocks

_STEPS_TO_START = 1  # What it costs a program to take up another query and write its result, in steps through keys.


class Blocks(NamedTuple):
    """Runs of consecutive queries, each within one sequence, and their keys. A block of length 0 has no work."""

    sequence: Int[Array, "*blocks"]
    first_token: Int[Array, "*blocks"]
    first_position: Int[Array, "*blocks"]
    length: Int[Array, "*blocks"]
    start: Int[Array, "*blocks"]  # The first key to read: a position, or a place in a token's list of chosen keys.
    end: Int[Array, "*blocks"]  # One past the last. Padding tokens have none, and so get zeros.

    @property
    def size(self) -> int:
        return self.length.shape[0]

    def packed(self) -> Int[Array, "blocks fields"]:
        """As a kernel takes them. Apart, a field that is a constant would cost every layer a launch to fill it."""
        return jnp.stack(self, 1)

    def only(self, wanted: Bool[Array, " blocks"]) -> "Blocks":
        return self._replace(length=jnp.where(wanted, self.length, 0))


def every_token(batch: PagedBatch, tokens: int, size: int) -> Blocks:
    """Blocks of at most `size` tokens that cover the step, its padding included."""
    if batch.decode_only:
        index, end = jnp.arange(tokens, dtype=jnp.int32), jnp.asarray(batch.kv_lens * batch.query_lens)
        return Blocks(index, index, end - 1, jnp.ones_like(end), jnp.zeros_like(end), end)
    # The padding is cut up as one more sequence, whose positions are all below zero.
    padded = dataclasses.replace(
        batch,
        query_lens=jnp.append(batch.query_lens, tokens - batch.query_lens.sum()),
        kv_lens=jnp.append(batch.kv_lens, 0),
    )
    blocks = query_blocks(padded, tokens, size)
    sequence, end = jnp.minimum(blocks.sequence, len(batch.query_lens) - 1), jnp.maximum(blocks.end, 0)
    return Blocks(sequence, blocks.first_token, blocks.first_position, blocks.length, jnp.zeros_like(end), end)


def single_tokens(batch: PagedBatch) -> Blocks:
    """A block for each sequence. Only those that add one token have work."""
    lens, end = batch.query_lens, jnp.asarray(batch.kv_lens)
    sequence = jnp.arange(len(lens), dtype=jnp.int32)
    return Blocks(sequence, jnp.cumsum(lens) - lens, end - 1, lens, jnp.zeros_like(end), end).only(lens == 1)


def seeing_only_the_past(blocks: Blocks, batch: PagedBatch) -> Blocks:
    """The blocks, with their keys cut off before this step's. One that is left with no key has no work."""
    end = jnp.minimum(blocks.end, (batch.kv_lens - batch.query_lens)[blocks.sequence])
    return blocks._replace(end=end).only(end > blocks.start)


class WorkList(NamedTuple):
    """Blocks' keys, laid end to end and cut into equal pieces. A segment is the part of one block in one piece.

        blocks     | 0 | 1 |           2           | 3 |
        pieces     |     0     |     1     |     2     |
        segments   | 0 | 1 | 2 |     3     |   4   | 5 |

    Attributes:
        segments: In order, and each with at least one key. Those after the last piece's hold anything.
        by_piece: Piece `i` has the segments from `by_piece[i]` up to `by_piece[i + 1]`.
        by_block: The same for each block.
    """

    segments: Blocks
    by_piece: Int[Array, " pieces_and_one"]
    by_block: Int[Array, " blocks_and_one"]


def share_out(blocks: Blocks, pieces: int, keys_per_step: int, least_keys: int) -> WorkList:
    """Cut between whole steps. A piece has room for at least `least_keys`, so with few keys the last ones are empty."""
    keys = jnp.where(blocks.length > 0, jnp.maximum(blocks.end - blocks.start, 0), 0)
    steps = (keys + keys_per_step - 1) // keys_per_step
    # Along the line, a block takes the cost of starting it, and then its steps, from `first` up to `stop`.
    bounds = _bounds(jnp.where(steps > 0, steps + _STEPS_TO_START, 0))
    first, stop = bounds[1:] - steps, bounds[1:]
    size = jnp.maximum((bounds[-1] + pieces - 1) // pieces, least_keys // keys_per_step + _STEPS_TO_START)
    by_block = _bounds(jnp.where(steps > 0, (stop - 1) // size - first // size + 1, 0))

    segment = jnp.arange(blocks.size + pieces - 1, dtype=jnp.int32)  # Each cut adds at most one.
    block = (by_block[1:-1] <= segment[:, None]).sum(1, dtype=jnp.int32)
    piece = first[block] // size + segment - by_block[block]
    whole = Blocks._make(field[block] for field in blocks)
    cut = whole.start + (piece * size - first[block]) * keys_per_step  # Where the piece starts, in the block's keys.
    segments = whole._replace(
        start=jnp.maximum(whole.start, cut), end=jnp.minimum(whole.end, cut + size * keys_per_step)
    )
    earlier = (piece < jnp.arange(pieces + 1)[:, None]) & (segment < by_block[-1])
    return WorkList(segments, earlier.sum(1, dtype=jnp.int32), by_block)


def _bounds(sizes: Int[Array, " n"]) -> Int[Array, " n_and_one"]:
    """0, and then the running sums. On a GPU this is one launch, where `cumsum` takes several."""
    before = jnp.arange(len(sizes)) < jnp.arange(len(sizes) + 1)[:, None]
    return jnp.where(before, sizes, 0).sum(1, dtype=jnp.int32)
