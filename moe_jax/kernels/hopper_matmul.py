"""Hopper's matmul in Mosaic GPU, which the experts and the dense matrices share: its blocks, and its inner loops.

A program makes one block of sums, `[outputs, rows]`, at a time. TMA brings both operands to shared memory, a step of
inputs at a time. The weights are wgmma's left operand, since only that one may come from registers, and since the right
one may be as few as 8 rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels import hopper_unpack
from moe_jax.kernels.devices import Target
from moe_jax.quant import quantize
from moe_jax.quant.packed import FORMATS, Matrix, Packed, Storage

SIDE = 64  # wgmma's count of outputs, and the inputs in a row of swizzled shared memory.
_HALF_OF_SHARED_MEMORY = 110 * 2**10  # With two programs on a core, one multiplies while the other starts or stores.
_MOST_STAGES = 6
# Programs take turns at the occupied blocks, so the worst routing's empty tiles cost nothing. This many make whole
# waves on an H100's 132 cores, whether each holds 2, 3, 4 or 6 programs.
MOST_PROGRAMS = 12 * 132
_BAND = 8  # Tiles whose blocks run side by side, so that they share an expert's weights through the L2 cache.
_BY_OUTPUT, _BY_ROW = plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA.reduce(0)


class BlockSizes(NamedTuple):
    """The sizes in which a matmul is cut up.

    Attributes:
        rows: The height of a tile.
        outputs: The outputs of each matrix that a program makes at once.
        inputs: The inputs that it takes in each step of its pipeline, which has `stages`.
    """

    rows: int
    outputs: int
    inputs: int
    stages: int


class Operand(NamedTuple):
    """An operand, as arrays or as references. Packed values are FP8 or pairs of codes, and have `scales`.

    The scales of FP8 activations are transposed, to `[blocks of inputs, rows]`. NVFP4's are four to a word, so that
    they take fewer loads and registers.
    """

    values: Any
    scales: Any = None
    overall_scale: Any = None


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


def default_blocks(storage: Storage, fp8_activations: bool, busy_rows: int, outputs: int = 128) -> BlockSizes:
    """Blocks whose sums stay in registers, and whose stages fill half of a core's shared memory."""
    rows = max(16, min(busy_rows, 64 if fp8_activations else 128))  # FP8 products keep two sets of sums.
    if storage.format == "fp8":
        inputs = quantize.BLOCK
    elif storage.block is not None:  # Long steps spread the pipeline's own instructions over more weights.
        inputs = 256 if rows <= 32 else 128
    else:
        inputs = SIDE if outputs > SIDE else 2 * SIDE
    bits = FORMATS[storage.format].bits if storage.block else 8 * jnp.dtype(storage.format).itemsize
    stage_bytes = inputs * (rows * (1 if fp8_activations else 2) + outputs * bits // 8)
    return BlockSizes(rows, outputs, inputs, stages=max(2, min(_MOST_STAGES, _HALF_OF_SHARED_MEMORY // stage_bytes)))


def fitted(blocks: BlockSizes, widths: Sequence[int], depth: int, together: int = 1) -> BlockSizes:
    """The largest blocks within these that divide the matrices, of which a program takes `together` at once."""

    def divisor(most: int, sizes: Sequence[int]) -> int:
        return max(n for n in range(SIDE, max(most, SIDE) + 1, SIDE) if not any(size % n for size in sizes))

    return blocks._replace(outputs=divisor(blocks.outputs // together, widths), inputs=divisor(blocks.inputs, [depth]))


def _view(matrix: Packed, dtype: DTypeLike) -> Array:
    """XLA does this without a copy."""
    return lax.bitcast_convert_type(matrix.words, dtype).reshape(*matrix.words.shape[:-1], -1)


def fp8_rows(x: Packed) -> Operand:
    return Operand(_view(x, jnp.float8_e4m3fn), x.scales.T)


def weights_for(x: Operand, matrix: Matrix) -> Operand:
    if not isinstance(matrix, Packed):
        return Operand(matrix)
    pair_of_codes = jnp.dtype(f"uint{2 * FORMATS[matrix.format].bits}")
    values, scales = _view(matrix, pair_of_codes if x.scales is None else x.values.dtype), matrix.scales
    if matrix.format == "nvfp4":
        scales = lax.bitcast_convert_type(scales.reshape(*scales.shape[:-1], -1, 4), jnp.uint32)
    return Operand(values, scales, matrix.overall_scale)


def launch(body: Callable[..., None], name: str, out: Any, programs: int, target: Target) -> Any:
    grid, interpret = (programs,), target.mosaic_interpreter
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


class TileWork(NamedTuple):
    """One tile of `x`, and one block of outputs of each of some matrices."""

    target: Target
    blocks: BlockSizes
    storage: Storage
    x: Operand
    tile: Array
    matrices: Sequence[Operand]
    block: Array

    @property
    def steps(self) -> int:
        return self.x.values.shape[1] // self.blocks.inputs

    @property
    def accumulators(self) -> list[Any]:
        return [plgpu.ACC((self.blocks.outputs, self.blocks.rows), jnp.float32)] * len(self.matrices)

    def scales(self, matrix: Operand, group: Array | int) -> Array:
        """One for each output, or one for all. They come straight from global memory, being too narrow for TMA."""
        assert self.storage.block is not None
        first, height = self.block * self.blocks.outputs, self.storage.block[0]
        if height > 1:
            return matrix.scales[lax.div(first, jnp.int32(height)), group]
        return plgpu.load(
            matrix.scales.at[pl.ds(first, self.blocks.outputs), group], layout=_BY_OUTPUT, optimized=False
        )

    def pipeline(self, step: Callable[..., Any], carry: Any = None, delay_release: int = 0) -> Any:
        """Call `step((index,), x, *matrices, carry)` on each step's share of the operands, in shared memory."""
        columns = self.matrices[0].values.shape[1] // self.steps
        x_spec, matrix_spec = (
            plgpu.BlockSpec(shape, lambda k, first=first: (first, k), delay_release=delay_release)
            for shape, first in [
                ((self.blocks.rows, self.blocks.inputs), self.tile),
                ((self.blocks.outputs, columns), self.block),
            ]
        )
        return plgpu.emit_pipeline(
            step,
            grid=(self.steps,),
            in_specs=[x_spec] + [matrix_spec] * len(self.matrices),
            max_concurrent_steps=self.blocks.stages,
            init_carry=carry,
        )(self.x.values, *(matrix.values for matrix in self.matrices))


def sums(work: TileWork) -> list[Array]:
    """For each matrix, its block of the product in float32."""
    if work.x.scales is not None:
        return _fp8_sums(work)
    if work.storage.block is not None:
        loop = _add_packed
    else:
        loop = _add_plain if work.storage.format == work.x.values.dtype.name else _add_converted

    def run(*totals: Any) -> list[Array]:
        loop(work, totals)
        return [_rescaled(work, total[...], matrix) for total, matrix in zip(totals, work.matrices, strict=True)]

    return pl.run_scoped(run, *work.accumulators)


def _rescaled(work: TileWork, total: Array, matrix: Operand) -> Array:
    """Apply the factors that all of a matrix's weights share, and that unpacking left out."""
    if (factor := hopper_unpack.LEFT_FOR_THE_SUMS.get(work.storage.format)) is None:
        return total
    return total * (factor if matrix.overall_scale is None else factor * matrix.overall_scale[0, 0])


def _finish_reading() -> None:
    """Before TMA refills a buffer that threads have read themselves, those reads need a fence."""
    plgpu.commit_smem()
    plgpu.wgmma_wait(0)


def _add_plain(work: TileWork, totals: Sequence[Any]) -> None:
    def step(_: Any, x: Any, *matrices: Any) -> None:
        for total, matrix in zip(totals, matrices, strict=True):
            plgpu.wgmma(total, matrix, x.T)
        plgpu.wgmma_wait(len(totals))  # This step's wgmmas stay in flight, so buffers are released a step late.

    work.pipeline(step, delay_release=1)


def _add_converted(work: TileWork, totals: Sequence[Any]) -> None:
    """Weights of another float type than `x`, such as training's float32."""

    def step(_: Any, x: Any, *matrices: Any) -> None:
        for total, matrix in zip(totals, matrices, strict=True):
            plgpu.wgmma(total, plgpu.load(matrix, layout=plgpu.Layout.WGMMA).astype(x.dtype), x.T)
        _finish_reading()

    work.pipeline(step)


def _add_packed(work: TileWork, totals: Sequence[Any]) -> None:
    assert work.storage.block is not None
    group = work.storage.block[1]
    span = work.x.values.shape[1] // work.matrices[0].scales.shape[1]  # The inputs that one element of `scales` covers.
    part, spans = min(group, SIDE), work.blocks.inputs // span

    def load_scales(index: Array | int) -> list[list[Array]]:
        return [[work.scales(matrix, index * spans + i) for i in range(spans)] for matrix in work.matrices]

    def values(codes: Any, scales: list[Array], first: int) -> Array:
        pairs, own = codes.at[:, pl.ds(first // 2, part // 2)], scales[first // span]
        if byte := first % span // group:
            own >>= 8 * byte
        return hopper_unpack.unpack(work.storage.format, pairs, own, work.target.interpret)

    def step(indices: tuple[Array], x: Any, *rest: Any) -> list[list[Array]]:
        *matrices, all_scales = rest
        next_scales = load_scales(jnp.minimum(indices[0] + 1, work.steps - 1))  # They arrive while this step runs.
        for start in range(0, work.blocks.inputs, SIDE):
            for total, codes, scales in zip(totals, matrices, all_scales, strict=True):
                parts = [values(codes, scales, first) for first in range(start, start + SIDE, part)]
                plgpu.wgmma(total, jnp.concatenate(parts, 1), x.at[:, pl.ds(start, SIDE)].T)
                plgpu.wgmma_wait(1)  # The next weights are unpacked while these are multiplied.
        _finish_reading()
        return next_scales

    work.pipeline(step, load_scales(0))


def _fp8_sums(work: TileWork) -> list[Array]:
    """FP8 times FP8. A step is one block of both operands' scales.

    Its product is scaled and added outside the tensor cores, whose own FP8 sums keep too few bits for a long row.
    """
    shape, rows = (work.blocks.outputs, work.blocks.rows), pl.ds(work.tile * work.blocks.rows, work.blocks.rows)

    def load_scales(index: Array | int) -> tuple[Array, list[Array]]:
        of_rows = plgpu.load(work.x.scales.at[index, rows], layout=_BY_ROW, optimized=False)
        return of_rows, [work.scales(matrix, index).astype(jnp.float32) for matrix in work.matrices]

    def step(indices: tuple[Array], x: Any, *rest: Any) -> Any:
        *matrices, (totals, (of_rows, of_weights)) = rest
        next_scales = load_scales(jnp.minimum(indices[0] + 1, work.steps - 1))  # They arrive while this step runs.

        def multiply(*products: Any) -> list[Array]:
            for product, matrix in zip(products, matrices, strict=True):
                plgpu.wgmma(product, matrix, x.T)
            return [product[...] for product in products]

        products = pl.run_scoped(multiply, *work.accumulators)
        factors = [lax.broadcast_in_dim(scale * of_rows, shape, [1]) for scale in of_weights]
        return [total + p * factor for total, p, factor in zip(totals, products, factors, strict=True)], next_scales

    zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)
    return work.pipeline(step, ([zeros] * len(work.matrices), load_scales(0)))[0]
