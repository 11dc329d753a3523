"""Converting a matrix's integer codes, zero points, groups and scales to a device's layout, a few rows at a time."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from moe_jax.checkpoint.reading.views import Converted, View, storage_of
from moe_jax.errors import MoEJaxError
from moe_jax.quant.packed import FORMATS, Packed, Storage, pack_codes

type Rows = Callable[[np.ndarray], np.ndarray]  # Gives the rows whose numbers it is given.

_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # Where in a word AWQ puts each of eight outputs.


def damaged(fault: str) -> MoEJaxError:
    return MoEJaxError(f"{fault}, so the checkpoint is damaged. Download or quantise it again.")


def fields_of(words: np.ndarray, bits: int, places: np.ndarray) -> np.ndarray:
    """A byte for each field at `places`, where a row is a stream of fields of so many bits, lowest first."""
    stream, (first, shifts) = np.ascontiguousarray(words).view(np.uint8), np.divmod(places * bits, 8)
    found = stream.take(first, axis=1)
    if 8 % bits:  # A field may run into the next byte.
        found = found | stream.take(first + 1, axis=1, mode="clip").astype(np.uint16) << 8
    return (found >> shifts.astype(np.uint8)).astype(np.uint8, copy=False) & np.uint8(2**bits - 1)


def awq_rows(words: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A byte for each code of these outputs, from AWQ's `[inputs or groups, outputs / 8]`."""
    return fields_of(words, 4, rows // 8 * 8 + _AWQ_PLACES[rows % 8]).T


def gptq_zero_points(words: np.ndarray, bits: int, less_one: bool, rows: np.ndarray) -> np.ndarray:
    """The zero points of these outputs, from GPTQ's `[groups, outputs * bits / 32]`."""
    if less_one and bits != 3:  # The ones were taken from whole words, so a zero point of 0 borrowed from the next.
        words, less_one = words.view(np.uint32) + np.uint32((2**32 - 1) // (2**bits - 1)), False
    return fields_of(words, bits, rows).T + np.uint8(less_one) & np.uint8(2**bits - 1)


def order_of(name: str, groups: np.ndarray, size: int) -> np.ndarray | None:
    """The inputs sorted by their groups, or None if they are so already."""
    in_order = np.arange(len(groups)) // size
    if np.array_equal(groups, in_order) or (groups == -1).all():  # compressed-tensors leaves an unused one at -1.
        return None
    if not 0 <= groups.min() <= groups.max() <= in_order[-1]:
        raise damaged(f"Tensor {name} has groups from {groups.min()} to {groups.max()}, not from 0 to {in_order[-1]}")
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], in_order):
        raise damaged(f"Tensor {name} does not put {size} inputs in each group")
    return order


def ordered_alike(views: Sequence[View]) -> list[View]:
    """The experts' views, all with an order if any has one."""

    def with_order(view: View) -> View:
        if isinstance(view, np.ndarray) or (storage := storage_of(view)).reordered or storage.block is None:
            return view
        if isinstance(view, Packed):
            return dataclasses.replace(view, order=np.arange(view.shape[1], dtype=np.int32)[None])
        return Converted(view.shape, storage._replace(reordered=True), lambda rows: with_order(view.read(rows)))  # type: ignore[arg-type, return-value]

    return list(map(with_order, views) if any(storage_of(view).reordered for view in views) else views)


def as_scales(name: str, stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Scales in a type that holds them exactly. Bytes are the exponents of powers of two."""
    values = (stored.view(jnp.float8_e8m0fnu) if stored.dtype == np.uint8 else stored).astype(np.float32)
    if not np.isfinite(values).all():
        raise damaged(f"Tensor {name} has a scale that is not finite")
    with np.errstate(over="ignore"):
        scales = values.astype(dtype, copy=False)
    if stored.dtype != dtype and not np.array_equal(scales, values):
        raise MoEJaxError(f"Tensor {name} has scales that are not {dtype.name}. Remove scale_dtype from config.json.")
    return scales


@dataclasses.dataclass(frozen=True)
class Integers:
    """A matrix of unsigned integer codes in a file.

    Attributes:
        words: Gives rows as streams of codes, each in a field of `field_bits`.
        zero_points: If there are some and the storage has no offsets, they must all be in the middle of the range.
    """

    name: str
    shape: tuple[int, int]
    storage: Storage
    bits: int
    field_bits: int
    words: Rows
    scales: Rows
    zero_points: Rows | None = None
    order: np.ndarray | None = None

    def view(self) -> Converted:
        return Converted(self.shape, self.storage, self._read)

    def _read(self, rows: np.ndarray) -> Packed:
        format, block, bits = self.storage.format, self.storage.block, FORMATS[self.storage.format].bits
        assert block is not None
        words, scales, middle = self.words(rows), self.scales(rows), 2 ** (self.bits - 1)
        offsets = None if self.zero_points is None else self.zero_points(rows)
        if offsets is not None and self.storage.offsets is None:
            if (offsets != middle).any():
                raise MoEJaxError(
                    f"The config says that {self.name} is symmetric, but its zero points are not all {middle}. "
                    "Correct the config's sym, symmetric or checkpoint_format."
                )
            offsets = None
        if self.bits == self.field_bits == bits and bits in (4, 8) and self.order is None:
            return Packed(np.ascontiguousarray(words).view(np.int32), scales, format, block, offsets=offsets)
        if self.field_bits == 8 and self.order is None:
            codes = words.view(np.uint8)
        else:
            codes = fields_of(words, self.field_bits, np.arange(self.shape[1]) if self.order is None else self.order)
        if self.bits < self.field_bits and int(codes.max(initial=0)) >> self.bits:
            raise damaged(f"{self.name} has a code that does not fit its config's {self.bits} bits")
        if offsets is None and self.bits < bits:
            codes = codes + np.uint8(2 ** (bits - 1) - middle)
        order = None if self.order is None else self.order[None]
        return pack_codes(codes, scales, format, block, offsets=offsets, order=order)
