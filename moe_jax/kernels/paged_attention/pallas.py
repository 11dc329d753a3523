"""Paged attention for Pallas's Triton lowering: one program serves one block of queries under one KV head."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from moe_jax.kernels.dense import einsum
from moe_jax.kernels.devices import is_hopper
from moe_jax.kernels.paged_attention import pallas_indexer
from moe_jax.kernels.paged_attention.batch import PagedBatch
from moe_jax.kernels.paged_attention.interface import Problem
from moe_jax.kernels.paged_attention.launches import Attended, Call, Launches, Tile
from moe_jax.kernels.paged_attention.pallas_tiles import MIN_SIDE, Lanes, find_rows, lanes, load_tile
from moe_jax.kernels.paged_attention.softmax import NO_PEAK, Running
from moe_jax.kernels.paged_attention.storage import FP8, offsets_obstacle
from moe_jax.kernels.paged_attention.variant import Queries, Variant
from moe_jax.kernels.paged_attention.work import Split, Work, divide

_MERGED_AT_ONCE = 4096  # Values, by one program.


class _Sizes(NamedTuple):
    rows: int
    keys: int
    warps: int


@dataclasses.dataclass(frozen=True)
class Pallas(Launches):
    """Attributes:
    keys_first: Whether scores are `[keys, queries]` and sums `[lanes, queries]`. Hopper's wgmma shares out the rows of
        a result among warps, and a latent's sums fit their registers only if its lanes are those rows.
    """

    backend = "pallas"
    interpret: ClassVar[bool] = False
    keys_first: bool = False

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        """FP8 keys pass through registers, which have no room for the 64 that wgmma takes."""
        latent = (problem.dim, problem.value_dim) == (576, 512)
        return cls(keys_first=is_hopper(device) and latent and problem.stored in ("bfloat16", "float16"))

    @classmethod
    def obstacle(cls, problem: Problem) -> str | None:
        fields = [(problem.kv_heads * problem.dim, problem.stored)]
        if problem.indexer:
            fields.append((problem.indexer.dim, problem.indexer.stored))
        return offsets_obstacle(problem.cache_rows, fields)

    def _sizes(self, call: Call) -> _Sizes:
        """Sizes whose accumulator stays in registers."""
        wide = call.value_dim > 128
        if call.q.dtype == jnp.float32:  # No tensor cores, so the operands take registers too.
            return _Sizes(rows=16, keys=16, warps=8 if wide else 4)
        if self.keys_first:
            return _Sizes(rows=32, keys=64, warps=8)
        if wide:
            return _Sizes(rows=32, keys=32, warps=8)
        return _Sizes(rows=64, keys=32 if call.pages.keys.dtype == FP8 else 64, warps=4)  # FP8 is widened in registers.

    def tile(self, call: Call, *, one_token: bool) -> Tile:
        rows = self._sizes(call).rows
        heads = min(pl.next_power_of_2(call.group), rows)
        return Tile(1, max(heads, MIN_SIDE)) if one_token else Tile(rows // heads, heads)

    def launch(self, call: Call, blocks: Work, tile: Tile, split: Split, out: Attended) -> Attended:
        sizes, page_size = self._sizes(call), call.batch.page_size
        return pl.pallas_call(
            functools.partial(
                _attend,
                tile=tile,
                keys=sizes.keys,
                keys_first=self.keys_first,
                split=split,
                page_size=page_size,
                variant=call.variant,
            ),
            out_shape=[out],
            grid=(blocks.size * split.shares, call.pages.keys.shape[1], pl.cdiv(call.group, tile.heads)),
            compiler_params=plt.CompilerParams(num_warps=sizes.warps, num_stages=2),
            interpret=self.interpret,
            name="moe_paged_attention",
        )(blocks, call.batch.page_table, call.q, call.pages.keys, call.pages.values, call.sinks, call.chosen)[0]

    def merge(self, shares: Attended, blocks: Work, out: Attended) -> Attended:
        _, heads, value_dim = shares.values.shape
        at_once = min(pl.next_power_of_2(heads), max(1, _MERGED_AT_ONCE // pl.next_power_of_2(value_dim)))
        written = [] if isinstance(out.values, jax.ShapeDtypeStruct) else jax.tree.leaves(out)
        return pl.pallas_call(
            functools.partial(_merge, heads=at_once),
            out_shape=[jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), out)],
            grid=(blocks.size, pl.cdiv(heads, at_once)),
            input_output_aliases={i: i for i in range(len(written))},
            compiler_params=plt.CompilerParams(num_warps=4, num_stages=1),
            interpret=self.interpret,
            name="moe_merge_shares",
        )(written, blocks, shares)[0]

    def choose_keys(self, queries: Queries, index_keys: Array, batch: PagedBatch, top_k: int) -> Array:
        return pallas_indexer.choose_keys(queries, index_keys, batch, top_k, interpret=self.interpret)


@dataclasses.dataclass(frozen=True)
class Interpreted(Pallas):
    backend = "interpret"
    interpret = True
    least_share: int = 64  # So that short sequences are split too.


def _attend(
    blocks: Work,
    table_ref: Any,
    q_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    sinks_ref: Any,
    chosen_ref: Any,
    out: Attended,
    *,
    tile: Tile,
    keys: int,
    keys_first: bool,
    split: Split,
    page_size: int,
    variant: Variant,
) -> None:
    program, kv_head, head_block = (pl.program_id(axis) for axis in range(3))
    index, share = divide(program, split.shares)
    group, dim, value_dim = q_ref.shape[1] // keys_ref.shape[1], q_ref.shape[2], out.values.shape[2]
    block = blocks.read(index)
    key_axis, query_axis = (0, 1) if keys_first else (1, 0)

    @pl.when(block.length > 0)
    def _() -> None:
        offset, member = divide(jnp.arange(tile.tokens * tile.heads, dtype=jnp.int32), tile.heads)
        member += head_block * tile.heads
        token, head = block.first_token + offset, kv_head * group + member
        real = (offset < block.length) & (member < group)
        start, end = variant.first_key(block.first_position), block.end
        if chosen_ref is not None:
            end = jnp.minimum(end, chosen_ref.shape[1])
        first_step, steps = split.steps(end - start, keys, share)

        # A latent key of 512 + 64 lanes is taken in two parts, of which the first is also the value.
        parts = [lanes(0, value_dim)]
        if dim > value_dim:
            parts.append(lanes(value_dim, dim))
        q = [load_tile(q_ref, token, head[:, None], real & (steps > 0), part, q_ref.dtype) for part in parts]

        def add_keys(step: Array, running: Running) -> Running:
            position = start + step * keys + jnp.arange(keys, dtype=jnp.int32)
            written = position < end
            if chosen_ref is not None:
                position = plt.load(chosen_ref.at[block.first_token, position], mask=written, other=-1)
                written = position >= 0
            rows = find_rows(table_ref, block.sequence, position, written, page_size)

            def load(ref: Any, part: Lanes) -> Array:
                return load_tile(ref, rows, kv_head, written, part, q_ref.dtype)

            k = [load(keys_ref, part) for part in parts]
            v = k[0] if values_ref is None else load(values_ref, parts[0])
            pairs = zip(k, q, strict=True) if keys_first else zip(q, k, strict=True)
            scores = functools.reduce(jnp.add, (einsum("ad,bd->ab", *pair) for pair in pairs))
            visible = jnp.expand_dims(written, query_axis)
            if tile.tokens > 1:  # A lone token sees every key in its range.
                query = jnp.expand_dims(block.first_position + offset, key_axis)
                visible &= variant.sees(query, jnp.expand_dims(position, query_axis))

            def mix(weights: Array) -> Array:
                weights = weights.astype(v.dtype)
                return einsum("dk,kq->dq", v.T, weights) if keys_first else einsum("qk,kd->qd", weights, v)

            return running.add(scores * variant.scale, visible, mix, key_axis)

        sink = None
        if sinks_ref is not None:  # It counts in the first share only.
            sink = plt.load(sinks_ref.at[head], mask=real, other=0.0).astype(jnp.float32)
            sink = jnp.where(share == 0, sink, NO_PEAK)
        lane, inside = parts[0]
        running = Running.start(offset.shape, lane.size, sink, key_axis)
        running = lax.fori_loop(first_step, first_step + steps, add_keys, running)

        row, has_values = (token, real) if split.shares == 1 else (program + offset, real & (steps > 0))
        result = running.result(key_axis).astype(out.values.dtype)
        result = result.T if keys_first else result
        plt.store(out.values.at[row[:, None], head[:, None], lane], result, mask=has_values[:, None] & inside)
        if out.lse is not None:
            plt.store(out.lse.at[row, head, 0], jnp.where(steps > 0, running.lse(), -jnp.inf), mask=real)


def _merge(_written: Any, blocks: Work, shares: Attended, out: Attended, *, heads: int) -> None:
    """A share's log-sum-exp is its score, and its result is its value. Shares with no keys are not read."""
    index, count = pl.program_id(0), shares.values.shape[0] // blocks.size
    head = pl.program_id(1) * heads + jnp.arange(heads, dtype=jnp.int32)
    block = blocks.read(index)

    @pl.when(block.length > 0)
    def _() -> None:
        real, (lane, inside) = head < out.values.shape[1], lanes(0, out.values.shape[2])

        def add_share(share: Array, running: Running) -> Running:
            row = index * count + share
            lse = plt.load(shares.lse.at[row, head, 0], mask=real, other=-jnp.inf)[:, None]
            has_keys = lse != -jnp.inf
            values = plt.load(shares.values.at[row, head[:, None], lane], mask=has_keys & inside, other=0.0)
            return running.add(lse, has_keys, lambda weight: weight * values.astype(jnp.float32))

        running = lax.fori_loop(0, count, add_share, Running.start(head.shape, lane.size, None))
        result = running.result().astype(out.values.dtype)
        plt.store(out.values.at[block.first_token, head[:, None], lane], result, mask=real[:, None] & inside)
        if out.lse is not None:
            plt.store(out.lse.at[block.first_token, head, 0], running.lse(), mask=real)
