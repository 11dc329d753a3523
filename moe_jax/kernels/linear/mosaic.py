"""Several matrices in one launch on Hopper, through the experts' matmul. None is copied, and no sum comes after."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels.devices import PROGRAMS_TO_FILL_A_GPU
from moe_jax.kernels.grouped_matmul import mosaic, mosaic_matmul, pallas_rows
from moe_jax.kernels.grouped_matmul.mosaic_sums import Blocks, Operand
from moe_jax.kernels.grouped_matmul.tiles import one_expert_tiles
from moe_jax.kernels.linear.interface import Linear, Problem
from moe_jax.quant.packed import Matrix

_MOST_PLAIN_TOKENS = 64  # Beyond this, arithmetic starts to matter more than launches, and cuBLAS is better at it.
# A program reads whole rows of a matrix, so one of few long rows would leave most of the GPU's bandwidth idle.
_FEWEST_PROGRAMS, _SMALL_MATRIX = 32, 2**19
_BOX = 8  # TMA copies rows in eights, unless there are fewer.


@dataclasses.dataclass(frozen=True)
class Mosaic(Linear):
    backend = "mosaic"
    interpret: ClassVar[bool] = False
    blocks: Blocks = Blocks(rows=16, outputs=64, inputs=128, stages=4)  # noqa: RUF009 - It is frozen.

    @classmethod
    def suits(cls, problem: Problem, device: jax.Device) -> bool:
        sides = *problem.widths, problem.inputs
        if not problem.tokens or mosaic.obstacle(problem.storage, problem.dtype, problem.fp8_activations, sides):
            return False
        outputs = sum(problem.widths)
        few_long_rows = outputs < _FEWEST_PROGRAMS * mosaic.SIDE and outputs * problem.inputs > _SMALL_MATRIX
        return problem.storage.block is not None or (problem.tokens <= _MOST_PLAIN_TOKENS and not few_long_rows)

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        rows = 1 << (problem.tokens - 1).bit_length()
        narrow, wide = (mosaic.default_blocks(problem.storage, problem.fp8_activations, rows, n) for n in (64, 128))
        programs = -(-problem.tokens // wide.rows) * sum(problem.widths) // wide.outputs
        return cls(wide if programs >= PROGRAMS_TO_FILL_A_GPU else narrow)

    def multiply(self, x: Array, weight: Matrix, dtype: np.dtype) -> Array:
        return self.multiply_each(x, [weight], dtype)[0]

    def multiply_each(self, x: Array, weights: Sequence[Matrix], dtype: np.dtype) -> list[Array]:
        in_boxes = x if len(x) < _BOX else jnp.pad(x, [(0, -len(x) % _BOX), (0, 0)])
        return self._multiply(Operand(in_boxes), len(x), weights, dtype)

    def multiply_fp8(self, x: Array, weights: Sequence[Matrix], dtype: np.dtype) -> list[Array]:
        rounded = pallas_rows.quantize(x, one_expert_tiles(len(x), self.blocks.rows), interpret=self.interpret)
        return self._multiply(mosaic_matmul.fp8_rows(rounded), len(x), weights, dtype)

    def _multiply(self, x: Operand, tokens: int, weights: Sequence[Matrix], dtype: np.dtype) -> list[Array]:
        blocks = mosaic.fitted(self.blocks, [weight.shape[0] for weight in weights], depth=x.values.shape[1])
        interpret = mosaic.interpreter(self.interpret)
        return [y[:tokens] for y in mosaic_matmul.dense_matmuls(x, weights, blocks, dtype=dtype, interpret=interpret)]
