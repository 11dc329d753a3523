"""What a backend implements to multiply each row by its own expert's weights, and the reference."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.activation import activation_named
from moe_jax.kernels.dense import einsum, project
from moe_jax.kernels.devices import Target, cpu_has
from moe_jax.kernels.pairing import Tiles, take
from moe_jax.kernels.table import Kernel
from moe_jax.quant.packed import Packed, Storage, expand

_FEW_ROWS = 64


class Projection(NamedTuple):
    """One linear map for each expert."""

    weight: Float[Array, "experts out in"] | Packed
    bias: Float[Array, "experts out"] | None = None


class GroupedProblem(NamedTuple):
    """One rank's matmuls. It holds `held` of the `slots`, and receives `tokens` rows of `top_k` choices each.

    Attributes:
        storage: That of the gate projection.
        up_and_down: The other two projections' storages, if the three are not all alike.
        gradient_rows: For the backward pass, which is picked by itself: the height of the forward pass's tiles.
    """

    tokens: int
    top_k: int
    held: int
    slots: int
    inputs: int
    outputs: int
    dtype: str
    storage: Storage
    fp8_activations: bool = False
    biased: bool = False
    activation: str = "silu"
    gradient_rows: int | None = None
    up_and_down: tuple[Storage, Storage] | None = None

    @property
    def storages(self) -> tuple[Storage, Storage, Storage]:
        """Those of the gate, up and down projections. One kernel multiplies by all three."""
        return self.storage, *(self.up_and_down or (self.storage, self.storage))

    @property
    def rows_per_slot(self) -> float:
        return self.tokens * self.top_k / self.slots

    @property
    def busy_rows(self) -> int:
        """A power of two of rows that holds all of a slot's, unless it is more than twice as busy as the mean."""
        return 2 ** math.ceil(math.log2(max(1, min(self.tokens, 2 * self.rows_per_slot))))

    @property
    def packed(self) -> bool:
        return any(storage.block for storage in self.storages)


@dataclasses.dataclass(frozen=True)
class GroupedMatmul(Kernel):
    """The interface. Rows that hold no pair may be anything in its inputs, and are garbage in its results.

    Attributes:
        gathers: Whether it can read tokens where they lie. If not, they are first copied to their tiles.
        activates: Whether it can join two projections by an activation. If not, it is given one at a time. So
            is any kernel, if the two are stored differently.
        any_order: Whether `matmul` takes the experts' runs of tiles in any order, and not only in that of their ids.
        rows: The height of a tile. A short one reads an expert's weights once more; a tall one multiplies padding.
    """

    gathers: ClassVar[bool] = True
    activates: ClassVar[bool] = True
    any_order: ClassVar[bool] = True
    rows: int = 16

    @classmethod
    def candidates(cls, problem: GroupedProblem, target: Target) -> list[Self]:
        """The settings that are worth timing, with the default first."""
        return [cls.default(problem, target)]

    def joins(self, projections: Sequence[Projection]) -> bool:
        """Whether `matmul` may be given these projections with an activation."""
        return self.activates and len({Storage.of(projection.weight) for projection in projections}) == 1

    def changed(self, settings: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **settings)

    def other_heights(self, problem: GroupedProblem) -> list[int]:
        heights = self.rows // 2, self.rows * 2, self.rows * 4
        return [rows for rows in heights if 1 <= rows < 2 * max(32, problem.tokens)]

    def matmul(
        self,
        x: Float[Array, "tokens_or_rows in"],
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: str | None = None,
    ) -> Float[Array, "rows out"]:
        """Apply to each row of `tiles` its expert's projections.

        Args:
            gather: `x` has a row for each token, not one for each row of the tiles.
            activation: Joins two projections' results in float32. Without it there is one projection.
        """
        raise NotImplementedError

    def matmul_fp8(
        self,
        x: Packed,
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: str | None = None,
        dtype: DTypeLike,
    ) -> Float[Array, "rows out"]:
        """`matmul` of FP8 rows with FP8 weights, giving `dtype`."""
        return self.matmul(expand(x, dtype), projections, tiles, gather=gather, activation=activation)

    def input_gradient(
        self, grads: Sequence[Float[Array, "rows out"]], projections: Sequence[Projection], tiles: Tiles
    ) -> Float[Array, "rows in"]:
        """The sum of each of `grads` times its projection's weights."""
        raise NotImplementedError

    def projection_gradient(
        self, x: Array, grad: Float[Array, "rows out"], like: Projection, tiles: Tiles, *, gather: bool
    ) -> tuple[Array | None, Array | None]:
        """The gradients of the weight, unless it is packed, and of any bias. An expert with no rows gets zeros."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Xla(GroupedMatmul):
    """A loop over the occupied tiles. `lax.ragged_dot` would be shorter, but XLA makes it dense work for every expert.

    Attributes:
        run: The most tiles of one expert that are multiplied at once. 0 fuses all tiles, which must have one row.
        widen: Whether an expert's weights are converted to float32 first, which is faster on some CPUs.
    """

    run: int = 1
    widen: bool = False

    @classmethod
    def default(cls, problem: GroupedProblem, target: Target) -> Self:
        rows = problem.busy_rows
        if not target.is_cpu:
            return cls(min(rows, 512), target=target)
        if problem.tokens == 1 and problem.held == problem.slots and not problem.packed:  # Every tile is occupied.
            return cls(1, run=0, target=target)
        widen = rows > 1 and not (problem.dtype == "bfloat16" and cpu_has("bf16"))
        return cls(min(rows, 32), run=8 if problem.rows_per_slot > 32 else 1, widen=widen, target=target)

    @classmethod
    def candidates(cls, problem: GroupedProblem, target: Target) -> list[Self]:
        base = cls.default(problem, target)
        if not target.is_cpu:  # There it is only the reference, and its loops are slow to time.
            return [base]
        heights = [rows for rows in base.other_heights(problem) if rows < 2 * problem.tokens]
        near = [dataclasses.replace(base, rows=rows, run=max(1, base.run)) for rows in heights]
        return list(dict.fromkeys([base, dataclasses.replace(base, run=1), *near]))

    def matmul(
        self, x: Array, projections: Sequence[Projection], tiles: Tiles, *, gather: bool, activation: str | None = None
    ) -> Array:
        run = min(self.run, len(tiles.expert))

        def finish(products: list[Array], expert: Array) -> Array:
            parts = zip(products, projections, strict=True)
            sums = [out if p.bias is None else out + p.bias[expert].astype(jnp.float32) for out, p in parts]
            return (activation_named(activation)(*sums) if activation else sums[0]).astype(x.dtype)

        if not run:
            rows = _read_rows(x, tiles, 0, tiles.total_rows, gather).astype(jnp.float32)[:, None]
            weights = (jnp.asarray(p.weight).at[tiles.expert].get(mode="promise_in_bounds") for p in projections)
            sums = [(rows * weight.astype(x.dtype).astype(jnp.float32)).sum(-1) for weight in weights]
            return lax.optimization_barrier(finish(sums, tiles.expert))

        def multiply(count: int, tile: Array, weights: list[Array]) -> Array:
            rows = _read_rows(x, tiles, tile, count * tiles.rows, gather)
            products = [_product(rows, weight, self.target.is_cpu) for weight in weights]
            return jnp.pad(finish(products, tiles.expert[tile]), [(0, (run - count) * tiles.rows), (0, 0)])

        def next_run(state: tuple[Array, Array]) -> tuple[Array, Array]:
            tile, out = state
            weights = [expand(projection.weight[tiles.expert[tile]], x.dtype) for projection in projections]
            if self.widen:  # The slice is a copy anyway, so this costs little.
                weights = [weight.astype(jnp.float32) for weight in weights]
            ahead = tile + jnp.arange(run)
            count: Array | int = 1
            if run > 1:
                count = ((take(tiles.expert, ahead, -1) == tiles.expert[tile]) & (ahead < tiles.occupied)).sum()
            rows = lax.switch(count - 1, [functools.partial(multiply, n + 1) for n in range(run)], tile, weights)
            # A short run's padding spills over the next one's rows, which are written after it.
            return tile + count, lax.dynamic_update_slice_in_dim(out, rows, tile * tiles.rows, 0)

        out = lax.empty((tiles.total_rows + (run - 1) * tiles.rows, projections[0].weight.shape[1]), x.dtype)
        _, out = lax.while_loop(lambda state: state[0] < tiles.occupied, next_run, (jnp.int32(0), out))
        return out[: tiles.total_rows]

    def input_gradient(self, grads: Sequence[Array], projections: Sequence[Projection], tiles: Tiles) -> Array:
        def fill(tile: Array, out: Array) -> Array:
            parts = []
            for grad, (weight, _) in zip(grads, projections, strict=True):
                rows = _read_rows(grad, tiles, tile, tiles.rows, False)
                parts.append(einsum("ro,oi->ri", rows, expand(weight[tiles.expert[tile]], grad.dtype)))
            total = sum(parts[1:], parts[0]).astype(out.dtype)
            return lax.dynamic_update_slice_in_dim(out, total, tile * tiles.rows, 0)

        out = lax.empty((tiles.total_rows, projections[0].weight.shape[2]), grads[0].dtype)
        return lax.fori_loop(0, tiles.occupied, fill, out)

    def projection_gradient(
        self, x: Array, grad: Array, like: Projection, tiles: Tiles, *, gather: bool
    ) -> tuple[Array | None, Array | None]:
        live = jnp.arange(len(tiles.expert)) < tiles.occupied

        def add_tile(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            rows = _read_rows(x, tiles, tile, tiles.rows, gather)
            grad_rows = _read_rows(grad, tiles, tile, tiles.rows, False)
            return sums[0] + einsum("ro,ri->oi", grad_rows, rows), sums[1] + grad_rows.sum(0, dtype=jnp.float32)

        def one_expert(expert: Array) -> tuple[Array | None, Array | None]:
            first, end = (live & (tiles.expert < expert)).sum(), (live & (tiles.expert <= expert)).sum()
            zeros = jnp.zeros(like.weight.shape[1:], jnp.float32), jnp.zeros(grad.shape[1], jnp.float32)
            weight, bias = lax.fori_loop(first, end, add_tile, zeros)
            return (
                None if isinstance(like.weight, Packed) else weight.astype(like.weight.dtype),
                None if like.bias is None else bias.astype(like.bias.dtype),
            )

        return lax.map(one_expert, jnp.arange(len(like.weight)))


def _read_rows(x: Array, tiles: Tiles, tile: Array | int, count: int, gather: bool) -> Array:
    """Rows of `x` from the start of a tile, with zeros for padding."""
    token = lax.dynamic_slice_in_dim(tiles.pairing.token, tile * tiles.rows, count)
    if gather:
        return take(x, token)
    return jnp.where((token >= 0)[:, None], lax.dynamic_slice_in_dim(x, tile * tiles.rows, count), 0)


def _product(rows: Array, weight: Array, on_cpu: bool) -> Array:
    # On the left, the CPU's float32 matmul need not repack the weights.
    if on_cpu and weight.dtype == jnp.float32 and 1 < len(rows) <= _FEW_ROWS:
        return lax.optimization_barrier(project(weight, rows)).T
    return project(rows.astype(weight.dtype), weight, matvec=on_cpu and len(rows) == 1)
