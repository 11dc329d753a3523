"""The experts on Hopper, in Mosaic GPU: which kernels run, and with what blocks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.kernels.dense import Activation
from moe_jax.kernels.grouped_matmul import mosaic_gradients, mosaic_matmul, pallas_rows
from moe_jax.kernels.grouped_matmul.interface import Problem
from moe_jax.kernels.grouped_matmul.mosaic_sums import Blocks, Operand
from moe_jax.kernels.grouped_matmul.pallas import GpuSteps
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles
from moe_jax.kernels.permute.pallas import spread
from moe_jax.quant import activations
from moe_jax.quant.packed import FORMATS, Packed, Storage, expand

SIDE = 64  # wgmma's count of outputs, and the inputs in a row of swizzled shared memory.
_HALF_OF_SHARED_MEMORY = 110 * 2**10  # With two programs on a core, one multiplies while the other starts or stores.
_MOST_STAGES = 6


def obstacle(storage: Storage, dtype: str, fp8_activations: bool, sizes: Sequence[int]) -> str | None:
    """Why the kernel cannot multiply by matrices with these sides, of which the inputs are last, or None."""
    if dtype == "float32":
        return "its matmul takes 16-bit activations, not float32"
    if any(size % SIDE for size in sizes):
        return f"its matmul needs sizes that are multiples of {SIDE}, not {' x '.join(map(str, sizes))} on a rank"
    if storage.block is None:
        return None
    if storage.block != (block := FORMATS[storage.format].block) or sizes[-1] % block[1]:
        return f"its matmul needs {storage.format} in whole blocks of {block[0]} x {block[1]} on a rank"
    if dtype != "bfloat16" and not fp8_activations:
        return f"its matmul unpacks {storage.format} to bfloat16, not {dtype}"
    return None


def default_blocks(storage: Storage, fp8_activations: bool, busy_rows: int, outputs: int = 128) -> Blocks:
    """Blocks whose sums stay in registers, and whose stages fill half of a core's shared memory."""
    rows = max(16, min(busy_rows, 64 if fp8_activations else 128))  # FP8 products keep two sets of sums.
    if storage.format == "fp8":
        inputs = activations.BLOCK
    elif storage.block is not None:  # Long steps spread the pipeline's own instructions over more weights.
        inputs = 256 if rows <= 32 else 128
    else:
        inputs = SIDE if outputs > SIDE else 2 * SIDE
    bits = FORMATS[storage.format].bits if storage.block else 8 * jnp.dtype(storage.format).itemsize
    stage_bytes = inputs * (rows * (1 if fp8_activations else 2) + outputs * bits // 8)
    return Blocks(rows, outputs, inputs, stages=max(2, min(_MOST_STAGES, _HALF_OF_SHARED_MEMORY // stage_bytes)))


def fitted(blocks: Blocks, widths: Sequence[int], depth: int, together: int = 1) -> Blocks:
    """The largest blocks within these that divide the matrices, of which a program takes `together` at once."""

    def divisor(most: int, sizes: Sequence[int]) -> int:
        return max(n for n in range(SIDE, max(most, SIDE) + 1, SIDE) if not any(size % n for size in sizes))

    return blocks._replace(outputs=divisor(blocks.outputs // together, widths), inputs=divisor(blocks.inputs, [depth]))


def interpreter(interpret: bool) -> Any:
    return plgpu.InterpretGPUParams(detect_races=True) if interpret else None


@dataclasses.dataclass(frozen=True)
class Mosaic(GpuSteps):
    """The fields are those of `Blocks`, before they are `fitted` to a matrix."""

    backend = "mosaic"
    outputs: int = 128
    inputs: int = 128
    stages: int = 3

    @classmethod
    def obstacle(cls, problem: Problem) -> str | None:
        for_sides = functools.partial(obstacle, problem.storage, problem.dtype, problem.fp8_activations)
        return for_sides((problem.outputs, problem.inputs)) or for_sides((problem.inputs, problem.outputs))

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        return cls._with_rows(problem, problem.busy_rows)

    @classmethod
    def _with_rows(cls, problem: Problem, rows: int) -> Self:
        return cls(*default_blocks(problem.storage, problem.fp8_activations, rows))

    @classmethod
    def candidates(cls, problem: Problem, device: jax.Device) -> list[Self]:
        base = cls.default(problem, device)
        others = [cls._with_rows(problem, rows) for rows in base.other_heights(problem)]
        others += [dataclasses.replace(base, outputs=SIDE)]
        others += [dataclasses.replace(base, stages=stages) for stages in (max(2, base.stages - 1), base.stages + 1)]
        return list(dict.fromkeys([base, *others]))

    def matmul(
        self,
        x: Array,
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: Activation | None = None,
    ) -> Array:
        if gather:  # Hopper's TMA copies only boxes, so tokens are copied to their tiles first.
            x = spread(x, tiles.pairing, interpret=self.interpret)
        return self._multiply(Operand(x), projections, tiles, activation, x.dtype)

    def matmul_fp8(
        self,
        x: Packed,
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: Activation | None = None,
        dtype: DTypeLike,
    ) -> Array:
        if gather:
            move = functools.partial(spread, pairing=tiles.pairing, interpret=self.interpret)
            x = activations.as_packed(move(x.words), move(x.scales, transposed=True).T)
        return self._multiply(mosaic_matmul.fp8_rows(x), projections, tiles, activation, dtype)

    def quantize(self, rows: Array, tiles: Tiles) -> Packed:
        return pallas_rows.quantize(rows, tiles, interpret=self.interpret)

    def input_gradient(self, grads: Sequence[Array], projections: Sequence[Projection], tiles: Tiles) -> Array:
        if tiles.rows < mosaic_gradients.STEP or isinstance(projections[0].weight, Packed):
            return super().input_gradient(grads, projections, tiles)
        weights = [expand(projection.weight, grads[0].dtype) for projection in projections]
        return mosaic_gradients.input_gradient(grads, weights, tiles, interpreter(self.interpret))

    def projection_gradient(
        self, x: Array, grad: Array, like: Projection, tiles: Tiles, *, gather: bool
    ) -> tuple[Array | None, Array | None]:
        if tiles.rows < mosaic_gradients.STEP or isinstance(like.weight, Packed) or like.bias is not None:
            return super().projection_gradient(x, grad, like, tiles, gather=gather)
        rows = spread(x, tiles.pairing, interpret=self.interpret) if gather else x
        return mosaic_gradients.weight_gradient(rows, grad, like.weight, tiles, interpreter(self.interpret)), None

    def _multiply(
        self,
        x: Operand,
        projections: Sequence[Projection],
        tiles: Tiles,
        activation: Activation | None,
        dtype: DTypeLike,
    ) -> Array:
        _, width, depth = projections[0].weight.shape
        blocks = fitted(Blocks(**dataclasses.asdict(self)), [width], depth, together=len(projections))
        return mosaic_matmul.grouped_matmul(
            x, projections, tiles, blocks, activation=activation, dtype=dtype, interpret=interpreter(self.interpret)
        )
