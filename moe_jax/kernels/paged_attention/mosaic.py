"""Paged attention for Hopper in Mosaic GPU. A program takes 64 rows of queries through its keys, 64 at a time.

TMA copies the next pages into one stage of shared memory while wgmma reads the other. The lead warpgroup does nearly
everything: it asks for pages, scores them, and sums their values.

A latent value has 512 lanes, and one warpgroup's registers hold the sums of 256. So, as in FlashMLA, a second warpgroup
sums the other half, with weights that the lead leaves in shared memory. The two take turns at those weights:

    lead     scores ─ writes weights ─ `weights_ready` ─ sums its half ─ waits ─ refills the stage
    second                             waits ─ sums its half ─ `weights_used`

A program that follows a work list does all this for one segment after another, with the same buffers and barriers. So
a segment must leave nothing behind: every copy that it starts is waited for, and so is every arrival at a barrier. It
ends with one more turn, in which the lead hands over the softmax's divisors, and the second warpgroup answers only when
its results have left the queries' buffer.

No wgmma is left in flight: reading its accumulator waits for it, and each is read before its operands are given up.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.devices import Target
from moe_jax.kernels.paged_attention.batch import FP8, Variant
from moe_jax.kernels.paged_attention.interface import NO_PEAK, PagedProblem
from moe_jax.kernels.paged_attention.launches import MERGED_AT_ONCE, Launches, PagedCall, Partials, Tile
from moe_jax.kernels.paged_attention.work import Blocks

ROWS = KEYS = 64
TILE_ROWS = 8  # Shared memory is laid out in tiles of this many rows, and a copy moves whole tiles.
LSE_LANES = 8  # The narrowest matrix that a warpgroup can hold.
_STAGES = 2
_WIDEST_SUM = 256
_LOG2_E = math.log2(math.e)  # Scores are kept in base 2, whose exponential is one instruction.
_THREADS = 128  # Of a warpgroup. Each holds an equal part of any vector.


class Mosaic(Launches):
    """Hopper's kernel, for 16-bit attention with no indexer."""

    backend = "mosaic"
    lse_lanes = LSE_LANES

    @classmethod
    def suits(cls, problem: PagedProblem, target: Target) -> bool:
        """TMA copies boxes of 8 rows, so it cannot gather chosen keys. The widths are those that fit shared memory."""
        widths = {(64, None), (128, None), (576, 512)}
        return (
            problem.dtype in ("bfloat16", "float16")
            and problem.stored in (problem.dtype, FP8.name)
            and problem.indexer is None
            and (problem.dim, problem.value_dim) in widths
            and problem.heads // problem.kv_heads % TILE_ROWS == 0
            and problem.page_size % TILE_ROWS == 0
        )

    def tile(self, call: PagedCall, *, one_token: bool) -> Tile:
        heads = math.gcd(call.group, ROWS)
        return Tile(1 if one_token else ROWS // heads, heads, KEYS, align=math.gcd(call.batch.page_size, KEYS))

    def programs_per_core(self, call: PagedCall) -> int:
        """A latent program takes all of a core's shared memory."""
        return 1 if call.pages.values is None else 2

    def launch(self, call: PagedCall, tile: Tile, blocks: Blocks, by_piece: Array | None, out: Partials) -> Partials:
        plan = _HopperPlan(tile, call.variant, call.batch.page_size, call.q.shape[2])
        pieces = blocks.size if by_piece is None else len(by_piece) - 1

        def in_boxes(rows: jax.Array) -> jax.Array:
            return rows.reshape(-1, plan.box, *rows.shape[1:])

        return plgpu.kernel(
            functools.partial(attend, plan),
            out_type=[out],
            scratch_types=[scratch(plan, call.q.dtype, call.pages.keys.dtype)],
            grid=(pieces * call.head_blocks(tile),),
            grid_names=("program",),
            num_threads=plan.warpgroups,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
            interpret=self.target.mosaic_interpreter,
            kernel_name="moe_mosaic_attention",
        )(
            blocks.packed(),
            by_piece,
            call.batch.page_table,
            call.q,
            *jax.tree.map(in_boxes, (call.pages.keys, call.pages.values)),
            call.sinks,
        )[0]

    def merge(self, segments: Partials, blocks: Blocks, by_block: Array, out: Partials) -> Partials:
        """A program takes one head, or two if they are narrow."""
        _, heads, value_dim = segments.values.shape
        at_once = pl.cdiv(_THREADS, value_dim)
        kernel = functools.partial(
            plgpu.kernel,
            functools.partial(_merge, heads=at_once, value_dim=value_dim),
            grid=(blocks.size * (heads // at_once),),
            grid_names=("program",),
            interpret=self.target.mosaic_interpreter,
            kernel_name="moe_mosaic_merge",
        )
        if isinstance(out.values, jax.ShapeDtypeStruct):
            (merged,) = kernel(out_type=[jax.eval_shape(_flat, out)])(blocks.packed(), by_block, _flat(segments))
        else:
            refs = jax.tree.map(jax.new_ref, _flat(out))
            kernel()(blocks.packed(), by_block, _flat(segments), refs)
            merged = jax.tree.map(jax.freeze, refs)
        return merged._replace(values=merged.values.reshape(out.values.shape))


class _HopperPlan(NamedTuple):
    """What is fixed when the kernel is compiled."""

    tile: Tile
    variant: Variant
    page_size: int
    dim: int

    @property
    def latent(self) -> bool:
        return self.variant.value_dim is not None

    @property
    def warpgroups(self) -> int:
        return pl.cdiv(self.variant.value_dim or self.dim, _WIDEST_SUM)

    @property
    def parts(self) -> list[Any]:
        """A key's lanes, in parts that each have a buffer. A latent key's first two are also its value."""
        return [pl.ds(start, min(_WIDEST_SUM, self.dim - start)) for start in range(0, self.dim, _WIDEST_SUM)]

    @property
    def box(self) -> int:
        """The rows of the cache that one copy moves, which all lie in one page."""
        return self.tile.align


class Scratch(NamedTuple):
    """Shared memory. `stages` and `widened` have a buffer for each part of the keys, then one for any values.

    Those of `q` and `widened` have a first axis of size 1, for `_Task.fixed_buffers`.
    """

    q: list[Any]  # A buffer for each part. At the end, the results leave through them.
    stages: list[Any]
    widened: list[Any] | None  # For FP8 pages: the current stage, in the queries' type.
    by_row: Any  # A number for each row: a factor for the second warpgroup's sums, or the log-sum-exp on its way out.
    q_loaded: Any
    stage_loaded: Any
    # For the second warpgroup:
    weights: Any = None
    weights_ready: Any = None
    weights_used: Any = None


def scratch(plan: _HopperPlan, dtype: DTypeLike, stored: DTypeLike) -> Scratch:
    widths = [part.size for part in plan.parts]
    cached = widths if plan.latent else [*widths, plan.dim]
    buffers = Scratch(
        q=[_swizzled((1, ROWS, width), dtype) for width in widths],
        stages=[_swizzled((_STAGES, KEYS, width), stored) for width in cached],
        widened=None if stored == dtype else [_swizzled((1, KEYS, width), dtype) for width in cached],
        by_row=_swizzled((ROWS, LSE_LANES), jnp.float32),
        q_loaded=plgpu.Barrier(num_arrivals=len(widths) * (ROWS // plan.tile.heads)),
        stage_loaded=plgpu.Barrier(num_arrivals=len(cached) * (KEYS // plan.box), num_barriers=_STAGES),
    )
    if plan.warpgroups == 1:
        return buffers
    return buffers._replace(
        weights=_swizzled((ROWS, KEYS), dtype), weights_ready=plgpu.Barrier(), weights_used=plgpu.Barrier()
    )


def _swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    lanes = min(64, shape[-1])  # A tile's width must divide a key's.
    tiling = plgpu.TilingTransform((TILE_ROWS, lanes))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(lanes * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def attend(
    plan: _HopperPlan,
    blocks_ref: Any,
    by_piece: Any,
    table_ref: Any,
    q_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    sinks_ref: Any,
    out: Partials,
    smem: Scratch,
) -> None:
    """`keys_ref` and `values_ref` are `[boxes, box, kv_heads, dim]`."""
    heads = q_ref.shape[1]
    piece, head_block = divide(lax.axis_index("program"), heads // plan.tile.heads)
    first_head = head_block * plan.tile.heads
    kv_head = divide(first_head, heads // keys_ref.shape[2])[0]
    sources = [(keys_ref, part) for part in plan.parts]
    if values_ref is not None:
        sources.append((values_ref, plan.parts[0]))

    def for_each_block(run: Callable[["_Task"], None]) -> None:
        def take_up(index: Array) -> None:
            block = _read_block(blocks_ref, index)
            steps = divide(jnp.maximum(block.end - block.start, 0) + (KEYS - 1), KEYS)[0]
            out_row = block.first_token if by_piece is None else index
            pl.when(block.length > 0)(lambda: run(_Task(plan, smem, block, first_head, kv_head, steps, out_row)))

        if by_piece is None:
            take_up(piece)
        else:
            pl.loop(by_piece[piece], by_piece[piece + 1])(take_up)

    warpgroup = lax.axis_index("warpgroup")
    pl.when(warpgroup == 0)(lambda: for_each_block(lambda task: task.lead(table_ref, q_ref, sources, sinks_ref, out)))
    if plan.warpgroups == 2:
        pl.when(warpgroup == 1)(lambda: for_each_block(lambda task: task.sum_second_half(out)))


class _Task(NamedTuple):
    """A program's work on one block. Row `r` is head `first_head + r % tile.heads` of token `r // tile.heads`."""

    plan: _HopperPlan
    smem: Scratch
    block: Blocks
    first_head: Array
    kv_head: Array
    steps: Array
    out_row: Array

    def lead(self, table_ref: Any, q_ref: Any, sources: list[Any], sinks_ref: Any, out: Partials) -> None:
        plan, smem = self.plan, self.smem
        shared = plan.warpgroups == 2

        @pl.when(self.steps > 0)
        def _() -> None:
            self.fetch_queries(q_ref)
            pl.loop(0, _STAGES)(lambda step: self.fetch_keys(table_ref, sources, step))
            plgpu.barrier_wait(smem.q_loaded)

        def add_keys(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old_peak, total, sums = carry
            self.receive_keys(step)
            scores = self.score(step)
            peak = jnp.maximum(old_peak, scores.max(1))
            weights, decay = jnp.exp2(scores - _across(peak, KEYS)), jnp.exp2(old_peak - peak)
            total = total * decay + weights.sum(1)
            weights = weights.astype(q_ref.dtype)
            if shared:
                smem.weights[...], smem.by_row[...] = weights, _across(decay, LSE_LANES)
                plgpu.commit_smem()
                plgpu.barrier_arrive(smem.weights_ready)
            sums = _add_values(sums, decay, weights, self.buffers(step)[0 if plan.latent else -1])
            if shared:
                plgpu.barrier_wait(smem.weights_used)
            self.fetch_keys(table_ref, sources, step + _STAGES)
            return peak, total, sums

        nothing = _zeros(plan.parts[0].size)
        peak, total, sums = lax.fori_loop(0, self.steps, add_keys, (*self.start_softmax(sinks_ref), nothing))

        if out.lse is not None:
            smem.by_row[...] = _across(peak / _LOG2_E + jnp.log(total), LSE_LANES)
            self.send(smem.by_row, out.lse, pl.ds(0, LSE_LANES))
        factor = 1 / jnp.where(total == 0, 1.0, total)
        if shared:
            smem.by_row[...] = _across(factor, LSE_LANES)
            plgpu.barrier_arrive(smem.weights_ready)
        self.send_values(0, sums, factor, out)
        if shared:
            plgpu.barrier_wait(smem.weights_used)

    def sum_second_half(self, out: Partials) -> None:
        smem = self.smem

        def next_factor() -> Array:
            plgpu.barrier_wait(smem.weights_ready)
            return plgpu.load(smem.by_row, layout=plgpu.Layout.WGMMA).max(1)

        def add_keys(step: Array, sums: Array) -> Array:
            sums = _add_values(sums, next_factor(), smem.weights, self.buffers(step)[1])
            plgpu.barrier_arrive(smem.weights_used)
            return sums

        sums = lax.fori_loop(0, self.steps, add_keys, _zeros(self.plan.parts[1].size))
        self.send_values(1, sums, next_factor(), out)
        plgpu.barrier_arrive(smem.weights_used)

    def first_key(self, step: Array) -> Array:
        return self.block.start + step * KEYS

    def fetch_queries(self, q_ref: Any) -> None:
        """Rows past the block's end repeat its last token, so that no copy leaves the array."""
        heads = self.plan.tile.heads
        for offset in range(ROWS // heads):
            token = self.block.first_token + jnp.minimum(offset, self.block.length - 1)
            for part, buffer in zip(self.plan.parts, self.smem.q, strict=True):
                source = q_ref.at[token, pl.ds(self.first_head, heads), part]
                plgpu.copy_gmem_to_smem(source, buffer.at[0, pl.ds(offset * heads, heads)], self.smem.q_loaded)

    def fetch_keys(self, table_ref: Any, sources: list[Any], step: Array) -> None:
        """Start a step's copies, if there is such a step. Boxes past the last key repeat the one that holds it."""
        plan, stage = self.plan, divide(step, _STAGES)[1]

        @pl.when(step < self.steps)
        def _() -> None:
            for row in range(0, KEYS, plan.box):
                page, within = divide(jnp.minimum(self.first_key(step) + row, self.block.end - 1), plan.page_size)
                box = divide(table_ref[self.block.sequence, page] * plan.page_size + within, plan.box)[0]
                for (ref, part), buffer in zip(sources, self.smem.stages, strict=True):
                    plgpu.copy_gmem_to_smem(
                        ref.at[box, :, self.kv_head, part],
                        buffer.at[stage, pl.ds(row, plan.box)],
                        self.smem.stage_loaded.at[stage],
                    )

    def buffers(self, step: Array) -> list[Any]:
        """A step's keys and values, as wgmma reads them."""
        if self.smem.widened:
            return self.fixed_buffers(self.smem.widened, step)
        return [buffer.at[divide(step, _STAGES)[1]] for buffer in self.smem.stages]

    def fixed_buffers(self, buffers: list[Any], step: Array) -> list[Any]:
        """Buffers that are the same in every step, at an index of 0 that the compiler cannot know to be so.

        It would otherwise work out each wgmma's addresses ahead of the loop, and keep them in more registers than the
        sums leave free.
        """
        zero = (self.first_key(step) < 0).astype(jnp.int32)
        return [buffer.at[zero] for buffer in buffers]

    def receive_keys(self, step: Array) -> None:
        """Wait for a step's copies, and make them fit to multiply."""
        smem, stage = self.smem, divide(step, _STAGES)[1]
        plgpu.barrier_wait(smem.stage_loaded.at[stage])
        if smem.widened:
            for narrow, wide in zip(smem.stages, self.buffers(step), strict=True):
                for lanes in _narrow_slices(wide):
                    tile = plgpu.load(narrow.at[stage, :, lanes], layout=plgpu.Layout.WGMMA)
                    wide[:, lanes] = tile.astype(jnp.float32).astype(wide.dtype)
            plgpu.commit_smem()

        written = self.block.end - self.first_key(step)

        @pl.when(written < KEYS)
        def _() -> None:
            """Unwritten rows may hold NaN, which a weight of zero would not hide."""
            buffers = self.buffers(step)
            for values in buffers[: self.plan.warpgroups] if self.plan.latent else buffers[-1:]:
                for lanes in _narrow_slices(values):
                    values[:, lanes] = jnp.where(_index(lanes.size, 0) < written, values[:, lanes], 0)
            plgpu.commit_smem()

    def score(self, step: Array) -> Float[Array, "ROWS KEYS"]:
        """Minus infinity for the keys that a query does not see."""

        def multiply(scores: Any) -> Array:
            for q, keys in zip(self.fixed_buffers(self.smem.q, step), self.buffers(step), strict=False):
                plgpu.wgmma(scores, q, keys.transpose((1, 0)))
            return scores[...]

        scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, KEYS), jnp.float32))
        # Positions are counted from the step's first key.
        plan, key, origin = self.plan, _index(KEYS, 1), self.first_key(step)
        visible, query = key < self.block.end - origin, self.block.first_position - origin
        if plan.tile.tokens > 1:
            visible &= plan.variant.sees(query + divide(_index(KEYS, 0), plan.tile.heads)[0], key)
        elif plan.variant.window is not None:  # A lone token's keys end with its own, but may start before its window.
            visible &= plan.variant.sees(query, key)
        return jnp.where(visible, scores * (plan.variant.scale * _LOG2_E), -jnp.inf)

    def start_softmax(self, sinks_ref: Any) -> tuple[Array, Array]:
        """Each row's peak and total before any key. A sink is a key with no value, in a first segment only."""
        peak, total = _zeros(LSE_LANES) + NO_PEAK, _zeros(LSE_LANES)
        if sinks_ref is not None:
            member = divide(_index(LSE_LANES, 0), self.plan.tile.heads)[1]
            is_first = self.block.start <= self.plan.variant.first_key(self.block.first_position)
            for i in range(self.plan.tile.heads):
                sink = sinks_ref[self.first_head + i].astype(jnp.float32) * _LOG2_E
                peak = jnp.where(member == i, jnp.where(is_first, sink, NO_PEAK), peak)
            total += 1
        return peak.max(1), total.max(1)

    def send_values(self, part: int, sums: Array, factor: Array, out: Partials) -> None:
        buffer = self.smem.q[part].at[0]
        buffer[...] = (sums * _across(factor, sums.shape[1])).astype(buffer.dtype)
        self.send(buffer, out.values, self.plan.parts[part])

    def send(self, buffer: Any, out_ref: Any, lanes: Any) -> None:
        """Copy out the rows of the block's own tokens. Those after them belong to other programs."""
        tokens, heads = self.plan.tile.tokens, self.plan.tile.heads
        plgpu.commit_smem()

        @pl.loop(0, 1 if tokens == 1 else self.block.length)
        def _(offset: Array) -> None:
            target = out_ref.at[self.out_row + offset, pl.ds(self.first_head, heads), lanes]
            plgpu.copy_smem_to_gmem(buffer.at[pl.ds(offset * heads, heads)], target)

        plgpu.wait_smem_to_gmem(0)


def divide(x: Array, divisor: int) -> tuple[Array, Array]:
    """`divmod` for what is never negative, which spares a kernel the correction for signs."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))


def _read_block(blocks_ref: Any, index: Array) -> Blocks:
    return Blocks._make(blocks_ref[index, field] for field in range(len(Blocks._fields)))


def _add_values(sums: Array, decay: Array, weights: Any, values: Any) -> Array:
    """`sums * decay + weights @ values`."""
    start = plgpu.ACC.init(sums * _across(decay, sums.shape[1]))
    return pl.run_state(lambda total: plgpu.wgmma(total, weights, values))(start)


def _narrow_slices(buffer: Any) -> list[Any]:
    """A buffer's lanes, a few at a time, since the sums leave few registers free."""
    return [pl.ds(start, 64) for start in range(0, buffer.shape[1], 64)]


def _zeros(width: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, width), jnp.float32), plgpu.Layout.WGMMA)


def _index(width: int, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, width), axis, layout=plgpu.Layout.WGMMA)


def _across(by_row: Array, width: int) -> Array:
    return lax.broadcast_in_dim(by_row, (ROWS, width), [0])


def _flat(attended: Partials) -> Partials:
    return attended._replace(values=attended.values.reshape(len(attended.values), -1))


def _merge(blocks_ref: Any, by_block: Any, segments: Partials, out: Partials, *, heads: int, value_dim: int) -> None:
    """An online softmax, in which a segment's log-sum-exp is its score, and its result is its value."""
    index, head_block = divide(lax.axis_index("program"), segments.lse.shape[1] // heads)
    width, first_head = heads * value_dim, head_block * heads
    lanes, layout = pl.ds(head_block * width, width), plgpu.Layout.WG_STRIDED((width,), vec_size=width // _THREADS)
    first, stop, block = by_block[index], by_block[index + 1], _read_block(blocks_ref, index)

    def by_lane(by_head: list[Array]) -> Array:
        if heads == 1:
            return by_head[0]
        lane = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=layout)
        return jnp.where(lane < value_dim, by_head[0], by_head[1])

    def add_segments(turn: Array, carry: tuple[list[Array], list[Array], Array]) -> tuple:
        old_peaks, totals, sums = carry
        # Past the block's last segment, that one is read again and given no weight.
        places = [first + turn * MERGED_AT_ONCE + i for i in range(MERGED_AT_ONCE)]
        rows = [jnp.minimum(place, stop - 1) for place in places]
        values = [plgpu.load(segments.values.at[row, lanes], layout=layout, optimized=False) for row in rows]
        lses = [[segments.lse[row, first_head + head, 0] for row in rows] for head in range(heads)]
        peaks = [functools.reduce(jnp.maximum, own, old) for own, old in zip(lses, old_peaks, strict=True)]
        decays = [jnp.exp(old - peak) for old, peak in zip(old_peaks, peaks, strict=True)]
        totals, sums = [total * decay for total, decay in zip(totals, decays, strict=True)], sums * by_lane(decays)
        for i, place in enumerate(places):
            weights = [jnp.where(place < stop, jnp.exp(lses[head][i] - peaks[head]), 0.0) for head in range(heads)]
            totals = [total + weight for total, weight in zip(totals, weights, strict=True)]
            sums += by_lane(weights) * values[i].astype(jnp.float32)
        return peaks, totals, sums

    @pl.when(block.length > 0)
    def _() -> None:
        turns = divide(stop - first + (MERGED_AT_ONCE - 1), MERGED_AT_ONCE)[0]
        zeros = plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout)
        nothing = [jnp.float32(NO_PEAK)] * heads, [jnp.float32(0)] * heads, zeros
        peaks, totals, sums = lax.fori_loop(0, turns, add_segments, nothing)
        factors = [1 / jnp.where(total == 0, 1.0, total) for total in totals]
        out.values[block.first_token, lanes] = (sums * by_lane(factors)).astype(out.values.dtype)
        if out.lse is not None:
            for head in range(heads):
                out.lse[block.first_token, first_head + head, 0] = peaks[head] + jnp.log(totals[head])
