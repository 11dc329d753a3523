"""What a layer keeps between engine steps. The KV cache, its transfer and `fit` are sized from these declarations."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from moe_jax.kernels.paged_attention import Pages
from moe_jax.moe.runtime import Runtime

# A layer's part of the cache in a step: its fields of `Pages` and its `SequenceState`'s arrays, by name. A module
# reads its own, and returns the whole with those replaced. It is empty in a call that has no cache.
type State = dict[str, Any]


class CacheRow(NamedTuple):
    """A row of one field of `Pages`, over all ranks. `lanes` is the head_dim. There is one row for so many `tokens`."""

    heads: int
    lanes: int
    tokens: int = 1

    def by_token(self) -> "CacheRow":
        """Each token's share of the row."""
        return CacheRow(self.heads, -(-self.lanes // self.tokens))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PagedState:
    """A layer's paged KV cache: the rows in each field of `Pages` that its attention uses.

    Attributes:
        dtype: The type that the rows are stored in. None leaves it to the engine's `kv_cache.dtype`.
        window: A query reads only this many positions, its own included, so older pages can be given back.
        own_row: The shape of the layer's keys and values, if `keys` and `values` are a shape that it shares with other
            layers. Its own rows lie one after another from the start of each page.
    """

    keys: CacheRow
    values: CacheRow | None = None
    index_keys: CacheRow | None = None
    dtype: np.dtype | None = None
    window: int | None = None
    own_row: CacheRow | None = None

    @property
    def fields(self) -> dict[str, CacheRow]:
        """The rows in use, by their names in `Pages`."""
        rows = {"keys": self.keys, "values": self.values, "index_keys": self.index_keys}
        return {name: row for name, row in rows.items() if row is not None}


class Kept(NamedTuple):
    """An array that a layer keeps for each sequence. Its first axis is the heads, which the ranks share out."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclasses.dataclass(frozen=True)
class SequenceState:
    """A layer's arrays of a fixed size for each sequence: a recurrent state, or some of its last tokens' values.

    The layer gets each with a first axis of slots, which `Paged.slots` indexes. A new sequence's may hold anything.
    """

    kept: tuple[Kept, ...]

    @property
    def arrays(self) -> dict[str, jax.ShapeDtypeStruct]:
        """For one sequence, on any layout."""
        return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape, dtype in self.kept}

    def device_bytes(self, runtime: Runtime) -> int:
        """For one sequence, on one device."""
        sizes = (
            cached_heads(x.shape[0], runtime) * x.size // x.shape[0] * x.dtype.itemsize for x in self.arrays.values()
        )
        return sum(sizes) // runtime.partition.size("dense")


def own_rows(rows: jax.Array, times: int, page_size: int) -> jax.Array:
    """Where tokens' `rows` are in a buffer whose rows are each split into so many of a layer's `own_row`.

    Negative rows stay negative.
    """
    return rows // page_size * times * page_size + rows % page_size


def pages_in(state: State) -> Pages | None:
    return Pages._make(map(state.get, Pages._fields)) if "keys" in state else None


def updated(state: State, **arrays: Any) -> State:
    """The state, with those of `arrays` that it has in place of its own."""
    return {name: arrays.get(name, own) for name, own in state.items()}


def cached_heads(kv_heads: int, runtime: Runtime) -> int:
    """The KV heads in the cache over all ranks: `kv_heads`, repeated until the tensor-parallel ranks divide them."""
    return math.lcm(kv_heads, runtime.partition.size("dense"))
