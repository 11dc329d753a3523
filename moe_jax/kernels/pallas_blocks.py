"""What kernels for Pallas's Triton lowering share: their launch, and masked loads and stores of blocks."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array

_FEW_PROGRAMS = 8192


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


def row_grid(rows: int, blocks: int) -> tuple[int, int]:
    """A few rows fill a GPU only if each block of columns has a program. With many, idle programs would add up."""
    return rows, blocks if rows * blocks <= _FEW_PROGRAMS else 1


def for_own_blocks(blocks: int, wanted: Array | bool, run: Callable[[Array], None]) -> None:
    """`run(block)` for this program's share of a row's blocks in a `row_grid`, if the row is `wanted`."""
    share = blocks // pl.num_programs(1)
    first = pl.program_id(1) * share
    lax.fori_loop(first, first + jnp.int32(wanted) * share, lambda block, _: run(block), None)
