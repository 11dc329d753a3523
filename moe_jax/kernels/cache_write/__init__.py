"""What lies between a layer's projections and its attention: norms of heads, RoPE, and the cache write."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.cache_write.interface import CacheWrite, Heads, Norm, Problem, Rotation, Sizes
from moe_jax.kernels.cache_write.xla import finish
from moe_jax.kernels.paged_attention.storage import FP8
from moe_jax.kernels.trust import Trial

__all__ = ["TRIALS", "Heads", "Norm", "Rotation", "finish", "write_cache"]


def write_cache(
    projections: Sequence[Heads], positions: Int[Array, " tokens"], rows: Int[Array, " tokens"], kernels: Kernels
) -> list[Array]:
    """See `CacheWrite.write`."""
    problem = Problem.of(projections)
    return kernels.pick(trial_for(problem.sizes), projections[0].x.dtype, problem).write(projections, positions, rows)


@functools.cache
def trial_for(sizes: tuple[Sizes, ...]) -> Trial:
    shapes = "-".join(f"{size.heads}x{size.dim}" for size in sizes)
    details = hashlib.sha256(repr(sizes).encode()).hexdigest()[:8]
    return Trial("cache_write", f"{shapes}-{details}", functools.partial(_trial, sizes), Problem(sizes))


def _trial(sizes: tuple[Sizes, ...], kernel: CacheWrite, dtype: np.dtype, device: jax.Device) -> list[Array]:
    rng, (positions, rows) = np.random.default_rng(0), np.array([[0, 7, 0, 300], [5, 0, -1, 2]], np.int32)

    def draw(size: Sizes) -> Heads:
        x = rng.normal(size=(len(rows), size.heads, size.dim))
        cache = size.stored and np.ones((6, size.heads, size.dim), FP8 if size.stored == FP8.name else dtype)
        weight, bias = rng.normal(size=(2, size.norm.lanes)).astype(dtype) if size.norm else (None, None)
        return Heads(x.astype(dtype), size.norm, weight, bias, size.rotation, cache)

    @jax.jit
    def run(projections: list[Heads]) -> list[Array]:
        results = kernel.write(projections, jnp.asarray(positions), jnp.asarray(rows))
        if all(size.stored != FP8.name for size in sizes):
            return results
        # A last bit's difference can move a value by a whole step of FP8, which is more than a trial allows. So the
        # backends' unrounded values are compared, and each one's FP8 values must be within a step of its own.
        wide = [dataclasses.replace(p, cache=None if p.cache is None else p.cache.astype(dtype)) for p in projections]
        unrounded = kernel.write(wide, jnp.asarray(positions), jnp.asarray(rows))
        return [*unrounded, *(_far_apart(*pair) for pair in zip(results, unrounded, strict=True))]

    return run([draw(size) for size in sizes])


def _far_apart(rounded: Array, exact: Array) -> Array:
    """How many values differ by more than one step of FP8."""
    rounded, exact = rounded.astype(jnp.float32), exact.astype(jnp.float32)
    return (~(jnp.abs(rounded - exact) <= jnp.abs(exact) / 8 + 2.0**-9)).sum(dtype=jnp.int32)


_FREQUENCIES = tuple(0.8**i for i in range(64))
_WHOLE, _PART = Rotation(_FREQUENCIES), Rotation(_FREQUENCIES[:32], 1.2, interleaved=True)
TRIALS = {
    "grouped": trial_for(
        (
            Sizes(32, 128, Norm(128, 1e-6), _WHOLE),
            Sizes(4, 128, Norm(128, 1e-6), _WHOLE, "bfloat16"),
            Sizes(4, 128, stored="bfloat16"),
        )
    ),
    "sparse_fp8": trial_for(
        (
            Sizes(64, 256, None, _PART._replace(start=192)),
            Sizes(32, 128, None, _PART),
            Sizes(1, 576, Norm(512, 1e-6), _PART._replace(start=512), FP8.name),
            Sizes(1, 128, Norm(128, 1e-6, centred=True), _PART, FP8.name),
        )
    ),
}
