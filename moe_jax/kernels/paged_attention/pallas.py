"""Paged attention for Pallas's Triton lowering: one program serves one block of queries under one KV head."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU
from moe_jax.kernels.paged_attention.batch import PagedBatch, query_blocks
from moe_jax.kernels.paged_attention.interface import PagedAttention
from moe_jax.kernels.paged_attention.softmax import Running
from moe_jax.kernels.paged_attention.storage import widen_bits, wraps_in_triton
from moe_jax.kernels.paged_attention.variant import Pages, Variant

_MIN_SIDE = 16  # Of a matmul in Triton.
_MAX_SPLITS, _LEAST_SHARE = 32, 64  # A share is counted in keys.


class _Blocks(NamedTuple):
    """A program's matrix of queries has `tokens * heads` rows: the heads that share a KV head share its loads."""

    tokens: int
    heads: int
    keys: int
    warps: int


def _blocks(group: int, value_dim: int, dtype: jnp.dtype, one_token: bool) -> _Blocks:
    """Sizes whose accumulator stays in registers."""
    wide = value_dim > 128
    if dtype == jnp.float32:  # No tensor cores, so the operands take registers too.
        rows, keys = 16, 16
    else:
        rows, keys = (32, 32) if wide else (64, 64)
    heads, warps = min(pl.next_power_of_2(group), rows), 8 if wide else 4
    return _Blocks(1, max(heads, _MIN_SIDE), keys, warps) if one_token else _Blocks(rows // heads, heads, keys, warps)


class Pallas(PagedAttention):
    backend = "pallas"
    interpret = False

    def attend(
        self, q: Array, pages: Pages, batch: PagedBatch, variant: Variant, sinks: Array | None, chosen: Array | None
    ) -> Array:
        if wraps_in_triton(pages.keys):
            raise MoEJaxError(
                f"A layer's FP8 cache of {pages.keys.size / 2**30:.1f} GiB is between 2 and 4 GiB, where the Pallas "
                "kernels' offsets overflow. Choose a smaller or larger kv_cache max_tokens."
            )
        (tokens, heads, dim), kv_heads = q.shape, pages.keys.shape[1]
        group, value_dim = heads // kv_heads, variant.value_dim or dim
        blocks = _blocks(group, value_dim, q.dtype, one_token=batch.decode_only or chosen is not None)
        work = query_blocks(batch, tokens, blocks.tokens)
        grid = len(work.length), kv_heads, pl.cdiv(group, blocks.heads)
        reach = variant.window or variant.top_k or batch.page_table.shape[1] * batch.page_size
        # A few decoding sequences would leave most of a GPU idle, so their keys are shared out among programs too.
        splits = (
            min(_MAX_SPLITS, PROGRAMS_TO_FILL_A_GPU // math.prod(grid), reach // _LEAST_SHARE)
            if batch.decode_only
            else 1
        )
        out: Any = jax.ShapeDtypeStruct((tokens, heads, value_dim), q.dtype)
        if splits > 1:
            out = Running._make(
                jax.ShapeDtypeStruct((splits, tokens, heads, *rest), jnp.float32) for rest in ((), (), (value_dim,))
            )
        result = pl.pallas_call(
            functools.partial(
                _kernel, blocks=blocks, page_size=batch.page_size, variant=variant, splits=max(1, splits)
            ),
            out_shape=out,
            grid=(grid[0] * max(1, splits), *grid[1:]),
            compiler_params=plt.CompilerParams(num_warps=blocks.warps, num_stages=2),
            interpret=self.interpret,
            name="moe_paged_attention",
        )(work, batch.page_table, q, pages.keys, pages.values, sinks, chosen)
        return result.merged().result().astype(q.dtype) if splits > 1 else result


class Interpreted(Pallas):
    backend = "interpret"
    interpret = True


def _lanes(start: int, end: int) -> tuple[Array, Array]:
    """A power of two of lanes that covers a range, and which of them are in it."""
    lane = start + jnp.arange(max(_MIN_SIDE, pl.next_power_of_2(end - start)), dtype=jnp.int32)[None, :]
    return lane, lane < end


def _kernel(
    work: Any,
    table_ref: Any,
    q_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    sinks_ref: Any,
    chosen_ref: Any,
    *outputs: Any,
    blocks: _Blocks,
    page_size: int,
    variant: Variant,
    splits: int,
) -> None:
    block, share = (op(pl.program_id(0), jnp.int32(splits)) for op in (lax.div, lax.rem))
    kv_head, head_block = pl.program_id(1), pl.program_id(2)
    group, dim, value_dim = q_ref.shape[1] // keys_ref.shape[1], q_ref.shape[2], variant.value_dim or q_ref.shape[2]
    length = work.length[block]

    @pl.when(length > 0)
    def _() -> None:
        sequence, first_token, first_position = (ref[block] for ref in work[:3])
        row = jnp.arange(blocks.tokens * blocks.heads, dtype=jnp.int32)
        offset = lax.div(row, jnp.int32(blocks.heads))
        member = head_block * blocks.heads + lax.rem(row, jnp.int32(blocks.heads))
        token, head, real = first_token + offset, kv_head * group + member, (offset < length) & (member < group)
        # A latent key of 512 + 64 lanes is taken in two parts, of which the first is also the value.
        parts = [_lanes(0, value_dim)] + [_lanes(value_dim, dim)] * (dim > value_dim)

        def load(ref: Any, first: Array, second: Array, valid: Array, part: tuple[Array, Array]) -> Array:
            tile = plt.load(ref.at[first[:, None], second, part[0]], mask=valid[:, None] & part[1], other=0.0)
            return widen_bits(tile, q_ref.dtype)

        q = [load(q_ref, token, head[:, None], real, part) for part in parts]
        start, end = variant.first_key(first_position), first_position + length
        if chosen_ref is not None:
            end = jnp.minimum(end, chosen_ref.shape[1])

        def add_keys(step: Array, running: Running) -> Running:
            position = start + step * blocks.keys + jnp.arange(blocks.keys, dtype=jnp.int32)
            written = position < end
            if chosen_ref is not None:
                position = plt.load(chosen_ref.at[first_token, position], mask=written, other=-1)
                written = position >= 0
            page = plt.load(table_ref.at[sequence, lax.div(position, jnp.int32(page_size))], mask=written, other=0)
            cached = page * page_size + lax.rem(position, jnp.int32(page_size))
            k = [load(keys_ref, cached, kv_head, written, part) for part in parts]
            v = k[0] if values_ref is None else load(values_ref, cached, kv_head, written, parts[0])
            scores = functools.reduce(jnp.add, (einsum("qd,kd->qk", *pair) for pair in zip(q, k, strict=True)))
            visible = written[None, :] & variant.sees((first_position + offset)[:, None], position[None, :])
            return running.add(scores * variant.scale, visible, lambda w: einsum("qk,kd->qd", w.astype(v.dtype), v))

        lane, inside = parts[0]
        sink = None if sinks_ref is None else plt.load(sinks_ref.at[head], mask=real, other=0.0).astype(jnp.float32)
        sink = None if sink is None else jnp.where(share == 0, sink, -1e30)  # It counts once.
        steps = lax.div(end - start + (blocks.keys - 1), jnp.int32(blocks.keys))
        first, last = (lax.div(steps * edge, jnp.int32(splits)) for edge in (share, share + 1))
        running = lax.fori_loop(first, last, add_keys, Running.start(row.shape, lane.size, sink))
        place, mask = (token[:, None], head[:, None], lane), real[:, None] & inside
        if splits == 1:
            plt.store(outputs[0].at[place], running.result().astype(outputs[0].dtype), mask=mask)
        else:
            peak_ref, total_ref, mixed_ref = outputs
            plt.store(peak_ref.at[share, token, head], running.peak, mask=real)
            plt.store(total_ref.at[share, token, head], running.total, mask=real)
            plt.store(mixed_ref.at[share, *place], running.values, mask=mask)
