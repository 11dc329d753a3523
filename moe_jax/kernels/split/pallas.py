"""Every round of the levelling in one program, for Pallas's Triton lowering."""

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
        lanes = pl.next_power_of_2(len(counts)) * pl.next_power_of_2(len(fixed))
        return pl.pallas_call(
            _kernel,
            out_shape=jax.ShapeDtypeStruct(holds.shape, jnp.int32),
            compiler_params=plt.CompilerParams(num_warps=min(16, max(1, lanes // 256)), num_stages=1),
            interpret=self.interpret,
            name="moe_split",
        )(fixed, counts, holds.astype(jnp.int32))


class Interpreted(Pallas):
    backend = "interpret"
    interpret = True


def _kernel(fixed_ref: Any, counts_ref: Any, holds_ref: Any, out_ref: Any) -> None:
    experts, ranks = out_ref.shape
    expert, rank = (jnp.arange(pl.next_power_of_2(size), dtype=jnp.int32) for size in out_ref.shape)
    grid, real = (expert[:, None], rank[None, :]), (expert < experts)[:, None] & (rank < ranks)[None, :]
    fixed = plt.load(fixed_ref.at[rank], mask=rank < ranks, other=0)
    counts = plt.load(counts_ref.at[expert], mask=expert < experts, other=0)
    holds = plt.load(holds_ref.at[grid], mask=real, other=0) != 0
    plt.store(out_ref.at[grid], xla.level(fixed, counts, holds, ranks), mask=real)
