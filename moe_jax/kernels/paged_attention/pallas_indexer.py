"""The indexer's choice of keys for Pallas's Triton lowering: one kernel scores them, and one picks the best.

Nothing is sorted. The second kernel finds each token's `top_k`th score by counting, and then keeps what reaches it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU
from moe_jax.kernels.paged_attention import work
from moe_jax.kernels.paged_attention.batch import PagedBatch, slice_tokens
from moe_jax.kernels.paged_attention.pallas_tiles import MIN_SIDE, find_rows, lanes, load_tile
from moe_jax.kernels.paged_attention.variant import Queries
from moe_jax.kernels.paged_attention.work import DecodeRows, Split, Work, divide

SCORES_AT_ONCE = 2**26  # 256 MiB. A step that would need more takes its tokens in several rounds.
_LEAST_SHARE = 1024  # The fewest keys that are worth a program of their own.
_COUNTED_AT_ONCE = 2048
_LOWEST = -(2**31)


def choose_keys(
    queries: Queries, index_keys: Array, batch: PagedBatch, top_k: int, *, interpret: bool
) -> Int[Array, "tokens top_k"]:
    tokens = len(queries.heads)
    at_once = max(1, SCORES_AT_ONCE // batch.max_length)
    chosen = None
    for first in range(0, tokens, at_once):
        count = min(at_once, tokens - first)
        part = batch if count == tokens else slice_tokens(batch, first, first + count)
        ranks = _score(queries, index_keys, part, first, count, top_k, chosen, interpret)
        chosen = pl.pallas_call(
            functools.partial(_select, first=first),
            out_shape=jax.ShapeDtypeStruct((tokens, top_k), jnp.int32),
            grid=(count,),
            input_output_aliases={} if chosen is None else {0: 0},
            compiler_params=plt.CompilerParams(num_warps=8, num_stages=1),
            interpret=interpret,
            name="moe_select_keys",
        )(chosen, _blocks(part, count, 1), ranks)
    assert chosen is not None
    return chosen


def _blocks(batch: PagedBatch, tokens: int, size: int) -> Work:
    return DecodeRows(batch.query_lens, batch.kv_lens) if batch.decode_only else work.every_token(batch, tokens, size)


def _score(
    queries: Queries,
    index_keys: Array,
    batch: PagedBatch,
    first: int,
    count: int,
    top_k: int,
    after: Array | None,
    interpret: bool,
) -> Int[Array, "count max_length"]:
    """The scores of `count` tokens from `first`, as integers that rank alike. Only those that matter are written.

    `after` is an operand that is never read. It keeps XLA from holding two rounds' scores at once.
    """
    assert queries.index_heads is not None
    heads = max(MIN_SIDE, pl.next_power_of_2(queries.index_heads.shape[1]))
    columns, keys = (16, 16) if queries.index_heads.dtype == jnp.float32 else (128, 64)
    size = 1 if batch.decode_only else max(1, columns // heads)
    blocks = _blocks(batch, count, size)
    # Sequences differ in length, so there are several programs for each that a GPU runs at once.
    shares = min(pl.cdiv(16 * PROGRAMS_TO_FILL_A_GPU, blocks.size), pl.cdiv(batch.max_length, _LEAST_SHARE))
    return pl.pallas_call(
        functools.partial(
            _score_block,
            first=first,
            size=size,
            heads=heads,
            keys=keys,
            top_k=top_k,
            page_size=batch.page_size,
            split=Split(shares, _LEAST_SHARE),
        ),
        out_shape=jax.ShapeDtypeStruct((count, batch.max_length), jnp.int32),
        grid=(blocks.size, shares),
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="moe_score_keys",
    )(after, blocks, batch.page_table, queries.index_heads, queries.index_weights, index_keys)


def _score_block(
    _after: Any,
    blocks: Work,
    table_ref: Any,
    q_ref: Any,
    weights_ref: Any,
    keys_ref: Any,
    ranks_ref: Any,
    *,
    first: int,
    size: int,
    heads: int,
    keys: int,
    top_k: int,
    page_size: int,
    split: Split,
) -> None:
    block = blocks.read(pl.program_id(0))
    first_step, steps = split.steps(block.end, keys, pl.program_id(1))

    @pl.when((block.end > top_k) & (steps > 0))  # With no more keys than `top_k`, there is nothing to choose.
    def _() -> None:
        offset, head = divide(jnp.arange(size * heads, dtype=jnp.int32), heads)
        token, real = first + block.first_token + offset, (offset < block.length) & (head < q_ref.shape[1])
        every_lane = lanes(0, q_ref.shape[2])
        q = load_tile(q_ref, token, head[:, None], real, every_lane, q_ref.dtype)
        weights = plt.load(weights_ref.at[token, head], mask=real, other=0.0).astype(jnp.float32)
        column = jnp.arange(size, dtype=jnp.int32)[None, :]

        @pl.loop(first_step, first_step + steps)
        def _(step: Array) -> None:
            position = step * keys + jnp.arange(keys, dtype=jnp.int32)
            written = position < block.end
            rows = find_rows(table_ref, block.sequence, position, written, page_size)
            k = load_tile(keys_ref, rows, 0, written, every_lane, q.dtype)
            by_head = jnp.maximum(einsum("kd,qd->kq", k, q), 0) * weights[None, :]
            plt.store(
                ranks_ref.at[block.first_token + column, position[:, None]],
                _rank(by_head.reshape(keys, size, heads).sum(2)),
                mask=written[:, None] & (column < block.length),
            )


def _rank(scores: Float[Array, "..."]) -> Int[Array, "..."]:
    """Integers in the same order as the scores. Both zeros become 0."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, _LOWEST - bits, bits)


def _select(_written: Any, blocks: Work, ranks_ref: Any, chosen_ref: Any, *, first: int) -> None:
    row, top_k = pl.program_id(0), chosen_ref.shape[1]
    end = blocks.read(row).end
    lane, steps = jnp.arange(_COUNTED_AT_ONCE, dtype=jnp.int32), pl.cdiv(end, jnp.int32(_COUNTED_AT_ONCE))

    def load(step: Array) -> tuple[Array, Array]:
        """Past the end is a rank below any score's."""
        position = step * _COUNTED_AT_ONCE + lane
        return position, plt.load(ranks_ref.at[row, position], mask=position < end, other=_LOWEST)

    def count_reaching(bars: list[Array]) -> list[Array]:
        def add(step: Array, counts: list[Array]) -> list[Array]:
            ranks = load(step)[1]
            return [count + (ranks >= bar).astype(jnp.int32) for count, bar in zip(counts, bars, strict=True)]

        return [count.sum() for count in lax.fori_loop(0, steps, add, [jnp.zeros_like(lane)] * len(bars))]

    @pl.when(end <= top_k)
    def _() -> None:
        slot = jnp.arange(pl.next_power_of_2(top_k), dtype=jnp.int32)
        plt.store(chosen_ref.at[first + row, slot], jnp.where(slot < end, slot, -1), mask=slot < top_k)

    @pl.when(end > top_k)
    def _() -> None:
        def settle_two_bits(i: Array, bar: Array) -> Array:
            """Raise the bar by as many quarters of what is left as `top_k` keys still reach. Sums wrap around."""
            quarter = jnp.int32(2**30) >> (2 * i)
            counts = count_reaching([bar + quarters * quarter for quarters in (1, 2, 3)])
            return bar + quarter * sum((count >= top_k).astype(jnp.int32) for count in counts)

        bar = lax.fori_loop(0, 16, settle_two_bits, jnp.int32(_LOWEST))
        above = jnp.where(bar == 2**31 - 1, 0, count_reaching([bar + 1])[0])

        def keep(step: Array, before: tuple[Array, Array]) -> tuple[Array, Array]:
            """All that is above the bar is kept, and the earliest ties fill the places that are left."""
            (position, ranks), (kept_before, tied_before) = load(step), before
            tied = (ranks == bar).astype(jnp.int32)
            kept = (ranks > bar) | (ranks == bar) & (tied_before + jnp.cumsum(tied) <= top_k - above)
            slot = kept_before + jnp.cumsum(kept.astype(jnp.int32)) - 1
            # The interpreter writes masked lanes back, so they must not point at a slot.
            plt.store(chosen_ref.at[first + row, jnp.where(kept, slot, top_k)], position, mask=kept)
            return kept_before + kept.astype(jnp.int32).sum(), tied_before + tied.sum()

        lax.fori_loop(0, steps, keep, (jnp.int32(0), jnp.int32(0)))
