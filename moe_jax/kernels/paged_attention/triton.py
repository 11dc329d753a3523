"""Paged attention in Triton, where a program serves blocks of queries under one KV head; and the indexer.

The indexer sorts nothing. One kernel scores the keys. Another finds each token's `top_k`th score by counting, and then
keeps what reaches it.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Int

from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU, Target
from moe_jax.kernels.paged_attention.batch import FP8, PagedBatch, Queries, Variant, slice_tokens
from moe_jax.kernels.paged_attention.interface import NO_PEAK, PagedProblem
from moe_jax.kernels.paged_attention.launches import MERGED_AT_ONCE, Launches, PagedCall, Partials, Tile
from moe_jax.kernels.paged_attention.work import Blocks, every_token
from moe_jax.kernels.triton_calls import (
    MIN_SIDE,
    InPlace,
    Pointer,
    add_to_softmax,
    as_bytes_if_fp8,
    decode_fp8,
    dot,
    lanes_of,
    launch,
    load_rows,
    power_of_two,
    row_starts,
    store_rows,
)

SCORES_AT_ONCE = 2**26  # 256 MiB. A step whose indexer would need more takes its tokens in several rounds.
_LEAST_SCORED = 1024  # The fewest keys that are worth a program of their own, when they are only scored.
_MERGED_LANES = 1024  # Of one program, over all its heads.
_MERGED_AT_ONCE = tl.constexpr(MERGED_AT_ONCE)
_COUNTED_AT_ONCE, _LOWEST, _NO_PEAK = tl.constexpr(2048), tl.constexpr(-(2**31)), tl.constexpr(NO_PEAK)


class _TileSizes(NamedTuple):
    """A program's rows of queries, the keys that it takes at a time, and its warps."""

    rows: int
    keys: int
    warps: int


@dataclasses.dataclass(frozen=True)
class _PagedPlan:
    """A program takes a `Tile` of queries through their keys. A `window` or a `top_k` of 0 is none."""

    heads: int
    kv_heads: int
    dim: int
    page_size: int
    table_width: int
    tile_tokens: int
    tile_heads: int
    keys: int
    top_k: int
    value_dim: int = 0
    window: int = 0
    scale: float = 1.0
    keys_first: bool = False
    pool: int = 1


@dataclasses.dataclass(frozen=True)
class Triton(Launches):
    """The kernels, and which way round attention holds its matrices.

    Attributes:
        keys_first: Whether scores are `[keys, queries]` and sums `[lanes, queries]`. Hopper's wgmma shares out the
            rows of a result among warps, and a latent's sums fit their registers only if its lanes are those rows.
    """

    backend = "triton"
    keys_first: bool = False

    @classmethod
    def default(cls, problem: PagedProblem, target: Target) -> Self:
        """FP8 keys pass through registers, which have no room for the 64 that wgmma takes."""
        latent = (problem.dim, problem.value_dim) == (576, 512)
        return cls(keys_first=target.is_hopper and latent and problem.stored in ("bfloat16", "float16"), target=target)

    def _sizes(self, call: PagedCall) -> _TileSizes:
        """Sizes whose accumulator stays in registers."""
        wide = call.value_dim > 128
        if call.q.dtype == jnp.float32:  # No tensor cores, so the operands take registers too.
            return _TileSizes(rows=16, keys=16, warps=8 if wide else 4)
        if self.keys_first:
            return _TileSizes(rows=32, keys=64, warps=8)
        if wide:
            return _TileSizes(rows=32, keys=32, warps=8)
        return _TileSizes(
            rows=64, keys=32 if call.pages.keys.dtype == FP8 else 64, warps=4
        )  # FP8 is widened in registers.

    def tile(self, call: PagedCall, *, one_token: bool) -> Tile:
        rows, keys, _ = self._sizes(call)
        heads = min(power_of_two(call.group), rows)
        return Tile(1, max(heads, MIN_SIDE), keys) if one_token else Tile(rows // heads, heads, keys)

    def programs_per_core(self, call: PagedCall) -> int:
        """With `keys_first`, a program takes most of a core's shared memory."""
        return 1 if self.keys_first else 2

    def launch(self, call: PagedCall, tile: Tile, blocks: Blocks, by_piece: Array | None, out: Partials) -> Partials:
        q, pages, batch, variant, sinks, chosen, _ = call
        plan = _PagedPlan(
            *(q.shape[1], pages.keys.shape[1], q.shape[2], batch.page_size, batch.page_table.shape[1]),
            *(tile.tokens, tile.heads, tile.keys),
            top_k=0 if chosen is None else chosen.shape[1],
            value_dim=call.value_dim,
            window=variant.window or 0,
            scale=float(variant.scale),
            keys_first=self.keys_first,
        )
        pieces = blocks.size if by_piece is None else len(by_piece) - 1
        grid, warps = (pieces * call.head_blocks(tile),), self._sizes(call).warps
        operands = blocks.packed(), by_piece, batch.page_table, q, pages.keys, pages.values, sinks, chosen, *out, plan
        most: dict[str, Any] = {"registers": 255} if chosen is not None and pages.values is not None else {}
        return Partials(*launch(moe_paged_attention, grid, self.target, *operands, warps=warps, stages=2, **most))

    def merge(self, segments: Partials, blocks: Blocks, by_block: Array, out: Partials) -> Partials:
        _, heads, value_dim = segments.values.shape
        at_once = min(power_of_two(heads), max(1, _MERGED_LANES // power_of_two(value_dim)))
        results = out if isinstance(out.values, jax.ShapeDtypeStruct) else jax.tree.map(InPlace, out)
        operands = blocks.packed(), by_block, *segments, *results, heads, at_once, value_dim
        return Partials(*launch(moe_merge_segments, (blocks.size, triton.cdiv(heads, at_once)), self.target, *operands))

    def choose_keys(self, queries: Queries, index_keys: Array, batch: PagedBatch, top_k: int, pool: int = 1) -> Array:
        most_keys = batch.max_length // pool
        tokens, at_once = len(queries.heads), max(1, SCORES_AT_ONCE // most_keys)
        chosen: Any = None
        for first in range(0, tokens, at_once):
            count = min(at_once, tokens - first)
            part = batch if count == tokens else slice_tokens(batch, first, first + count)
            ranks = self._score(
                queries, index_keys, part, range(first, first + count), Variant(1.0, top_k=top_k, pool=pool), chosen
            )
            out = jax.ShapeDtypeStruct((tokens, top_k), jnp.int32) if chosen is None else InPlace(chosen)
            operands = every_token(part, count, 1).packed(), ranks, jnp.array([first]), out, most_keys, top_k, pool
            (chosen,) = launch(moe_select_keys, (count,), self.target, *operands, warps=8)
        return chosen

    def _score(
        self,
        queries: Queries,
        index_keys: Array,
        batch: PagedBatch,
        tokens: range,
        variant: Variant,
        after: Array | None,
    ) -> Int[Array, "tokens keys"]:
        """Some tokens' scores, as integers that rank alike. Only those that matter are written.

        `after` is an operand that is never read. It keeps XLA from holding two rounds' scores at once.
        """
        assert queries.index_heads is not None
        (_, heads, dim), most_keys = queries.index_heads.shape, batch.max_length // variant.pool
        columns, keys = (16, 16) if queries.index_heads.dtype == jnp.float32 else (128, 64)
        head_lanes = power_of_two(heads, MIN_SIDE)
        tile_tokens = 1 if batch.decode_only else max(1, columns // head_lanes)
        blocks = every_token(batch, len(tokens), tile_tokens)
        # Sequences differ in length, so there are several programs for each that a GPU runs at once.
        shares = min(triton.cdiv(16 * PROGRAMS_TO_FILL_A_GPU, blocks.size), triton.cdiv(most_keys, _LEAST_SCORED))
        pages = batch.page_size // variant.pool, batch.page_table.shape[1]
        plan = _PagedPlan(heads, 1, dim, *pages, tile_tokens, head_lanes, keys, variant.top_k or 0, pool=variant.pool)
        inputs = batch.page_table, queries.index_heads, queries.index_weights, index_keys, jnp.array([tokens.start])
        out = jax.ShapeDtypeStruct((len(tokens), most_keys), jnp.int32)
        operands = after, blocks.packed(), *inputs, out, plan, shares, _LEAST_SCORED // keys
        return launch(moe_score_keys, (blocks.size, shares), self.target, *operands, stages=2)[0]

    def score_blocks(self, q: Array, index_keys: Array, batch: PagedBatch, block: int) -> Array:
        (tokens, heads, dim), count = q.shape, triton.cdiv(batch.max_length, block)
        columns, keys = (16, 16) if q.dtype == jnp.float32 else (64, min(64, power_of_two(block, MIN_SIDE)))
        head_lanes = power_of_two(heads, MIN_SIDE if batch.decode_only else 1)
        tile_tokens = 1 if batch.decode_only else max(1, columns // head_lanes)
        blocks = every_token(batch, tokens, tile_tokens)
        shares = min(
            triton.cdiv(16 * PROGRAMS_TO_FILL_A_GPU, blocks.size), triton.cdiv(batch.max_length, _LEAST_SCORED)
        )
        plan = _PagedPlan(heads, 1, dim, batch.page_size, batch.page_table.shape[1], tile_tokens, head_lanes, keys, 0)
        out = jax.ShapeDtypeStruct((tokens, heads, count), jnp.float32)
        operands = blocks.packed(), batch.page_table, q, index_keys, out, plan, shares, block, count
        return launch(moe_score_blocks, (blocks.size, shares), self.target, *operands, stages=2)[0]


@triton.jit
def _read_block(blocks: Pointer, index: tl.tensor) -> tuple:
    """The fields of one of `Blocks.packed`."""
    row = blocks + 6 * index
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4), tl.load(row + 5)


@triton.jit
def _cache_rows(
    table: Pointer, sequence: tl.tensor, position: tl.tensor, valid: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    page = tl.load(table + sequence * plan.table_width + position // plan.page_size, mask=valid, other=0)
    return page * plan.page_size + position % plan.page_size


@triton.jit
def _load_heads(
    array: Pointer,
    rows: tl.tensor,
    valid: tl.tensor,
    start: tl.constexpr,
    stop: tl.constexpr,
    dim: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A range of lanes of some heads, as `dtype`, with zeros wherever they are not valid."""
    lane = start + lanes_of(stop - start)[None, :]
    tile = tl.load(row_starts(as_bytes_if_fp8(array), rows, dim) + lane, mask=valid[:, None] & (lane < stop), other=0)
    if tile.dtype == tl.uint8:
        tile = decode_fp8(tile)
    return tile.to(dtype)


@triton.jit
def _add_scores(scores: tl.tensor, q: tl.tensor, k: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return dot(k, tl.trans(q), scores) if plan.keys_first else dot(q, tl.trans(k), scores)


@triton.jit
def moe_paged_attention(
    blocks: Pointer,
    by_piece: Pointer,
    table: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    sinks: Pointer,
    chosen: Pointer,
    out: Pointer,
    lse_out: Pointer,
    plan: tl.constexpr,
) -> None:
    """A latent key of 512 + 64 lanes is taken in two parts, of which the first is also the value."""
    key_axis: tl.constexpr = 0 if plan.keys_first else 1
    dtype: tl.constexpr = queries.dtype.element_ty
    group: tl.constexpr = plan.heads // plan.kv_heads
    group_tiles: tl.constexpr = (group + plan.tile_heads - 1) // plan.tile_heads
    # Neighbouring programs take the same keys for other heads, and so find them in the L2 cache.
    piece, head_block = (
        tl.program_id(0) // (plan.kv_heads * group_tiles),
        tl.program_id(0) % (plan.kv_heads * group_tiles),
    )
    kv_head, first_member = head_block // group_tiles, head_block % group_tiles * plan.tile_heads
    if by_piece is None:  # The program's own block, if that has any work.
        first, stop = piece, piece + tl.minimum(_read_block(blocks, piece)[3], 1)
    else:
        first, stop = tl.load(by_piece + piece), tl.load(by_piece + piece + 1)
    for index in tl.range(first, stop, disable_licm=True):
        sequence, first_token, first_position, length, start, end = _read_block(blocks, index)
        place = tl.arange(0, plan.tile_tokens * plan.tile_heads)
        offset, member = place // plan.tile_heads, first_member + place % plan.tile_heads
        head, real = kv_head * group + member, (offset < length) & (member < group)
        query_rows = (first_token + offset) * plan.heads + head
        q = _load_heads(queries, query_rows, real & (end > start), 0, plan.value_dim, plan.dim, dtype)
        if plan.dim > plan.value_dim:
            rest_of_q = _load_heads(
                queries, query_rows, real & (end > start), plan.value_dim, plan.dim, plan.dim, dtype
            )
        peak, total = tl.full(place.shape, _NO_PEAK, tl.float32), tl.zeros(place.shape, tl.float32)
        if sinks is not None:  # A sink is a first key with no value. It counts in a first segment only.
            first_key = tl.maximum(first_position - (plan.window - 1), 0) if plan.window else 0
            peak = tl.where(start <= first_key, tl.load(sinks + head, mask=real, other=0).to(tl.float32), peak)
            total += 1
        sums = tl.zeros([q.shape[1], q.shape[0]] if plan.keys_first else q.shape, tl.float32)
        # With wgmma, what the compiler would hoist out of this loop takes more registers than there are.
        for step in tl.range(0, tl.cdiv(end - start, plan.keys), disable_licm=plan.keys_first):
            position = start + step * plan.keys + tl.arange(0, plan.keys)
            written = position < end
            if chosen is not None:
                position = tl.load(chosen + first_token.to(tl.int64) * plan.top_k + position, mask=written, other=-1)
                written = position >= 0
            rows = _cache_rows(table, sequence, position, written, plan) * plan.kv_heads + kv_head
            k = _load_heads(keys, rows, written, 0, plan.value_dim, plan.dim, dtype)
            v = k if values is None else _load_heads(values, rows, written, 0, plan.value_dim, plan.dim, dtype)
            scores = _add_scores(None, q, k, plan)
            if plan.dim > plan.value_dim:
                rest_of_k = _load_heads(keys, rows, written, plan.value_dim, plan.dim, plan.dim, dtype)
                scores = _add_scores(scores, rest_of_q, rest_of_k, plan)
            visible = tl.expand_dims(written, 1 - key_axis)
            if plan.tile_tokens > 1:  # A lone token sees every key in its range.
                distance = tl.expand_dims(first_position + offset, key_axis) - tl.expand_dims(position, 1 - key_axis)
                visible &= (distance >= 0) & (distance < plan.window) if plan.window else distance >= 0
            scores = tl.where(visible, scores * plan.scale, -float("inf"))
            weights, decay, peak, total = add_to_softmax(scores, peak, total, key_axis)
            sums *= tl.expand_dims(decay, key_axis)
            sums = dot(tl.trans(v), weights.to(dtype), sums) if plan.keys_first else dot(weights.to(dtype), v, sums)

        result = (sums / tl.expand_dims(tl.where(total == 0, 1.0, total), key_axis)).to(dtype)
        result = tl.trans(result) if plan.keys_first else result
        out_rows = query_rows if by_piece is None else (index + offset) * plan.heads + head
        store_rows(out, out_rows, real, lanes_of(plan.value_dim), plan.value_dim, result)
        if lse_out is not None:
            tl.store(lse_out + out_rows, peak + tl.log(total), mask=real)


@triton.jit
def moe_merge_segments(
    blocks: Pointer,
    by_block: Pointer,
    segment_values: Pointer,
    segment_lses: Pointer,
    out: Pointer,
    lse_out: Pointer,
    heads: tl.constexpr,
    heads_at_once: tl.constexpr,
    value_dim: tl.constexpr,
) -> None:
    """An online softmax, in which a segment's log-sum-exp is its score, and its result is its value."""
    _, token, _, length, _, _ = _read_block(blocks, tl.program_id(0))
    if length > 0:
        head, lane = tl.program_id(1) * heads_at_once + tl.arange(0, heads_at_once), lanes_of(value_dim)
        peak, total = tl.full(head.shape, _NO_PEAK, tl.float32), tl.zeros(head.shape, tl.float32)
        sums = tl.zeros([heads_at_once, lane.shape[0]], tl.float32)
        stop = tl.load(by_block + tl.program_id(0) + 1)
        for first in range(tl.load(by_block + tl.program_id(0)), stop, _MERGED_AT_ONCE):
            segment = first + tl.arange(0, _MERGED_AT_ONCE)[:, None]
            rows, real = segment * heads + head[None, :], (segment < stop) & (head < heads)[None, :]
            lse = tl.load(segment_lses + rows, mask=real, other=-float("inf"))
            places = segment_values + rows.to(tl.int64)[:, :, None] * value_dim + lane[None, None, :]
            values = tl.load(places, mask=real[:, :, None] & (lane < value_dim)[None, None, :], other=0)
            weights, decay, peak, total = add_to_softmax(lse, peak, total, 0)
            sums = sums * decay[:, None] + tl.sum(weights[:, :, None] * values.to(tl.float32), 0)
        result = sums / tl.where(total == 0, 1.0, total)[:, None]
        store_rows(out, token * heads + head, head < heads, lane, value_dim, result)
        if lse_out is not None:
            tl.store(lse_out + token * heads + head, peak + tl.log(total), mask=head < heads)


@triton.jit
def moe_score_keys(
    after: Pointer,
    blocks: Pointer,
    table: Pointer,
    queries: Pointer,
    head_weights: Pointer,
    keys: Pointer,
    tokens_before: Pointer,
    ranks: Pointer,
    plan: tl.constexpr,
    shares: tl.constexpr,
    least_steps: tl.constexpr,
) -> None:
    """A block's keys are divided among `shares` programs. Each takes at least `least_steps`, so some may take none."""
    sequence, first_token, _, length, _, end = _read_block(blocks, tl.program_id(0))
    end //= plan.pool
    each = tl.maximum(tl.cdiv(tl.cdiv(end, plan.keys), shares), least_steps)
    first_step = tl.program_id(1) * each
    steps = tl.minimum(tl.cdiv(end, plan.keys) - first_step, each)
    if (end > plan.top_k) & (steps > 0):  # With no more keys than `top_k`, there is nothing to choose.
        place, own = tl.arange(0, plan.tile_tokens * plan.tile_heads), tl.arange(0, plan.tile_tokens)
        offset, head = place // plan.tile_heads, place % plan.tile_heads
        query_rows = (tl.load(tokens_before) + first_token + offset) * plan.heads + head
        real = (offset < length) & (head < plan.heads)
        q = load_rows(queries, query_rows, real, lanes_of(plan.dim), plan.dim)
        weights = tl.load(head_weights + query_rows, mask=real, other=0).to(tl.float32)
        out = ranks + ((first_token + own).to(tl.int64) * (plan.table_width * plan.page_size))[None, :]
        for step in range(first_step, first_step + steps):
            position = step * plan.keys + tl.arange(0, plan.keys)
            rows = _cache_rows(table, sequence, position, position < end, plan)
            k = _load_heads(keys, rows, position < end, 0, plan.dim, plan.dim, q.dtype)
            by_head = tl.maximum(dot(k, tl.trans(q)), 0.0) * weights[None, :]
            scores = tl.sum(tl.reshape(by_head, [plan.keys, plan.tile_tokens, plan.tile_heads]), 2)
            bits = scores.to(tl.int32, bitcast=True)
            rank = tl.where(bits < 0, _LOWEST - bits, bits)  # In the scores' order. Both zeros become 0.
            tl.store(out + position[:, None], rank, mask=(position < end)[:, None] & (own < length)[None, :])


@triton.jit
def moe_score_blocks(
    blocks: Pointer,
    table: Pointer,
    queries: Pointer,
    keys: Pointer,
    out: Pointer,
    plan: tl.constexpr,
    shares: tl.constexpr,
    size: tl.constexpr,
    count: tl.constexpr,
) -> None:
    """`shares` programs take turns at the blocks of `size` keys that a block of queries sees."""
    sequence, first_token, first_position, length, _, end = _read_block(blocks, tl.program_id(0))
    place = tl.arange(0, plan.tile_tokens * plan.tile_heads)
    offset, head = place // plan.tile_heads, place % plan.tile_heads
    query_rows, real = (first_token + offset) * plan.heads + head, (offset < length) & (head < plan.heads)
    q = load_rows(queries, query_rows, real, lanes_of(plan.dim), plan.dim)
    for number in range(tl.program_id(1), tl.cdiv(end, size), shares):
        best, stop = tl.full(place.shape, -float("inf"), tl.float32), tl.minimum(end, (number + 1) * size)
        for start in range(0, size, plan.keys):
            position = number * size + start + tl.arange(0, plan.keys)
            rows = _cache_rows(table, sequence, position, position < stop, plan)
            k = _load_heads(keys, rows, position < stop, 0, plan.dim, plan.dim, q.dtype)
            visible = (position < stop)[:, None] & (position[:, None] <= (first_position + offset)[None, :])
            best = tl.maximum(best, tl.max(tl.where(visible, dot(k, tl.trans(q)), -float("inf")), 0))
        tl.store(out + query_rows.to(tl.int64) * count + number, best, mask=real)


@triton.jit
def _load_ranks(ranks: Pointer, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Past the end is a rank below any score's."""
    position = start + tl.arange(0, _COUNTED_AT_ONCE)
    return tl.load(ranks + position, mask=position < end, other=_LOWEST)


@triton.jit
def _count_reaching(ranks: Pointer, end: tl.tensor, bar: tl.tensor, gap: tl.tensor) -> tuple:
    """How many ranks reach each of the three bars that are one, two and three gaps above `bar`."""
    low = tl.zeros([_COUNTED_AT_ONCE], tl.int32)
    middle, high = low, low
    for start in range(0, end, _COUNTED_AT_ONCE):
        rank = _load_ranks(ranks, start, end)
        low += (rank >= bar + gap).to(tl.int32)
        middle += (rank >= bar + 2 * gap).to(tl.int32)
        high += (rank >= bar + 3 * gap).to(tl.int32)
    return tl.sum(low), tl.sum(middle), tl.sum(high)


@triton.jit
def moe_select_keys(
    blocks: Pointer,
    all_ranks: Pointer,
    tokens_before: Pointer,
    out: Pointer,
    most_keys: tl.constexpr,
    top_k: tl.constexpr,
    pool: tl.constexpr,
) -> None:
    row, end = tl.program_id(0).to(tl.int64), _read_block(blocks, tl.program_id(0))[5] // pool
    ranks, chosen = all_ranks + row * most_keys, out + (tl.load(tokens_before) + row) * top_k
    if end <= top_k:
        place = lanes_of(top_k)
        tl.store(chosen + place, tl.where(place < end, place, -1), mask=place < top_k)
    else:
        # Each round raises the bar by as many quarters of what is left as `top_k` keys still reach. Sums wrap around.
        bar, quarter = tl.full([], _LOWEST, tl.int32), tl.full([], 2**30, tl.int32)
        for _ in range(16):
            low, middle, high = _count_reaching(ranks, end, bar, quarter)
            bar += quarter * tl.where(high >= top_k, 3, tl.where(middle >= top_k, 2, tl.where(low >= top_k, 1, 0)))
            quarter >>= 2
        above = tl.where(bar == 2**31 - 1, 0, _count_reaching(ranks, end, bar, 1)[0])

        # All that is above the bar is kept, and the earliest ties fill the places that are left.
        kept_before, tied_before = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
        for start in range(0, end, _COUNTED_AT_ONCE):
            rank = _load_ranks(ranks, start, end)
            tied = (rank == bar).to(tl.int32)
            kept = (rank > bar) | (rank == bar) & (tied_before + tl.cumsum(tied, 0) <= top_k - above)
            slot = kept_before + tl.cumsum(kept.to(tl.int32), 0) - 1
            tl.store(chosen + slot, start + tl.arange(0, _COUNTED_AT_ONCE), mask=kept)
            kept_before, tied_before = kept_before + tl.sum(kept.to(tl.int32)), tied_before + tl.sum(tied)
