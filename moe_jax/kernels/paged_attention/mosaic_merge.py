"""Merging the shares of split keys, in Mosaic GPU. A program takes one head, or two if they are narrow."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from moe_jax.kernels.paged_attention.launches import Attended
from moe_jax.kernels.paged_attention.softmax import NO_PEAK
from moe_jax.kernels.paged_attention.work import Work, divide

_THREADS = 128  # Of a warpgroup. Each holds an equal part of any vector.


def merge(shares: Attended, blocks: Work, out: Attended, interpret: Any) -> Attended:
    _, heads, value_dim = shares.values.shape
    at_once = pl.cdiv(_THREADS, value_dim)
    kernel = functools.partial(
        plgpu.kernel,
        functools.partial(_merge, heads=at_once, value_dim=value_dim),
        grid=(blocks.size * (heads // at_once),),
        grid_names=("program",),
        interpret=interpret,
        kernel_name="moe_mosaic_merge",
    )
    if isinstance(out.values, jax.ShapeDtypeStruct):
        (merged,) = kernel(out_type=[jax.eval_shape(_flat, out)])(blocks, _flat(shares))
    else:
        refs = jax.tree.map(jax.new_ref, _flat(out))
        kernel()(blocks, _flat(shares), refs)
        merged = jax.tree.map(jax.freeze, refs)
    return merged._replace(values=merged.values.reshape(out.values.shape))


def _flat(attended: Attended) -> Attended:
    return attended._replace(values=attended.values.reshape(len(attended.values), -1))


def _merge(blocks: Work, shares: Attended, out: Attended, *, heads: int, value_dim: int) -> None:
    index, head_block = divide(lax.axis_index("program"), shares.lse.shape[1] // heads)
    count, width = shares.values.shape[0] // blocks.size, heads * value_dim
    first_row, first_head, lanes = index * count, head_block * heads, pl.ds(head_block * width, width)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=width // _THREADS)
    block = blocks.read(index)

    def lse_of(share: Array, head: int) -> Array:
        return shares.lse[first_row + share, first_head + head, 0]

    @pl.when(block.length > 0)
    def _() -> None:
        # The shares that have keys come first. The others' values were never written, and are not read.
        live = lax.fori_loop(0, count, lambda i, n: n + (lse_of(i, 0) != -jnp.inf).astype(jnp.int32), jnp.int32(0))

        def whole_lse(head: int) -> Array:
            peak = lax.fori_loop(0, live, lambda i, peak: jnp.maximum(peak, lse_of(i, head)), jnp.float32(NO_PEAK))
            total = lax.fori_loop(0, live, lambda i, total: total + jnp.exp(lse_of(i, head) - peak), jnp.float32(0))
            return peak + jnp.log(total)

        wholes = [whole_lse(head) for head in range(heads)]

        def add_share(share: Array, sums: Array) -> Array:
            weight, *second = (jnp.exp(lse_of(share, head) - whole) for head, whole in enumerate(wholes))
            if second:
                lane = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=layout)
                weight = jnp.where(lane < value_dim, weight, second[0])
            values = plgpu.load(shares.values.at[first_row + share, lanes], layout=layout, optimized=False)
            return sums + weight * values.astype(jnp.float32)

        sums = lax.fori_loop(0, live, add_share, plgpu.layout_cast(jnp.zeros(width, jnp.float32), layout))
        out.values[block.first_token, lanes] = sums.astype(out.values.dtype)
        if out.lse is not None:
            for head, whole in enumerate(wholes):
                out.lse[block.first_token, first_head + head, 0] = whole
