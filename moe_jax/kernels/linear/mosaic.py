"""Several matrices in one launch on Hopper. None is copied, and no sum comes after."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array

from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU, Target
from moe_jax.kernels.hopper.blocks import SIDE, BlockLimits, default_rows, fitted, multiplies_fp8, obstacle
from moe_jax.kernels.hopper.matmul import (
    MOST_PROGRAMS,
    Operand,
    TileWork,
    for_each_block,
    fp8_rows,
    launch,
    store_sums,
    sums,
    weights_for,
)
from moe_jax.kernels.linear import DenseMatmul, DenseProblem
from moe_jax.kernels.pairing import one_expert_tiles
from moe_jax.kernels.permute import Permute
from moe_jax.quant.packed import Matrix, Storage

_MOST_PLAIN_TOKENS = 64  # Beyond this, arithmetic starts to matter more than launches, and cuBLAS is better at it.
# A program reads whole rows of a matrix, so one of few long rows would leave most of the GPU's bandwidth idle.
_FEWEST_PROGRAMS, _SMALL_MATRIX = 32, 2**19
_BOX = 8  # TMA copies rows in eights, unless there are fewer.


@dataclasses.dataclass(frozen=True)
class Mosaic(DenseMatmul):
    """Hopper's matmul, with the limits of its blocks and the most programs in a launch."""

    backend = "mosaic"
    limits: BlockLimits = BlockLimits()  # noqa: RUF009 - It is frozen.
    programs: int = MOST_PROGRAMS

    @classmethod
    def suits(cls, problem: DenseProblem, target: Target) -> bool:
        sides = *problem.widths, problem.inputs
        return problem.tokens > 0 and not obstacle(problem.storage, problem.dtype, problem.fp8_activations, sides)

    @classmethod
    def is_likely_faster(cls, problem: DenseProblem) -> bool:
        if problem.storage.block is not None:
            return not problem.repays_unpacking
        outputs = sum(problem.widths)
        few_long_rows = outputs < _FEWEST_PROGRAMS * SIDE and outputs * problem.inputs > _SMALL_MATRIX
        return problem.tokens <= _MOST_PLAIN_TOKENS and not few_long_rows

    @classmethod
    def default(cls, problem: DenseProblem, target: Target) -> Self:
        wide = BlockLimits(default_rows(problem.fp8_activations, 1 << (problem.tokens - 1).bit_length()))
        programs = -(-problem.tokens // wide.rows) * sum(problem.widths) // wide.outputs
        return cls(wide if programs >= PROGRAMS_TO_FILL_A_GPU else wide._replace(outputs=SIDE), target=target)

    def with_few_programs(self) -> Self:
        return dataclasses.replace(self, programs=3)

    def multiply(self, x: Array, weight: Matrix, dtype: np.dtype) -> Array:
        return self.multiply_each(x, [weight], dtype)[0]

    def multiply_each(self, x: Array, weights: Sequence[Matrix], dtype: np.dtype) -> list[Array]:
        in_boxes = x if len(x) < _BOX else jnp.pad(x, [(0, -len(x) % _BOX), (0, 0)])
        return self._multiply(Operand(in_boxes), len(x), weights, dtype)

    def multiply_fp8(self, x: Array, weights: Sequence[Matrix], dtype: np.dtype, rounder: Permute) -> list[Array]:
        if not multiplies_fp8(Storage.of(weights[0]), x.shape[1]):
            return super().multiply_fp8(x, weights, dtype, rounder)
        rounded = rounder.quantize(x, one_expert_tiles(len(x), self.limits.rows))
        return self._multiply(fp8_rows(rounded), len(x), weights, dtype)

    def _multiply(self, x: Operand, tokens: int, matrices: Sequence[Matrix], dtype: np.dtype) -> list[Array]:
        """TMA cuts off the last tile where `x` ends."""
        (rows, depth), widths = x.values.shape, [matrix.shape[0] for matrix in matrices]
        storage = Storage.of(matrices[0])
        blocks = fitted(self.limits, storage, x.scales is not None, widths, depth)
        tiles, counts = pl.cdiv(rows, blocks.rows), [pl.cdiv(width, blocks.outputs) for width in widths]

        def body(x: Operand, operands: Any, *out_refs: Any) -> None:
            def one_block(i: int, tile: Array, block: Array) -> None:
                totals = sums(TileWork(self.target, blocks, storage, x, tile, [operands[i]], block))
                store_sums(totals, out_refs[i], tile, block)

            def of_any_matrix(tile: Array, place: Array) -> None:
                for i, count in enumerate(counts):
                    block = place - sum(counts[:i])
                    pl.when((block >= 0) & (block < count))(functools.partial(one_block, i, tile, block))

            for_each_block(jnp.int32(tiles), sum(counts), of_any_matrix)

        outs = [jax.ShapeDtypeStruct((rows, width), dtype) for width in widths]
        run = launch(body, "moe_mosaic_linear", outs, min(tiles * sum(counts), self.programs), self.target)
        return [y[:tokens] for y in run(x, [weights_for(x, matrix) for matrix in matrices])]
