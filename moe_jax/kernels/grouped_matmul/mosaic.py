"""The grouped matmul for Hopper in Mosaic GPU: TMA feeds a pipeline of wgmmas, and the activation ends it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from moe_jax.kernels.dense import Activation
from moe_jax.kernels.grouped_matmul.interface import Problem
from moe_jax.kernels.grouped_matmul.pallas import GpuSteps
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.kernels.pairing import spread


@dataclasses.dataclass(frozen=True)
class Mosaic(GpuSteps):
    """Attributes:
    outputs: The outputs that one program makes.
    inputs: The inputs that it takes in each step of its pipeline, which has `stages`.
    """

    backend = "mosaic"
    rows: int = 64
    outputs: int = 128
    inputs: int = 64
    stages: int = 4

    @classmethod
    def obstacle(cls, problem: Problem) -> str | None:
        if problem.storage.format != problem.dtype or problem.dtype == "float32":
            stored = problem.storage.format
            return f"its matmul takes unpacked 16-bit weights of the compute type, not {stored} with {problem.dtype}"
        if problem.inputs % 64 or problem.outputs % 64:
            return (
                f"its matmul needs sizes that are multiples of 64, not {problem.outputs} x {problem.inputs} on a rank"
            )
        return None

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        return cls(rows=128 if problem.busy_rows > 64 else 64)

    @classmethod
    def candidates(cls, problem: Problem, device: jax.Device) -> list[Self]:
        base = cls.default(problem, device)
        changes = [{"rows": 64}, {"rows": 128}, {"stages": base.stages - 1}, {"stages": base.stages + 1}]
        return list(dict.fromkeys([base, *(dataclasses.replace(base, **change) for change in changes)]))

    def matmul(
        self,
        x: Array,
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: Activation | None = None,
    ) -> Array:
        return matmul(x, projections, tiles, self, gather=gather, activation=activation)


def matmul(
    x: Float[Array, "tokens_or_rows in"],
    projections: Sequence[Projection],
    tiles: Tiles,
    settings: Mosaic,
    *,
    gather: bool,
    activation: Activation | None,
    interpret: Any = None,
) -> Float[Array, "rows out"]:
    """Hopper's TMA copies only boxes, so the rows are gathered first."""
    x = spread(x, tiles.pairing) if gather else x
    (_, width, depth), height = projections[0].weight.shape, tiles.rows
    # One warpgroup's registers hold 128 x 128 sums.
    outputs = (
        64 if width % settings.outputs or height * settings.outputs * len(projections) > 128 * 128 else settings.outputs
    )
    if projections[0].bias is not None and height * outputs * len(projections) == 128 * 128:
        outputs //= 2  # The biases need registers too.
    blocks = width // outputs

    def body(
        occupied_ref: Any, expert_ref: Any, x_ref: Any, weights: Any, biases: Any, out_ref: Any, staging: Any
    ) -> None:
        tile, block = (op(lax.axis_index("program"), jnp.int32(blocks)) for op in (lax.div, lax.rem))

        def multiply(*sums: Any) -> list[Array]:
            def step(_: Any, rows: Any, *matrices: Any) -> None:
                for total, matrix in zip(sums, matrices, strict=True):
                    plgpu.wgmma(total, rows, matrix.transpose((1, 0)))
                # This step's wgmmas stay in flight, which is why buffers are released a step late.
                plgpu.wgmma_wait(len(sums))

            specs = [plgpu.BlockSpec((height, settings.inputs), lambda k: (tile, k), delay_release=1)]
            specs += [plgpu.BlockSpec((outputs, settings.inputs), lambda k: (block, k), delay_release=1)] * len(sums)
            pipeline = plgpu.emit_pipeline(
                step, grid=(depth // settings.inputs,), in_specs=specs, max_concurrent_steps=settings.stages
            )
            pipeline(x_ref, *(weight.at[expert_ref[tile]] for weight in weights))
            return [total[...] for total in sums]

        @pl.when(tile < occupied_ref[0])
        def _() -> None:
            columns = pl.ds(block * outputs, outputs)
            sums = pl.run_scoped(multiply, *[plgpu.ACC((height, outputs), jnp.float32)] * len(weights))
            for i, bias_ref in enumerate(biases):
                bias = plgpu.load(
                    bias_ref.at[expert_ref[tile], columns], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False
                )
                sums[i] += lax.broadcast_in_dim(bias.astype(jnp.float32), sums[i].shape, [1])
            staging[...] = (activation(*sums) if activation else sums[0]).astype(staging.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging, out_ref.at[pl.ds(tile * height, height), columns])
            plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((tiles.total_rows, width), x.dtype),
        scratch_types=[plgpu.SMEM((height, outputs), x.dtype)],
        grid=(len(tiles.expert) * blocks,),
        grid_names=("program",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
        kernel_name="moe_mosaic_matmul",
    )(
        tiles.occupied[None],
        tiles.expert,
        x,
        [p.weight for p in projections],
        [p.bias for p in projections if p.bias is not None],
    )
