"""The reference grouped matmul, as a loop over the occupied tiles.

`lax.ragged_dot` would be shorter, but XLA expands it to dense work over every expert.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.kernels.dense import Activation, project
from moe_jax.kernels.devices import cpu_has
from moe_jax.kernels.grouped_matmul.interface import GroupedMatmul, Problem
from moe_jax.kernels.grouped_matmul.tiles import Projection, Tiles, read_rows
from moe_jax.kernels.pairing import take
from moe_jax.quant.packed import expand

SHORT = 64


@dataclasses.dataclass(frozen=True)
class Xla(GroupedMatmul):
    """Attributes:
    run: The most tiles of one expert that are multiplied at once. 0 fuses all tiles, which must have one row.
    widen: Whether an expert's weights are converted to float32 first, which is faster on some CPUs.
    on_cpu: Whether short products are spelled in the ways that a CPU runs faster.
    """

    backend = "xla"
    run: int = 1
    widen: bool = False
    on_cpu: bool = False

    @classmethod
    def default(cls, problem: Problem, device: jax.Device) -> Self:
        rows = problem.busy_rows
        if device.platform != "cpu":
            return cls(min(rows, 512))
        if problem.tokens == 1 and problem.held == problem.slots and not problem.packed:  # Every tile is occupied.
            return cls(1, run=0, on_cpu=True)
        widen = rows > 1 and not (problem.dtype == "bfloat16" and cpu_has("bf16"))
        return cls(min(rows, 32), run=8 if problem.rows_per_slot > 32 else 1, widen=widen, on_cpu=True)

    @classmethod
    def candidates(cls, problem: Problem, device: jax.Device) -> list[Self]:
        base = cls.default(problem, device)
        if device.platform != "cpu":  # There it is only the reference, and its loops are slow to time.
            return [base]
        heights = [rows for rows in base.other_heights(problem) if rows < 2 * problem.tokens]
        near = [dataclasses.replace(base, rows=rows, run=max(1, base.run)) for rows in heights]
        return list(dict.fromkeys([base, dataclasses.replace(base, run=1), *near]))

    def matmul(
        self,
        x: Array,
        projections: Sequence[Projection],
        tiles: Tiles,
        *,
        gather: bool,
        activation: Activation | None = None,
    ) -> Array:
        run = min(self.run, len(tiles.expert))

        def finish(products: list[Array], expert: Array) -> Array:
            parts = zip(products, projections, strict=True)
            sums = [out if p.bias is None else out + p.bias[expert].astype(jnp.float32) for out, p in parts]
            return (activation(*sums) if activation else sums[0]).astype(x.dtype)

        if not run:
            rows = read_rows(x, tiles, 0, tiles.total_rows, gather).astype(jnp.float32)[:, None]
            weights = (jnp.asarray(p.weight).at[tiles.expert].get(mode="promise_in_bounds") for p in projections)
            sums = [(rows * weight.astype(x.dtype).astype(jnp.float32)).sum(-1) for weight in weights]
            return lax.optimization_barrier(finish(sums, tiles.expert))

        def multiply(count: int, tile: Array, weights: list[Array]) -> Array:
            rows = read_rows(x, tiles, tile, count * tiles.rows, gather)
            products = [_product(rows, weight, self.on_cpu) for weight in weights]
            return jnp.pad(finish(products, tiles.expert[tile]), [(0, (run - count) * tiles.rows), (0, 0)])

        def next_run(state: tuple[Array, Array]) -> tuple[Array, Array]:
            tile, out = state
            weights = [expand(projection.weight[tiles.expert[tile]], x.dtype) for projection in projections]
            if self.widen:  # The slice is a copy anyway, so this costs little.
                weights = [weight.astype(jnp.float32) for weight in weights]
            ahead = tile + jnp.arange(run)
            count = (
                ((take(tiles.expert, ahead, -1) == tiles.expert[tile]) & (ahead < tiles.occupied)).sum()
                if run > 1
                else 1
            )
            rows = lax.switch(count - 1, [functools.partial(multiply, n + 1) for n in range(run)], tile, weights)
            # A short run's padding spills over the next one's rows, which are written after it.
            return tile + count, lax.dynamic_update_slice_in_dim(out, rows, tile * tiles.rows, 0)

        out = lax.empty((tiles.total_rows + (run - 1) * tiles.rows, projections[0].weight.shape[1]), x.dtype)
        return lax.while_loop(lambda state: state[0] < tiles.occupied, next_run, (jnp.int32(0), out))[1][
            : tiles.total_rows
        ]


def _product(rows: Array, weight: Array, on_cpu: bool) -> Array:
    # On the left, the CPU's float32 matmul need not repack the weights.
    if on_cpu and weight.dtype == jnp.float32 and 1 < len(rows) <= SHORT:
        return lax.optimization_barrier(project(weight, rows)).T
    return project(rows.astype(weight.dtype), weight, matvec=on_cpu and len(rows) == 1)
