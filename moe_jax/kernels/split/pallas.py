"""Every round of a split in one program, for Pallas's Triton lowering."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

from moe_jax.kernels.split import xla
from moe_jax.kernels.split.interface import Split


class Pallas(Split):
    backend = "pallas"
    interpret = False

    def level(self, fixed: Array, counts: Array, holds: Array) -> Array:
        return self._launch(_level, "moe_split", holds.shape, holds, fixed, counts)

    def assign(self, fixed: Array, costs: Array, holds: Array, start: Array) -> Array:
        return self._launch(_assign, "moe_split_whole", start.shape, holds, fixed, costs, start)

    def _launch(
        self, kernel: Callable[..., None], name: str, shape: tuple[int, ...], holds: Array, *vectors: Array
    ) -> Array:
        lanes = pl.next_power_of_2(holds.shape[0]) * pl.next_power_of_2(holds.shape[1])
        return pl.pallas_call(
            kernel,
            out_shape=jax.ShapeDtypeStruct(shape, jnp.int32),
            compiler_params=plt.CompilerParams(num_warps=min(16, max(1, lanes // 256)), num_stages=1),
            interpret=self.interpret,
            name=name,
        )(holds.astype(jnp.int32), *vectors)


class Interpreted(Pallas):
    backend = "interpret"
    interpret = True


def _level(holds_ref: Any, fixed_ref: Any, counts_ref: Any, out_ref: Any) -> None:
    _store(out_ref, xla.level(_load(fixed_ref), _load(counts_ref), _load(holds_ref) != 0, ranks=fixed_ref.shape[0]))


def _assign(holds_ref: Any, fixed_ref: Any, costs_ref: Any, start_ref: Any, out_ref: Any) -> None:
    _store(out_ref, xla.assign(_load(fixed_ref), _load(costs_ref), _load(holds_ref) != 0, _load(start_ref)))


def _padded(ref: Any) -> tuple[Any, Array]:
    """A vector or a matrix with its sizes rounded up to powers of two, as Triton needs; and which entries are real."""
    indices = [jnp.arange(pl.next_power_of_2(size), dtype=jnp.int32) for size in ref.shape]
    if len(indices) == 1:
        return ref.at[indices[0]], indices[0] < ref.shape[0]
    row, column = indices[0][:, None], indices[1][None, :]
    return ref.at[row, column], (row < ref.shape[0]) & (column < ref.shape[1])


def _load(ref: Any) -> Array:
    view, real = _padded(ref)
    return plt.load(view, mask=real, other=0)


def _store(ref: Any, value: Array) -> None:
    view, real = _padded(ref)
    plt.store(view, value, mask=real)
