"""What kernels for Pallas's Triton lowering share: their launch, and masked loads and stores of blocks."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array


def launch(
    kernel: Callable[..., None], name: str, out: Any, grid: tuple[int, ...], *, warps: int, stages: int, interpret: bool
) -> Any:
    params = plt.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(kernel, out, grid=grid, compiler_params=params, interpret=interpret, name=name)


def lanes(block: Array | int, count: int) -> Array:
    return block * count + jnp.arange(count, dtype=jnp.int32)


def div(x: Array, by: int) -> Array:
    """For numbers that are not negative, where `//` would spend instructions on the sign."""
    return lax.div(x, jnp.int32(by))


def load(ref: Any, leading: tuple[Array, ...], rows: Array, valid: Array, start: Array, count: int) -> Array:
    """`count` columns of the given rows, with zeros for invalid rows and past the last column."""
    columns = (start + jnp.arange(count, dtype=jnp.int32))[None, :]
    mask = valid[:, None] & (columns < ref.shape[-1])
    return plt.load(ref.at[*leading, rows[:, None], columns], mask=mask, other=0)


def store(ref: Any, leading: tuple[Any, ...], rows: Array, columns: Array, values: Array) -> None:
    mask = (rows < ref.shape[-2])[:, None] & (columns < ref.shape[-1])[None, :]
    plt.store(ref.at[*leading, rows[:, None], columns[None, :]], values.astype(ref.dtype), mask=mask)
