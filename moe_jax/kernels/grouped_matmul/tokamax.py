"""The forward grouped matmul on Blackwell, by the kernel of tokamax's `ragged_dot`.

Packed weights go to the base backend. tokamax has no kernel for FP8, MXFP4 or NVFP4, and its INT4 kernel needs signed
codes, transposed scales and groups wider than 32, so every step would have to convert the weights. Nor can it add a
bias.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self, cast

import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels.devices import Target
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, GroupedProblem, Projection
from moe_jax.kernels.pairing import Tiles
from moe_jax.quant.packed import Storage


@dataclasses.dataclass(frozen=True)
class Tokamax(GroupedMatmul):
    """tokamax's kernel, and its blocks.

    Attributes:
        inputs: The inputs that a program takes in each step of its pipeline, which has `stages`.
    """

    backend = "tokamax"
    gathers = activates = any_order = False
    inputs: int = 128
    stages: int = 4

    @classmethod
    def obstacle(cls, problem: GroupedProblem) -> str | None:
        unpacked = set(problem.storages) == {Storage(problem.dtype)} and problem.dtype != "float32"
        if unpacked and not problem.biased and problem.inputs % 64 == problem.outputs % 64 == 0:
            return None
        return "its matmul takes unpacked 16-bit weights of the compute type, with no bias, in multiples of 64"

    @classmethod
    def suits(cls, problem: GroupedProblem, target: Target) -> bool:
        return int(target.capability) == 10 and not problem.gradient_rows and not cls.obstacle(problem)

    @classmethod
    def default(cls, problem: GroupedProblem, target: Target) -> Self:
        return cls(rows=max(16, min(problem.busy_rows, 128)), target=target)

    @classmethod
    def candidates(cls, problem: GroupedProblem, target: Target) -> list[Self]:
        base = cls.default(problem, target)
        changes = [{"rows": rows} for rows in base.other_heights(problem) if 16 <= rows <= 128]
        changes += [{"inputs": 256, "stages": 2}, {"inputs": 64, "stages": 8}]
        return [base, *(base.changed(change) for change in changes)]

    def matmul(
        self, x: Array, projections: Sequence[Projection], tiles: Tiles, *, gather: bool, activation: str | None = None
    ) -> Array:
        from moe_jax.kernels import tokamax_internals as tokamax  # The settings above need no tokamax.

        weight = cast(Array, projections[0].weight)
        # A group is an expert's whole tiles, so each of the kernel's blocks is one tile.
        expert = jnp.where(jnp.arange(len(tiles.expert)) < tiles.occupied, tiles.expert, -1)
        group_sizes = (expert == jnp.arange(len(weight))[:, None]).sum(1, dtype=jnp.int32) * tiles.rows
        paired = tiles.rows == 128  # Two cores share a tall tile's rows, and each makes its own outputs.
        config = tokamax.RaggedConfig(
            block_m=tiles.rows // 2 if paired else tiles.rows,
            block_n=128,
            block_k=self.inputs,
            num_stages=self.stages,
            split_k=1,
            collective=paired,
            grid_minor_dim=tokamax.MatmulDimension.M,
            grid_tile_width=4,
        )
        # The kernel transposes the weights back, and so reads them as they are stored.
        return tokamax.ragged_dot_on_blackwell(x, weight.mT, group_sizes, x.dtype, config)
