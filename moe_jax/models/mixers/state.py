"""What a layer's attention keeps between engine steps. The KV cache, its transfer and `fit` are sized from this."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np


class CacheRow(NamedTuple):
    """The shape that one token takes in one field of `Pages`, over all ranks. `lanes` is the head_dim."""

    heads: int
    lanes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedState:
    """A layer's paged KV cache: a `CacheRow` for each token, in each field of `Pages` that its attention uses.

    Attributes:
        dtype: The type that the rows are stored in. None leaves it to the engine's `kv_cache.dtype`.
        window: A query reads only this many positions, its own included, so older pages can be given back.
    """

    keys: CacheRow
    values: CacheRow | None = None
    index_keys: CacheRow | None = None
    dtype: np.dtype | None = None
    window: int | None = None

    @property
    def fields(self) -> dict[str, CacheRow]:
        """The rows in use, by their names in `Pages`."""
        rows = {"keys": self.keys, "values": self.values, "index_keys": self.index_keys}
        return {name: row for name, row in rows.items() if row is not None}


@dataclasses.dataclass(frozen=True)
class SequenceState:
    """A layer's recurrent state: arrays of a fixed size for each sequence, which the layer starts from zeros.

    The layer gets a tuple of these arrays, each with a first axis of slots that `Paged.slots` indexes, and returns it.

    Attributes:
        arrays: Each one's shape and type for one sequence. The first axis is the heads, which the ranks share out.
    """

    arrays: tuple[jax.ShapeDtypeStruct, ...]

    @property
    def nbytes(self) -> int:
        return sum(array.size * array.dtype.itemsize for array in self.arrays)


type State = PagedState | SequenceState
