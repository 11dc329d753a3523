"""Hopper's matmul in Mosaic GPU, which the experts and the dense matrices share: its operands and inner loops.

A program makes one block of sums, `[outputs, rows]`, at a time. TMA brings both operands to shared memory, a step of
inputs at a time. The weights are wgmma's left operand, since only that one may come from registers, and since the right
one may be as few as 8 rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.activation import Activation
from moe_jax.kernels.devices import Target
from moe_jax.kernels.hopper import unpacking
from moe_jax.kernels.hopper.blocks import SIDE, BlockSizes, SideArray, side_arrays
from moe_jax.kernels.hopper.programs import left_for_the_sums
from moe_jax.kernels.hopper.unpacking import BY_OUTPUT, WORDS_AT_ONCE, Column
from moe_jax.quant.packed import Matrix, Packed, Storage

# Programs take turns at the occupied blocks, so the worst routing's empty tiles cost nothing. This many make whole
# waves on an H100's 132 cores, whether each holds 2, 3, 4 or 6 programs.
MOST_PROGRAMS = 12 * 132
_BAND = 8  # Tiles whose blocks run side by side, so that they share an expert's weights through the L2 cache.
_ACTIVATED_AT_ONCE = 64  # Rows.
_BY_ROW = plgpu.Layout.WGMMA.reduce(0)


class Operand(NamedTuple):
    """An operand, as arrays or as references. Packed values are FP8 or words of codes, and have `scales`.

    The scales of FP8 activations are transposed, to `[blocks of inputs, rows]`. A `SideArray` whose rows TMA cannot cut
    is seen as `[outputs / SIDE, elements in a row, SIDE]`: the same bytes in the same order, in boxes of whole rows.
    """

    values: Any
    scales: Any = None
    overall_scale: Any = None
    high_words: Any = None
    offsets: Any = None


def _view(array: Array, dtype: DTypeLike) -> Array:
    """The same bytes in each row, as another type. XLA does this without a copy."""
    rows, together = array.shape[:-1], jnp.dtype(dtype).itemsize // array.dtype.itemsize
    parts = array.reshape(*rows, -1, together) if together > 1 else array
    return lax.bitcast_convert_type(parts, dtype).reshape(*rows, -1)


def fp8_rows(x: Packed) -> Operand:
    return Operand(_view(x.words, jnp.float8_e4m3fn), x.scales.T)


def weights_for(x: Operand, matrix: Matrix) -> Operand:
    if not isinstance(matrix, Packed):
        return Operand(matrix)
    if x.scales is not None:
        return Operand(
            _view(matrix.words, x.values.dtype), matrix.scales[..., 0] if matrix.block[0] == 1 else matrix.scales
        )
    *stack, outputs, depth = matrix.shape
    operand = Operand(_view(matrix.words, jnp.uint32), matrix.scales, matrix.overall_scale)
    for array in side_arrays(Storage.of(matrix), depth):
        elements = _view(getattr(matrix, array.name), array.dtype)
        if not array.inputs_of_a_box:
            elements = elements.reshape(*stack, outputs // SIDE, -1, SIDE)
        operand = operand._replace(**{array.name: elements})
    return operand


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


def _store_through(
    fill: Callable[[Any], None], shape: tuple[int, ...], out_ref: Any, down: Array, across: Array
) -> None:
    def through(staging: Any) -> None:
        fill(staging)
        place = pl.ds(down * shape[0], shape[0]), pl.ds(across * shape[1], shape[1])
        plgpu.copy_smem_to_gmem(staging, out_ref.at[place])
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through, plgpu.SMEM(shape, out_ref.dtype))


def store(values: Float[Array, "rows columns"], out_ref: Any, down: Array, across: Array) -> None:
    """Put a block at its place among those of `out_ref`."""

    def fill(staging: Any) -> None:
        staging[...] = values.astype(out_ref.dtype)
        plgpu.commit_smem()

    _store_through(fill, values.shape, out_ref, down, across)


def store_sums(
    totals: Sequence[Array], out_ref: Any, tile: Array, block: Array, activation: Activation | None = None
) -> None:
    """The same for one matrix's `sums`, which are transposed, or for the activation of two."""
    outputs, rows = totals[0].shape
    at_once = min(rows, _ACTIVATED_AT_ONCE) if activation else rows

    def fill_from(start: int, staging: Any) -> None:
        parts = [total[:, start : start + at_once] for total in totals]
        values = (activation(*parts) if activation else parts[0]).astype(out_ref.dtype)
        staging.at[pl.ds(start, at_once)].T[...] = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)

    def fill(staging: Any) -> None:
        fill_from(0, staging)
        # Left to interleave all of a tall tile's activations, ptxas takes every register, and sometimes spills. It
        # moves none across a branch, and cannot tell that this one is always taken.
        for start in range(at_once, rows, at_once):
            pl.when(tile > -start)(functools.partial(fill_from, start, staging))
        plgpu.commit_smem()

    _store_through(fill, (rows, outputs), out_ref, tile, block)


def by_output(ref: Any, block: Array, shape: tuple[int, ...]) -> Float[Array, "outputs rows"]:
    """A vector's elements for a block of sums. Where the block overhangs, the last ones are read again."""
    starts = (jnp.minimum(block * shape[0] + start, ref.shape[0] - SIDE) for start in range(0, shape[0], SIDE))
    parts = (plgpu.load(ref.at[pl.ds(start, SIDE)], layout=BY_OUTPUT, optimized=False) for start in starts)
    return jnp.concatenate([lax.broadcast_in_dim(part.astype(jnp.float32), (SIDE, shape[1]), [0]) for part in parts])


def _divided(index: Array | int, divisor: int) -> Array | int:
    """An index is never negative, so this needs none of the instructions that `//` spends on signs."""
    if isinstance(index, int) or divisor == 1:
        return index if divisor == 1 else index // divisor
    return index >> divisor.bit_length() - 1 if divisor.bit_count() == 1 else lax.div(index, jnp.int32(divisor))


def _piece_at(index: Array | int, stride: int, within: int, piece: int) -> Array | int:
    """`(index * stride + within) // piece`, with no division if `piece` divides `stride`."""
    common = math.gcd(stride, piece)
    return _divided(index * (stride // common) + within // common, piece // common)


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
    def depth(self) -> int:
        return self.x.values.shape[1]

    @property
    def steps(self) -> int:
        return pl.cdiv(self.depth, self.blocks.inputs)

    @property
    def accumulators(self) -> list[Any]:
        return [plgpu.ACC((self.blocks.outputs, self.blocks.rows), jnp.float32)] * len(self.matrices)

    def block_scale(self, matrix: Operand, step: Array | int, down: int = 0, across: int = 0) -> Array:
        """The scale of FP8's block of several rows that holds this place in a step's weights.

        It comes straight from global memory, being too small for TMA. Where the step overhangs, the last one will do.
        """
        assert self.storage.block is not None
        indices, strides, place = (self.block, step), (self.blocks.outputs, self.blocks.inputs), []
        sizes = matrix.values.shape[0], self.depth
        for index, stride, within, side, size in zip(
            indices, strides, (down, across), self.storage.block, sizes, strict=True
        ):
            found = _piece_at(index, stride, within, side)
            place.append(jnp.minimum(found, (size - 1) // side) if within and size % stride else found)
        return matrix.scales[tuple(place)]

    def pipeline(
        self, step: Callable[..., Any], carry: Any = None, delay_release: int = 0, more: Sequence[tuple[Any, Any]] = ()
    ) -> Any:
        """Call `step((index,), x, *matrices, *more, carry)` on each step's share of the operands, in shared memory.

        `more` has further references, each with its `BlockSpec`.
        """
        weights = self.matrices[0].values
        columns = weights.shape[1] * self.blocks.inputs // self.depth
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


def _swizzled_words(per_step: int, per_row: int) -> tuple[Any, ...]:
    """A warp reads 16 bytes from each of 8 rows at once. Any swizzle puts those in different banks."""
    words = math.gcd(32, per_step, per_row)
    if words == WORDS_AT_ONCE:  # Too narrow for one. The 8 rows must then be neighbours in memory.
        return () if words == per_step else (plgpu.TilingTransform((8, words)),)  # type: ignore[abstract]
    return plgpu.TilingTransform((8, words)), plgpu.SwizzleTransform(4 * words)  # type: ignore[abstract]


def sums(work: TileWork) -> list[Array]:
    """For each matrix, its block of the product in float32."""
    if work.x.scales is not None:
        return _fp8_sums(work)
    if work.storage.block is not None:
        loop = _add_in_groups if work.storage.block[0] == 1 else _add_in_tall_blocks
    else:
        loop = _add_plain if work.storage.format == work.x.values.dtype.name else _add_converted

    def run(*totals: Any) -> list[Array]:
        loop(work, totals)
        return [_rescaled(work, total[...], matrix) for total, matrix in zip(totals, work.matrices, strict=True)]

    return pl.run_scoped(run, *work.accumulators)


def _rescaled(work: TileWork, total: Array, matrix: Operand) -> Array:
    """Apply the factors that all of a matrix's weights share, and that unpacking left out."""
    if work.storage.block is None:
        return total
    factor = left_for_the_sums(work.storage)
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


type _ColumnsOfAPart = Callable[[int], list[Column]]  # An array's share of the step's `n`th `SIDE` inputs.


def _whole_words(buffer: Any, parts: int) -> _ColumnsOfAPart:
    """From a buffer that has just one step's words. Each 16 bytes are loaded once, when they are first needed."""
    per_part = buffer.shape[1] // parts
    at_once = max(per_part, WORDS_AT_ONCE)

    @functools.cache
    def load(i: int) -> Array:
        # A swizzled buffer cannot be sliced this finely. The loads of words that are not used are compiled away.
        return plgpu.load(buffer, layout=unpacking.WORDS, optimized=False)[:, i * at_once : (i + 1) * at_once]

    return lambda part: [Column(load(i // at_once), i % at_once) for i in range(part * per_part, (part + 1) * per_part)]


def _add_packed_step(
    work: TileWork, totals: Sequence[Any], x: Any, matrices: Sequence[Any], beside: Sequence[dict[str, _ColumnsOfAPart]]
) -> None:
    """`beside` has each matrix's other arrays, by name."""
    parts = work.blocks.inputs // SIDE
    arrays = [{"words": _whole_words(words, parts)} | others for words, others in zip(matrices, beside, strict=True)]
    for part in range(parts):
        for total, own in zip(totals, arrays, strict=True):
            columns = {name: of_a_part(part) for name, of_a_part in own.items()}
            values = unpacking.unpack(work.storage, columns, work.target.interpret)
            plgpu.wgmma(total, values, x.at[:, pl.ds(part * SIDE, SIDE)].T)
            plgpu.wgmma_wait(1)  # The next weights are unpacked while these are multiplied.
    _finish_reading()


def _add_in_tall_blocks(work: TileWork, totals: Sequence[Any]) -> None:
    """FP8 whose scales are for blocks of several rows. Every thread loads all those of a step."""
    assert work.storage.block is not None
    outputs, inputs = work.blocks.outputs, work.blocks.inputs
    height, width = map(math.gcd, work.storage.block, (outputs, inputs))
    bands, group = range(0, outputs, height), min(width, SIDE)
    by_row = work._replace(storage=Storage("fp8", (1, group), "float32"))

    def load_scales(index: Array | int) -> list[list[list[Array]]]:
        return [
            [[work.block_scale(matrix, index, down, across) for down in bands] for across in range(0, inputs, width)]
            for matrix in work.matrices
        ]

    def down_the_outputs(scales: list[Array]) -> Column:
        column, *others = (plgpu.layout_cast(jnp.full(outputs, one.astype(jnp.float32)), BY_OUTPUT) for one in scales)
        for down, other in zip(bands[1:], others, strict=True):
            column = jnp.where(plgpu.broadcasted_iota(jnp.int32, (outputs,), 0, layout=BY_OUTPUT) < down, column, other)
        return Column(lax.bitcast_convert_type(column, jnp.uint32))

    def of_a_matrix(scales: list[list[Array]]) -> _ColumnsOfAPart:
        column = functools.cache(lambda i: down_the_outputs(scales[i]))
        return lambda part: [column(start // width) for start in range(part * SIDE, (part + 1) * SIDE, group)]

    def step(indices: tuple[Array], x: Any, *rest: Any) -> Any:
        *matrices, scales = rest
        next_scales = load_scales(jnp.minimum(indices[0] + 1, work.steps - 1))  # They arrive while this step runs.
        _add_packed_step(by_row, totals, x, matrices, [{"scales": of_a_matrix(own)} for own in scales])
        return next_scales

    work.pipeline(step, load_scales(0))


def _box_spec(work: TileWork, array: SideArray) -> Any:
    """How a step's share of an array comes to shared memory. TMA's narrowest box may hold that of several steps."""
    assert array.inputs_of_a_box
    columns = array.step_bytes(work.blocks.inputs) // array.dtype.itemsize
    steps = pl.cdiv(array.inputs_of_a_box, work.blocks.inputs)
    transforms = _swizzled_words(columns, array.entries * array.per_entry) if steps == 1 else ()
    return plgpu.BlockSpec(
        (work.blocks.outputs, columns), lambda k: (work.block, _divided(k, steps)), transforms=transforms
    )


def _columns_in(work: TileWork, array: SideArray, buffer: Any, step: Array) -> _ColumnsOfAPart:
    """From the array's buffer in shared memory, which has a step's share of each row, or several steps', or all."""
    inputs = work.blocks.inputs
    if array.inputs_of_a_box:
        if (steps := pl.cdiv(array.inputs_of_a_box, inputs)) == 1:
            return _whole_words(buffer, inputs // SIDE)
        step -= _divided(step, steps) * steps

    @functools.cache
    def load(within: int) -> list[Column]:
        entry = _piece_at(step, inputs, within, array.inputs) if array.entries > 1 else 0
        if not array.inputs_of_a_box and within and work.depth % inputs:
            entry = jnp.minimum(entry, array.entries - 1)  # Where the step overhangs, `x` is zero, so the last will do.
        places = (entry * array.per_entry + i for i in range(array.per_entry))
        columns = (unpacking.load_column(buffer, work.blocks.outputs, at, work.target.interpret) for at in places)
        return [Column(column.astype(jnp.uint32)) for column in columns]

    shared = math.gcd(inputs, array.inputs) if array.entries > 1 else inputs
    return lambda part: load(part * SIDE // shared * shared)


def _add_in_groups(work: TileWork, totals: Sequence[Any]) -> None:
    """Each output has its own scales. A `SideArray` travels with each step's codes if it can, or else up front."""
    count, bands = len(work.matrices), work.blocks.outputs // SIDE
    every = [(i, array) for array in side_arrays(work.storage, work.depth) for i in range(count)]
    refs = {(i, array): getattr(work.matrices[i], array.name) for i, array in every}
    travelling = [(i, array) for i, array in every if array.inputs_of_a_box]
    up_front = [key for key in every if key not in travelling]

    def run(arrived: Any = None, *copies: Any) -> None:
        for key, copy in zip(up_front, copies, strict=True):
            plgpu.copy_gmem_to_smem(refs[key].at[pl.ds(work.block * bands, bands)], copy, arrived)

        def step(indices: tuple[Array], x: Any, *buffers: Any) -> None:
            if up_front:
                pl.when(indices[0] == 0)(lambda: plgpu.barrier_wait(arrived))
            beside: list[dict[str, _ColumnsOfAPart]] = [{} for _ in range(count)]
            for (i, array), buffer in zip(travelling + up_front, buffers[count:] + copies, strict=True):
                beside[i][array.name] = _columns_in(work, array, buffer, indices[0])
            _add_packed_step(work, totals, x, buffers[:count], beside)

        work.pipeline(step, more=[(refs[key], _box_spec(work, key[1])) for key in travelling])

    if up_front:
        copies = [plgpu.SMEM((bands, *refs[key].shape[1:]), refs[key].dtype) for key in up_front]
        pl.run_scoped(run, plgpu.Barrier(num_arrivals=len(copies)), *copies)
    else:
        run()


def _fp8_sums(work: TileWork) -> list[Array]:
    """FP8 times FP8. A step lies within one block of both operands' scales.

    Its product is scaled and added outside the tensor cores, whose own FP8 sums keep too few bits for a long row.
    """
    shape, rows = (work.blocks.outputs, work.blocks.rows), pl.ds(work.tile * work.blocks.rows, work.blocks.rows)
    by_channel = work.matrices[0].scales.ndim == 1  # Those scales wait for the whole sums.

    def load_scales(index: Array | int) -> tuple[Array, list[Array]]:
        of_rows = plgpu.load(work.x.scales.at[index, rows], layout=_BY_ROW, optimized=False)
        return of_rows, [work.block_scale(one, index).astype(jnp.float32) for one in work.matrices if not by_channel]

    def step(indices: tuple[Array], x: Any, *rest: Any) -> Any:
        *matrices, (totals, (of_rows, of_weights)) = rest
        next_scales = load_scales(jnp.minimum(indices[0] + 1, work.steps - 1))  # They arrive while this step runs.

        def multiply(*products: Any) -> list[Array]:
            for product, matrix in zip(products, matrices, strict=True):
                plgpu.wgmma(product, matrix, x.T)
            return [product[...] for product in products]

        products = pl.run_scoped(multiply, *work.accumulators)
        of_both = [of_rows] * len(products) if by_channel else [scale * of_rows for scale in of_weights]
        factors = [lax.broadcast_in_dim(factor, shape, [1]) for factor in of_both]
        return [total + p * factor for total, p, factor in zip(totals, products, factors, strict=True)], next_scales

    zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)
    totals, _ = work.pipeline(step, ([zeros] * len(work.matrices), load_scales(0)))
    if not by_channel:
        return totals
    return [total * by_output(one.scales, work.block, shape) for total, one in zip(totals, work.matrices, strict=True)]
