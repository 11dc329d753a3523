"""What Hopper's matmuls share: their launch, sharing out blocks among programs, and storing a block."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

# A program takes every so-manyth block, so the worst routing's empty tiles cost nothing. This many make whole waves
# on an H100's 132 cores, whether each holds 2, 3, 4 or 6 programs.
_MOST_PROGRAMS = 12 * 132
_BAND = 8  # Tiles whose blocks run side by side, so that they share an expert's weights through the L2 cache.


def launch(body: Callable[..., None], name: str, out: Any, most_blocks: int, interpret: Any) -> Any:
    grid = (min(most_blocks, _MOST_PROGRAMS),)
    return plgpu.kernel(body, out_type=out, grid=grid, grid_names=("program",), interpret=interpret, kernel_name=name)


def for_each_block(tiles: Array, blocks: int, run: Callable[[Array, Array], None]) -> None:
    """`run(tile, block)` for this program's share of them."""

    @pl.loop(lax.axis_index("program"), tiles * blocks, step=lax.axis_size("program"))
    def _(place: Array) -> None:
        first = lax.div(place, jnp.int32(_BAND * blocks)) * _BAND
        within, band = place - first * blocks, jnp.minimum(tiles - first, _BAND)
        run(first + lax.rem(within, band), lax.div(within, band))


def store(values: Float[Array, "rows columns"], out_ref: Any, down: Array, across: Array, *, transposed: bool) -> None:
    """Put a block at its place among those of `out_ref`. With `transposed`, `values` is `[columns, rows]`."""
    rows, columns = values.shape[::-1] if transposed else values.shape

    def through(staging: Any) -> None:
        if transposed:
            staging.T[...] = plgpu.layout_cast(values.astype(out_ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        else:
            staging[...] = values.astype(out_ref.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, out_ref.at[pl.ds(down * rows, rows), pl.ds(across * columns, columns)])
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through, plgpu.SMEM((rows, columns), out_ref.dtype))
