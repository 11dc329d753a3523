"""Writing FP8 pages in place on a CPU, where XLA's scatter would widen and narrow the whole cache."""

from collections.abc import Sequence

from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.cache_write import CacheWrite, Heads, WriteProblem, finish
from moe_jax.kernels.devices import Target
from moe_jax.kernels.paged_attention.batch import FP8, narrow


class Native(CacheWrite):
    """The reference's norms and RoPE, and then a native write."""

    backend = "native"

    @classmethod
    def suits(cls, problem: WriteProblem, target: Target) -> bool:
        return any(size.stored == FP8.name for size in problem)

    def write(self, projections: Sequence[Heads], positions: Array, rows: Array) -> list[Array]:
        def one(heads: Heads) -> Array:
            x, cache = finish(heads, positions), heads.cache
            return x if cache is None else native.put_rows(cache, rows, narrow(x, cache.dtype))

        return [one(heads) for heads in projections]
