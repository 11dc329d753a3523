"""A weight's stored values, before any of them is read."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from moe_jax.quant.packed import Packed, Storage


@dataclasses.dataclass(frozen=True)
class Converted:
    """A stored weight whose bytes are not laid out as a device holds them. Its rows are converted as they are read.

    Attributes:
        storage: What they become. If that is packed, a block is one row high.
        read: Gives the rows whose numbers it is given, in that order. It is called from several threads.
    """

    shape: tuple[int, ...]
    storage: Storage
    read: Callable[[np.ndarray], np.ndarray | Packed]

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, rows: slice | np.ndarray) -> "Converted":
        """Some of the rows, or all in another order. Nothing is read."""

        def numbers() -> np.ndarray:  # They are not kept, since a model has tens of thousands of experts' views.
            return np.arange(len(self))[rows]

        return Converted((len(numbers()), *self.shape[1:]), self.storage, lambda wanted: self.read(numbers()[wanted]))


# The arrays of the first two kinds are memory-mapped.
type View = np.ndarray | Packed | Converted


def storage_of(view: View) -> Storage:
    return view.storage if isinstance(view, Converted) else Storage.of(view)


def count_parts(part: str | None) -> int:
    """The weights that share a tensor with one that is this `Stored.part` of it, itself included."""
    return 1 if part is None else 3 if part.endswith("third") else 2


def rows_of_part(part: str, size: int) -> slice:
    """The rows of a tensor that one of its parts, of `size` rows, has."""
    if part in ("even", "odd"):
        return slice(int(part == "odd"), None, 2)
    index = ("first", "second", "last").index(part.partition("_")[0])
    return slice(index * size, (index + 1) * size)


def part_of(view: View, part: str | None) -> View:
    """A part of the outputs of one matrix or bias."""
    if part is None:
        return view
    size = len(view) // count_parts(part)
    rows = rows_of_part(part, size)
    if not isinstance(view, Packed):
        return view.take(rows) if isinstance(view, Converted) else view[rows]
    stored_height, width = view.block
    height = 1 if rows.step else math.gcd(stored_height, size)  # Blocks must not straddle two parts.
    of_scales = rows if stored_height == 1 else (np.arange(len(view)) // stored_height)[rows][::height]
    return view.changed(lambda words: words[rows], lambda scales: scales[of_scales], (height, width))
