"""What a layer's mixer keeps between the engine's steps. The cache, the handoff and `fit` are sized from this alone."""

import dataclasses
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    """What one token leaves in one field of `Pages`, over all ranks."""

    heads: int
    lanes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedState:
    """A row for each token, in each field of `Pages` that the mixer uses.

    Attributes:
        dtype: The type that the rows are stored in. None leaves it to the engine's `kv_cache.dtype`.
        window: A query reads only this many positions, its own included, so older pages can be given back.
    """

    keys: Row
    values: Row | None = None
    index_keys: Row | None = None
    dtype: np.dtype | None = None
    window: int | None = None

    @property
    def fields(self) -> dict[str, Row]:
        """Those in use, by their names in `Pages`."""
        rows = {"keys": self.keys, "values": self.values, "index_keys": self.index_keys}
        return {name: row for name, row in rows.items() if row is not None}
