"""The experts on a GPU, in Pallas: which kernels run, and with what blocks."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moe_jax.kernels.dense import Activation
from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU, is_hopper
from moe_jax.kernels.grouped_matmul import pallas_gradients, pallas_matmul, pallas_rows, pallas_sort
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, Problem
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.kernels.permute import pallas as pallas_permute


class GpuSteps(GroupedMatmul):
    """Every step but the forward matmul."""

    interpret: ClassVar[bool] = False

    def sort(self, ids: Array, num_experts: int) -> Tiles:
        if ids.size * num_experts > pallas_sort.MAX_SORTED:
            return super().sort(ids, num_experts)
        return pallas_sort.plan_tiles(ids, num_experts, self.rows, interpret=self.interpret)

    def map_rows(self, fn: Callable[..., Sequence[Array]], arrays: Sequence[Array], tiles: Tiles) -> list[Array]:
        return pallas_rows.map_rows(fn, arrays, tiles, interpret=self.interpret)

    def combine(self, rows: Array, tiles: Tiles, weights: Array | None) -> Array:
        return pallas_permute.collect(
            rows, tiles.pairing, weights, skip_unrouted=tiles.skip_unrouted, interpret=self.interpret
        )

    def combine_gradient(self, rows: Array, tiles: Tiles, weights: Array, grad: Array) -> tuple[Array, Array]:
        return pallas_permute.collect_gradient(rows, tiles.pairing, weights, grad, interpret=self.interpret)

    def input_gradient(self, grads: Sequence[Array], projections: Sequence[Projection], tiles: Tiles) -> Array:
        return pallas_gradients.input_gradient(grads, projections, tiles, interpret=self.interpret)

    def projection_gradient(
        self, x: Array, grad: Array, like: Projection, tiles: Tiles, *, gather: bool
    ) -> tuple[Array | None, Array | None]:
        return pallas_gradients.projection_gradient(x, grad, like, tiles, gather=gather, interpret=self.interpret)


@dataclasses.dataclass(frozen=True)
class Pallas(GpuSteps):
    """The fields are those of `pallas_matmul.Blocks`."""

    backend = "pallas"
    outputs: int = 64
    inputs: int = 64
    stages: int = 3
    split: int = 1

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        # Only Hopper's tensor cores read shared memory. Elsewhere both operands take registers, so blocks are smaller.
        tallest = 32 if problem.dtype == "float32" else 64 if problem.packed and not is_hopper(device) else 128
        kernel = cls._with_rows(problem, max(16, min(problem.busy_rows, tallest)))
        return kernel if is_hopper(device) else dataclasses.replace(kernel, inputs=min(kernel.inputs, 64))

    @classmethod
    def _with_rows(cls, problem: Problem, rows: int) -> Self:
        """Blocks whose accumulators stay in registers."""
        if problem.dtype == "float32":  # Exact float32 gets no tensor cores, so the operands take registers too.
            return cls(rows, outputs=32, inputs=16)
        if problem.packed:
            outputs, inputs = 128 if rows > 64 else 64, 64
        elif rows < 64:
            outputs, inputs = 64, 128 if jnp.dtype(problem.storage.format).itemsize == 2 else 64
        else:
            outputs, inputs = 128, 64
        pairs = problem.rows_per_slot * problem.held
        tiles = max(1, min(pairs, problem.held), pairs / rows)
        programs = tiles * math.ceil(min(problem.inputs, problem.outputs) / outputs)
        split = 2 ** int(math.log2(max(1, min(8, PROGRAMS_TO_FILL_A_GPU / programs))))
        return cls(rows, outputs, inputs, split=split)

    @classmethod
    def candidates(cls, problem: Problem, device: jax.Device) -> list[Self]:
        base = cls.default(problem, device)
        taller_or_shorter = [cls._with_rows(problem, rows) for rows in base.other_heights(problem) if 16 <= rows <= 128]
        changes = [{"stages": base.stages - 1}, {"stages": base.stages + 1}]
        if problem.dtype != "float32":
            changes += [{"inputs": 64}, {"inputs": 128}, {"outputs": 64}, {"outputs": 128}]
        if base.rows == 16:
            changes += [{"split": 1}, {"split": 2 * base.split}]
        near = [dataclasses.replace(base, **change) for change in changes]
        return list(dict.fromkeys([base, *taller_or_shorter, *near]))

    def matmul(
        self,
        x: Array,
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: Activation | None = None,
    ) -> Array:
        blocks = pallas_matmul.Blocks(**dataclasses.asdict(self))
        return pallas_matmul.matmul(
            x, projections, tiles, blocks, gather=gather, activation=activation, interpret=self.interpret
        )


class Interpreted(Pallas):
    backend = "interpret"
    interpret = True
