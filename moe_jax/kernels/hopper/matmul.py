"""Hopper's matmul in Mosaic GPU, which the experts and the dense matrices share: its blocks, and its inner loops.

A program makes one block of sums, `[outputs, rows]`, at a time. TMA brings both operands to shared memory, a step of
inputs at a time. The weights are wgmma's left operand, since only that one may come from registers, and since the right
one may be as few as 8 rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.devices import Target
from moe_jax.kernels.hopper import unpacking
from moe_jax.quant import quantize
from moe_jax.quant.packed import FORMATS, Matrix, Packed, Storage

SIDE = 64  # wgmma's count of outputs, and the inputs in a row of swizzled shared memory.
_HALF_OF_SHARED_MEMORY = 110 * 2**10  # With two programs on a core, one multiplies while the other starts or stores.
_MOST_STAGES = 6
# Programs take turns at the occupied blocks, so the worst routing's empty tiles cost nothing. This many make whole
# waves on an H100's 132 cores, whether each holds 2, 3, 4 or 6 programs.
MOST_PROGRAMS = 12 * 132
_BAND = 8  # Tiles whose blocks run side by side, so that they share an expert's weights through the L2 cache.
_BY_ROW = plgpu.Layout.WGMMA.reduce(0)
_NARROWEST_BOX = 16  # Bytes. TMA copies boxes only out of rows that are multiples of this.
_LONGEST_STEP = 256
_LONGEST_ODD_ROW = 8192  # Inputs. Scales in other rows are copied all at once, and must fit shared memory.
_MOST_WASTE = 1 / 20  # The share by which a matrix's last block may overhang it.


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
    """An operand, as arrays or as references. Packed values are FP8 or words of codes, and have `scales`.

    The scales of FP8 activations are transposed, to `[blocks of inputs, rows]`. Scales of one byte are joined, so that
    one load brings those of `SIDE` inputs. TMA cannot cut a step's scales out of rows of every length. Other rows are
    seen as `[outputs / SIDE, scales in a row, SIDE]`: the same bytes in the same order, in boxes of whole rows.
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
    box = _NARROWEST_BOX * block[1] // jnp.dtype(FORMATS[storage.format].scale_dtype).itemsize
    if block[0] == 1 and sizes[-1] > _LONGEST_ODD_ROW and sizes[-1] % box:
        return f"its matmul needs {storage.format} rows of over {_LONGEST_ODD_ROW} inputs to be multiples of {box}"
    return None


def default_blocks(storage: Storage, fp8_activations: bool, busy_rows: int, outputs: int = 128) -> BlockSizes:
    """Blocks whose sums stay in registers, and whose stages fill half of a core's shared memory."""
    rows = max(16, min(busy_rows, 64 if fp8_activations else 128))  # FP8 products keep two sets of sums.
    if storage.format == "fp8":
        inputs = quantize.BLOCK
    elif storage.block is not None:  # Long steps spread the pipeline's own instructions over more weights.
        inputs = _LONGEST_STEP if rows <= 64 else 128
    else:
        inputs = SIDE if outputs > SIDE else 2 * SIDE
    bits = FORMATS[storage.format].bits if storage.block else 8 * jnp.dtype(storage.format).itemsize
    stage_bytes = inputs * (rows * (1 if fp8_activations else 2) + outputs * bits // 8)
    return BlockSizes(rows, outputs, inputs, stages=max(2, min(_MOST_STAGES, _HALF_OF_SHARED_MEMORY // stage_bytes)))


def fitted(blocks: BlockSizes, widths: Sequence[int], depth: int, together: int = 1) -> BlockSizes:
    """The largest blocks within these that suit the matrices, of which a program takes `together` at once.

    A last block may overhang a little. TMA reads zeros there, and writes nothing. If steps become shorter, they get as
    many more stages as the same shared memory holds.
    """

    def largest(most: int, sizes: Sequence[int]) -> int:
        sides = range(SIDE, max(most, SIDE) + 1, SIDE)
        return max(side for side in sides if all(-size % side <= _MOST_WASTE * size for size in sizes))

    outputs, inputs = largest(blocks.outputs // together, widths), largest(blocks.inputs, [depth])
    stages = max(blocks.stages, min(_MOST_STAGES, blocks.stages * blocks.inputs // inputs))
    return BlockSizes(blocks.rows, outputs, inputs, stages)


def _view(matrix: Packed, dtype: DTypeLike) -> Array:
    """XLA does this without a copy."""
    return lax.bitcast_convert_type(matrix.words, dtype).reshape(*matrix.words.shape[:-1], -1)


def fp8_rows(x: Packed) -> Operand:
    return Operand(_view(x, jnp.float8_e4m3fn), x.scales.T)


def weights_for(x: Operand, matrix: Matrix) -> Operand:
    if not isinstance(matrix, Packed):
        return Operand(matrix)
    values, scales = _view(matrix, jnp.uint32 if x.scales is None else x.values.dtype), matrix.scales
    if scales.dtype == jnp.uint8:
        together = SIDE // matrix.block[1]
        scales = lax.bitcast_convert_type(scales.reshape(*scales.shape[:-1], -1, together), f"uint{8 * together}")
    *stack, outputs, per_row = scales.shape
    in_whole_steps = matrix.shape[-1] % _LONGEST_STEP == per_row * scales.dtype.itemsize % _NARROWEST_BOX == 0
    if matrix.block[0] == 1 and not in_whole_steps:
        scales = scales.reshape(*stack, outputs // SIDE, per_row, SIDE)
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
        return pl.cdiv(self.x.values.shape[1], self.blocks.inputs)

    @property
    def accumulators(self) -> list[Any]:
        return [plgpu.ACC((self.blocks.outputs, self.blocks.rows), jnp.float32)] * len(self.matrices)

    def per_step(self, ref: Any) -> int:
        """The columns of a matrix's values or scales that one step takes."""
        return ref.shape[1] * self.blocks.inputs // self.x.values.shape[1]

    def block_scale(self, matrix: Operand, step: Array | int) -> Array:
        """The one scale of a step's FP8 weights. It comes straight from global memory, being too small for TMA."""
        return matrix.scales[lax.div(self.block * self.blocks.outputs, jnp.int32(quantize.BLOCK)), step]

    def pipeline(
        self, step: Callable[..., Any], carry: Any = None, delay_release: int = 0, more: Sequence[tuple[Any, Any]] = ()
    ) -> Any:
        """Call `step((index,), x, *matrices, *more, carry)` on each step's share of the operands, in shared memory.

        `more` has further references, each with its `BlockSpec`.
        """
        weights = self.matrices[0].values
        columns = self.per_step(weights)
        x_spec = plgpu.BlockSpec(
            (self.blocks.rows, self.blocks.inputs), lambda k: (self.tile, k), delay_release=delay_release
        )
        matrix_spec = plgpu.BlockSpec(
            (self.blocks.outputs, columns),
            lambda k: (self.block, k),
            delay_release=delay_release,
            transforms=_swizzled_words(columns, weights.shape[1]) if weights.dtype == jnp.uint32 else (),
        )
        refs, specs = zip(
            (self.x.values, x_spec), *((matrix.values, matrix_spec) for matrix in self.matrices), *more, strict=True
        )
        stages = self.blocks.stages
        run = plgpu.emit_pipeline(
            step, grid=(self.steps,), in_specs=specs, max_concurrent_steps=stages, init_carry=carry
        )
        return run(*refs)


def _swizzled_words(per_step: int, per_row: int) -> tuple[Any, Any]:
    """A warp reads 16 bytes from each of 8 rows at once. Any swizzle puts those in different banks."""
    words = math.gcd(32, per_step, per_row)
    return plgpu.TilingTransform((8, words)), plgpu.SwizzleTransform(4 * words)  # type: ignore[abstract]


def sums(work: TileWork) -> list[Array]:
    """For each matrix, its block of the product in float32."""
    if work.x.scales is not None:
        return _fp8_sums(work)
    if work.storage.block is not None:
        loop = _add_fp8_weights if work.storage.format == "fp8" else _add_four_bit_weights
    else:
        loop = _add_plain if work.storage.format == work.x.values.dtype.name else _add_converted

    def run(*totals: Any) -> list[Array]:
        loop(work, totals)
        return [_rescaled(work, total[...], matrix) for total, matrix in zip(totals, work.matrices, strict=True)]

    return pl.run_scoped(run, *work.accumulators)


def _rescaled(work: TileWork, total: Array, matrix: Operand) -> Array:
    """Apply the factors that all of a matrix's weights share, and that unpacking left out."""
    if (factor := unpacking.LEFT_FOR_THE_SUMS.get(work.storage.format)) is None:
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


def _add_packed_step(
    work: TileWork, totals: Sequence[Any], x: Any, matrices: Sequence[Any], scales_of: Callable[[int, int], list[Array]]
) -> None:
    """`scales_of(matrix, part)` gives the scales of the step's `part`th `SIDE` inputs."""
    parts = work.blocks.inputs // SIDE
    for part in range(parts):
        for i, (total, codes) in enumerate(zip(totals, matrices, strict=True)):
            # A swizzled buffer cannot be sliced this finely. The loads of words that are not used are compiled away.
            words, count = plgpu.load(codes, layout=unpacking.WORDS, optimized=False), codes.shape[1] // parts
            own = words[:, part * count : (part + 1) * count]
            values = unpacking.unpack(work.storage.format, own, scales_of(i, part), work.target.interpret)
            plgpu.wgmma(total, values, x.at[:, pl.ds(part * SIDE, SIDE)].T)
            plgpu.wgmma_wait(1)  # The next weights are unpacked while these are multiplied.
    _finish_reading()


def _add_fp8_weights(work: TileWork, totals: Sequence[Any]) -> None:
    """A step is one block of the weights' scales."""

    def load_scales(index: Array | int) -> list[Array]:
        return [work.block_scale(matrix, index) for matrix in work.matrices]

    def step(indices: tuple[Array], x: Any, *rest: Any) -> list[Array]:
        *matrices, scales = rest
        next_scales = load_scales(jnp.minimum(indices[0] + 1, work.steps - 1))  # They arrive while this step runs.
        by_output = [plgpu.layout_cast(jnp.full(work.blocks.outputs, one), unpacking.BY_OUTPUT) for one in scales]
        _add_packed_step(work, totals, x, matrices, lambda i, _: [by_output[i]])
        return next_scales

    work.pipeline(step, load_scales(0))


def _add_four_bit_weights(work: TileWork, totals: Sequence[Any]) -> None:
    """Each output has its own scales. They travel with each step's codes if TMA can copy them so, or else up front."""
    scales, outputs = [matrix.scales for matrix in work.matrices], work.blocks.outputs
    count, per_row, per_step = len(scales), scales[0].shape[1], work.per_step(scales[0])
    per_part = per_step * SIDE // work.blocks.inputs

    def add_step(x: Any, matrices: Sequence[Any], buffers: Sequence[Any], first_of: Callable[[int], Any]) -> None:
        """`first_of(part)` is the column of the buffers at which the scales of a part of the step begin."""

        def scales_of(i: int, part: int) -> list[Array]:
            columns = (first_of(part) + j for j in range(per_part))
            return [unpacking.load_column(buffers[i], outputs, at, work.target.interpret) for at in columns]

        _add_packed_step(work, totals, x, matrices, scales_of)

    def with_the_codes() -> None:
        box = max(per_step, _NARROWEST_BOX // scales[0].dtype.itemsize)  # It may hold several steps' scales.

        def step(indices: tuple[Array], x: Any, *buffers: Any) -> None:
            first = indices[0] * per_step & box - 1 if per_step < box else 0
            add_step(x, buffers[:count], buffers[count:], lambda part: first + part * per_part)

        spec = plgpu.BlockSpec((outputs, box), lambda k: (work.block, k >> int(math.log2(box // per_step))))
        work.pipeline(step, more=[(ref, spec) for ref in scales])

    def up_front(arrived: Any, *buffers: Any) -> None:
        for ref, buffer in zip(scales, buffers, strict=True):
            plgpu.copy_gmem_to_smem(ref.at[pl.ds(work.block * (outputs // SIDE), outputs // SIDE)], buffer, arrived)

        def step(indices: tuple[Array], x: Any, *matrices: Any) -> None:
            pl.when(indices[0] == 0)(lambda: plgpu.barrier_wait(arrived))

            def first_of(part: int) -> Array:
                """Where the last step overhangs, `x` is zero, so the row's last scales will do."""
                first, may_overhang = indices[0] * per_step + part * per_part, part and per_row % per_step
                return jnp.minimum(first, per_row - per_part) if may_overhang else first

            add_step(x, matrices, buffers, first_of)

        work.pipeline(step)

    if scales[0].ndim == 2:
        with_the_codes()
    else:
        buffer = plgpu.SMEM((outputs // SIDE, per_row, SIDE), scales[0].dtype)
        pl.run_scoped(up_front, plgpu.Barrier(num_arrivals=count), *[buffer] * count)


def _fp8_sums(work: TileWork) -> list[Array]:
    """FP8 times FP8. A step is one block of both operands' scales.

    Its product is scaled and added outside the tensor cores, whose own FP8 sums keep too few bits for a long row.
    """
    shape, rows = (work.blocks.outputs, work.blocks.rows), pl.ds(work.tile * work.blocks.rows, work.blocks.rows)

    def load_scales(index: Array | int) -> tuple[Array, list[Array]]:
        of_rows = plgpu.load(work.x.scales.at[index, rows], layout=_BY_ROW, optimized=False)
        return of_rows, [work.block_scale(matrix, index).astype(jnp.float32) for matrix in work.matrices]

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
