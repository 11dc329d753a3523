"""Paged attention for Hopper in Mosaic GPU: which problems it takes, and how it is launched."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU
from moe_jax.kernels.paged_attention import mosaic_kernel, mosaic_merge
from moe_jax.kernels.paged_attention.interface import Problem
from moe_jax.kernels.paged_attention.launches import Attended, Call, Launches, Tile
from moe_jax.kernels.paged_attention.mosaic_kernel import ROWS, TILE_ROWS, Plan
from moe_jax.kernels.paged_attention.storage import FP8
from moe_jax.kernels.paged_attention.work import Split, Work


@dataclasses.dataclass(frozen=True)
class Mosaic(Launches):
    """Attributes:
    interpret: Settings for Mosaic's interpreter, to run it on a CPU.
    """

    backend = "mosaic"
    lse_lanes = mosaic_kernel.LSE_LANES
    interpret: Any = None

    @classmethod
    def suits(cls, problem: Problem, device: jax.Device) -> bool:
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

    def tile(self, call: Call, *, one_token: bool) -> Tile:
        heads = math.gcd(call.group, ROWS)
        return Tile(1 if one_token else ROWS // heads, heads)

    def programs_at_once(self, call: Call) -> int:
        """A latent program takes all of a core's shared memory."""
        return PROGRAMS_TO_FILL_A_GPU // 2 if call.pages.values is None else PROGRAMS_TO_FILL_A_GPU

    def launch(self, call: Call, blocks: Work, tile: Tile, split: Split, out: Attended) -> Attended:
        (_, heads, dim), page_size = call.q.shape, call.batch.page_size
        plan = Plan(tile, split, call.variant, page_size, dim)

        def in_boxes(rows: jax.Array) -> jax.Array:
            return rows.reshape(-1, plan.box, *rows.shape[1:])

        return plgpu.kernel(
            functools.partial(mosaic_kernel.attend, plan),
            out_type=[out],
            scratch_types=[mosaic_kernel.scratch(plan, call.q.dtype, call.pages.keys.dtype)],
            grid=(blocks.size * split.shares * (heads // tile.heads),),
            grid_names=("program",),
            num_threads=plan.warpgroups,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
            interpret=self.interpret,
            kernel_name="moe_mosaic_attention",
        )(
            blocks,
            call.batch.page_table,
            call.q,
            *jax.tree.map(in_boxes, (call.pages.keys, call.pages.values)),
            call.sinks,
        )[0]

    def merge(self, shares: Attended, blocks: Work, out: Attended) -> Attended:
        return mosaic_merge.merge(shares, blocks, out, self.interpret)
