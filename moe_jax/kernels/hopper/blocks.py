"""Which matrices Hopper's matmul takes, and the blocks in which it cuts them up."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from moe_jax.quant import quantize
from moe_jax.quant.packed import FORMATS, Storage

SIDE = 64  # wgmma's count of outputs, and the inputs in a row of swizzled shared memory.
NARROWEST_BOX = 16  # Bytes. TMA copies boxes only out of rows that are multiples of this.
_HALF_OF_SHARED_MEMORY = 110 * 2**10  # With two programs on a core, one multiplies while the other starts or stores.
_MOST_STAGES = 6
_LONGEST_STEP = 256
_MOST_UP_FRONT, _LONGEST_BOX = 576, 256  # The bytes for each output that shared memory has room for; TMA's elements.
_MOST_WASTE = 1 / 20  # The share by which a matrix's last block may overhang it.
_SMALLEST_SQUARE = 32  # Of FP8's blocks of several rows. A thread holds the scales of all those in a step.


class BlockLimits(NamedTuple):
    """What matrices of any storage may use. They are `fitted` to each.

    Attributes:
        rows: The height of a tile.
        outputs: The most outputs that a program makes at once.
        memory: The bytes of shared memory that the stages of its pipeline may fill, if there are over two.
    """

    rows: int = 16
    outputs: int = 128
    memory: int = _HALF_OF_SHARED_MEMORY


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


class SideArray(NamedTuple):
    """An array beside the words that also has a row for each output: scales, offsets or high bits.

    Attributes:
        name: Its field in `Packed`.
        inputs: `SIDE`, or a group's if that is more. A row has `entries` of `size` bytes, each for so many inputs.
    """

    name: str
    inputs: int
    size: int
    entries: int

    @property
    def dtype(self) -> np.dtype:
        """What it is read as, so that one load brings several groups' scales."""
        return np.dtype(f"uint{8 * min(4, self.size)}")

    @property
    def per_entry(self) -> int:
        return self.size // self.dtype.itemsize

    @property
    def inputs_of_a_box(self) -> int | None:
        """Those of TMA's narrowest box. None if TMA cannot cut the rows, so that all is copied up front."""
        return None if self.entries * self.size % NARROWEST_BOX else self.inputs * NARROWEST_BOX // self.size

    def step_bytes(self, inputs: int) -> int:
        """For each output, in a stage of a pipeline whose steps take so many inputs."""
        return max(NARROWEST_BOX, inputs * self.size // self.inputs) if self.inputs_of_a_box else 0


def side_arrays(storage: Storage, depth: int) -> list[SideArray]:
    """Those of a matrix with `depth` inputs. Blocks of several rows have none: their scales are read one by one."""
    if storage.block is None or storage.block[0] > 1:
        return []
    inputs, groups = max(SIDE, min(storage.block[1], depth)), max(1, SIDE // storage.block[1])
    types = {"scales": storage.scale_dtype} | ({"offsets": jnp.dtype(storage.offsets)} if storage.offsets else {})
    arrays = [SideArray(name, inputs, groups * dtype.itemsize, -(-depth // inputs)) for name, dtype in types.items()]
    high_bits = FORMATS[storage.format].high_bits
    return arrays + [SideArray("high_words", SIDE, SIDE * high_bits // 8, depth // SIDE)] * bool(high_bits)


def multiplies_fp8(storage: Storage, depth: int) -> bool:
    """Whether FP8 wgmma can take the weights: each 128 inputs must share a scale, and so must each block of outputs."""
    if storage.format != "fp8" or storage.block is None or depth % quantize.BLOCK:
        return False
    height, width = storage.block
    return width >= depth if height == 1 else height % quantize.BLOCK == width % quantize.BLOCK == 0


def obstacle(storage: Storage, dtype: str, fp8_activations: bool, sizes: Sequence[int]) -> str | None:
    """Why the kernel cannot multiply by matrices with these sides, of which the inputs are last, or None."""
    if dtype == "float32":
        return "its matmul takes 16-bit activations, not float32"
    if any(size % SIDE for size in sizes):
        return f"its matmul needs sizes that are multiples of {SIDE}, not {' x '.join(map(str, sizes))} on a rank"
    if storage.block is None or (fp8_activations and multiplies_fp8(storage, sizes[-1])):
        return None
    if dtype != "bfloat16":
        return f"its matmul unpacks {storage.format} to bfloat16, not {dtype}"
    if not _unpacks(storage, sizes[-1]):
        return f"its matmul cannot unpack {storage}"
    up_front = [array for array in side_arrays(storage, sizes[-1]) if not array.inputs_of_a_box]
    too_long = any(array.entries * array.per_entry > _LONGEST_BOX for array in up_front)
    if too_long or sum(array.entries * array.size for array in up_front) > _MOST_UP_FRONT:
        multiple = max(array.inputs * NARROWEST_BOX // array.size for array in up_front)
        return f"its matmul needs {storage} rows as long as {sizes[-1]} inputs to be multiples of {multiple}"
    return None


def _unpacks(storage: Storage, depth: int) -> bool:
    assert storage.block is not None
    (height, width), format = storage.block, FORMATS[storage.format]
    if format.decode_scale:
        return storage == Storage.usual(storage.format)
    if height == 1:
        return width in (16, 32) or width % SIDE == 0 or width >= depth
    return storage.format == "fp8" and height % _SMALLEST_SQUARE == width % _SMALLEST_SQUARE == 0


def default_rows(fp8_activations: bool, busy_rows: int) -> int:
    """A tile whose sums stay in registers. FP8 products keep two sets of them."""
    return max(16, min(busy_rows, 64 if fp8_activations else 128))


def fitted(
    limits: BlockLimits, storage: Storage, by_fp8: bool, widths: Sequence[int], depth: int, together: int = 1
) -> BlockSizes:
    """The largest blocks within the limits that suit the matrices, of which a program takes `together` at once.

    A last block may overhang a little. TMA reads zeros there, and writes nothing.
    """
    arrays = [] if by_fp8 else side_arrays(storage, depth)
    bits = FORMATS[storage.format].bits if storage.block else 8 * jnp.dtype(storage.format).itemsize

    def sides(most: int, sizes: Sequence[int]) -> list[int]:
        every = range(SIDE, max(most, SIDE) + 1, SIDE)
        return [side for side in every if all(-size % side <= _MOST_WASTE * size for size in sizes)]

    def stage_bytes(inputs: int) -> int:
        of_words = inputs * (bits - bits % 4) // 8
        of_an_output = of_words + sum(array.step_bytes(inputs) for array in arrays)
        return limits.rows * inputs * (1 if by_fp8 else 2) + together * outputs * of_an_output

    def is_in_step_with_boxes(inputs: int) -> bool:
        return all(inputs % box == 0 or box % inputs == 0 for array in arrays if (box := array.inputs_of_a_box))

    outputs = max(sides(limits.outputs // together, widths))
    if storage.block is None:
        longest = SIDE if limits.outputs > SIDE else 2 * SIDE
    else:  # Long steps spread the pipeline's own instructions over more weights.
        is_long = bits < 8 and 2 * stage_bytes(_LONGEST_STEP) <= _HALF_OF_SHARED_MEMORY
        longest = _LONGEST_STEP if is_long else quantize.BLOCK
    inputs = max(filter(is_in_step_with_boxes, sides(longest, [depth])))
    return BlockSizes(limits.rows, outputs, inputs, max(2, min(_MOST_STAGES, limits.memory // stage_bytes(inputs))))
