"""What a backend implements to norm and rotate a layer's heads, and to cache those that later tokens need."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Int

from moe_jax.kernels.table import Kernel


class Norm(NamedTuple):
    """An RMS norm of a head's first `lanes`. If it is `centred` it is a layer norm, and has a bias."""

    lanes: int
    eps: float
    centred: bool = False


class Rotation(NamedTuple):
    """Turns a pair of lanes for each frequency, from lane `start` on, and multiplies them by `amplitude`.

    Of `n` pairs, pair `i` is lanes `(i, i + n)`, or `(2i, 2i + 1)` if `interleaved`. The result's are always
    `(i, i + n)`, which no product of a query and a key can tell.
    """

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    interleaved: bool = False
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + 2 * len(self.frequencies)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """A projection's result, and what is still to be done to it, in this order."""

    x: Any  # [tokens, heads, dim]
    norm: Norm | None = dataclasses.field(default=None, metadata={"static": True})
    weight: Any = None  # The norm's.
    bias: Any = None
    rotation: Rotation | None = dataclasses.field(default=None, metadata={"static": True})
    cache: Any = None  # [rows, heads, dim]: the buffer to write it to.


class Sizes(NamedTuple):
    """Of one `Heads`. `stored` is its cache's type, if it has one."""

    heads: int
    dim: int
    norm: Norm | None = None
    rotation: Rotation | None = None
    stored: str | None = None


class Problem(NamedTuple):
    sizes: tuple[Sizes, ...]
    cache_rows: int = 0

    @classmethod
    def of(cls, projections: Sequence[Heads]) -> "Problem":
        sizes = tuple(
            Sizes(p.x.shape[1], p.x.shape[2], p.norm, p.rotation, None if p.cache is None else p.cache.dtype.name)
            for p in projections
        )
        return cls(sizes, max(0 if p.cache is None else len(p.cache) for p in projections))


class CacheWrite(Kernel):
    def write(
        self, projections: Sequence[Heads], positions: Int[Array, " tokens"], rows: Int[Array, " tokens"]
    ) -> list[Array]:
        """For each projection: its finished heads or, if it has a cache, that cache with them in their `rows`.

        A row of -1 is not written.
        """
        raise NotImplementedError
