"""Multiply each row by one factor of its own expert's LoRA adapter, doing work only for the occupied tiles.

One side of a factor is the adapter's rank, which is too short for the blocks of the experts' own kernels. And its
product is added to the experts' where that lies, since a sum of two buffers would visit all their rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.dense import einsum
from moe_jax.kernels.pairing import Tiles, plan_tiles, take
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.trust import Trial


class LowRankProblem(NamedTuple):
    """The adapters' rank, and the height of the tiles, which the experts' own kernel has chosen."""

    rank: int
    rows: int


class LowRankMatmul(Kernel):
    """The interface. Rows that hold no pair may be anything in its inputs, and are garbage in its results.

    With `gather`, `x` has a row for each token, not one for each row of the tiles.
    """

    def matmul(
        self,
        x: Float[Array, "tokens_or_rows in"],
        factor: Float[Array, "experts out in"],
        tiles: Tiles,
        *,
        gather: bool = False,
        onto: Float[Array, "rows out"] | None = None,
    ) -> Float[Array, "rows out"]:
        """Each row times its expert's factor, which has the type of `x`. The result is added to any `onto`."""
        raise NotImplementedError

    def factor_gradient(
        self, x: Array, grad: Float[Array, "rows out"], experts: int, tiles: Tiles, *, gather: bool = False
    ) -> Float[Array, "experts out in"]:
        """The gradient of `matmul`'s factor, in float32. An expert with no rows gets zeros."""
        raise NotImplementedError


class _Group(NamedTuple):
    """Some consecutive tiles: their first row, their experts, and the token of each row that is still to be done."""

    start: Int[Array, ""]
    expert: Int[Array, " tiles"]
    token: Int[Array, "tiles rows"]

    @property
    def real(self) -> Bool[Array, "tiles rows 1"]:
        return self.token[..., None] >= 0

    def part_of(self, buffer: Array) -> Float[Array, "tiles rows width"]:
        return lax.dynamic_slice_in_dim(buffer, self.start, self.token.size).reshape(*self.token.shape, -1)

    def read(self, x: Array, gather: bool) -> Float[Array, "tiles rows width"]:
        return take(x, self.token) if gather else jnp.where(self.real, self.part_of(x), 0)


@dataclasses.dataclass(frozen=True)
class Xla(LowRankMatmul):
    """A loop over the occupied tiles, with a batched matmul for `at_once` of them in each turn."""

    at_once: int = 16

    def with_few_programs(self) -> Self:
        return dataclasses.replace(self, at_once=3)

    def _for_groups(self, tiles: Tiles, step: Callable[[_Group, Array], Array], first: Array) -> Array:
        count = min(self.at_once, len(tiles.expert))
        token = tiles.pairing.token.reshape(-1, tiles.rows)

        def turn(index: Array, state: Array) -> Array:
            # The last group ends with the buffer, so it may start with tiles that have been done.
            tile = jnp.minimum(index * count, len(tiles.expert) - count)
            is_new = tile + jnp.arange(count) >= index * count
            experts, tokens = (lax.dynamic_slice_in_dim(x, tile, count) for x in (tiles.expert, token))
            return step(_Group(tile * tiles.rows, experts, jnp.where(is_new[:, None], tokens, -1)), state)

        return lax.fori_loop(0, -(-tiles.occupied // count), turn, first)

    def matmul(
        self, x: Array, factor: Array, tiles: Tiles, *, gather: bool = False, onto: Array | None = None
    ) -> Array:
        def step(group: _Group, out: Array) -> Array:
            old, new = group.part_of(out), einsum("tri,toi->tro", group.read(x, gather), take(factor, group.expert))
            rows = jnp.where(group.real, (new if onto is None else old + new).astype(out.dtype), old)
            return lax.dynamic_update_slice_in_dim(out, rows.reshape(-1, out.shape[1]), group.start, 0)

        first = lax.empty((tiles.total_rows, factor.shape[1]), x.dtype) if onto is None else onto
        return self._for_groups(tiles, step, first)

    def factor_gradient(self, x: Array, grad: Array, experts: int, tiles: Tiles, *, gather: bool = False) -> Array:
        def step(group: _Group, sums: Array) -> Array:
            by_tile = einsum("tro,tri->toi", group.read(grad, False), group.read(x, gather))
            # Summed by a matmul, because the order of a scatter-add varies.
            return sums + einsum("te,toi->eoi", jax.nn.one_hot(group.expert, experts), by_tile)

        return self._for_groups(tiles, step, jnp.zeros((experts, grad.shape[1], x.shape[1]), jnp.float32))


def choose(kernels: Kernels, dtype: str, rank: int, tiles: Tiles) -> LowRankMatmul:
    problem = LowRankProblem(rank, tiles.rows)
    return kernels.pick(trial_for(problem), dtype, problem)


@functools.cache
def trial_for(problem: LowRankProblem) -> Trial:
    return Trial("low_rank", "rank{}-rows{}".format(*problem), functools.partial(_run, problem), problem)


def _run(problem: LowRankProblem, kernel: LowRankMatmul, dtype: np.dtype) -> list[Any]:
    """One expert gets more rows than the tallest tile, two get a few, and one gets none. Padding holds NaN."""
    rng, (experts, width) = np.random.default_rng(0), (4, 200)
    ids = rng.permutation(np.repeat(np.array([[3, -1], [0, 3], [-1, 1]], np.int32), [250, 20, 5], axis=0))
    kernel = kernel.with_few_programs()

    @jax.jit
    def run(ids: Array, x: Array, inner: Array, a: Array) -> list[Any]:
        tiles = plan_tiles(ids, experts, problem.rows)
        wide, narrow = (take(tokens, tiles.pairing.token, np.nan) for tokens in (x, inner))
        rows = kernel.matmul(x, a, tiles, gather=True), kernel.matmul(narrow, a.mT, tiles, onto=wide)
        sums = kernel.factor_gradient(wide, narrow, experts, tiles)
        return [[take(each, tiles.pairing.row) for each in rows], sums]

    shapes = (len(ids), width), (len(ids), problem.rank), (experts, problem.rank, width)
    return run(ids, *(rng.normal(size=shape).astype(dtype) for shape in shapes))


TRIALS = {"rank8": trial_for(LowRankProblem(8, 128)), "rank72": trial_for(LowRankProblem(72, 8))}
