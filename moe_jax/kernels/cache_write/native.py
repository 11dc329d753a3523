"""Writing FP8 pages in place on a CPU, where XLA's scatter would widen and narrow the whole cache."""

from collections.abc import Sequence

import jax
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.cache_write.interface import CacheWrite, Heads, Problem
from moe_jax.kernels.cache_write.xla import finish
from moe_jax.kernels.paged_attention.storage import FP8, narrow


class Native(CacheWrite):
    backend = "native"

    @classmethod
    def suits(cls, problem: Problem, device: jax.Device) -> bool:
        return any(size.stored == FP8.name for size in problem.sizes)

    def write(self, projections: Sequence[Heads], positions: Array, rows: Array) -> list[Array]:
        def one(heads: Heads) -> Array:
            x, cache = finish(heads, positions), heads.cache
            return x if cache is None else native.put_rows(cache, rows, narrow(x, cache.dtype))

        return [one(heads) for heads in projections]
