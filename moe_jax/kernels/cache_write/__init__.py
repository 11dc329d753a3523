"""What lies between a layer's projections and its attention: norms of heads, RoPE, and the cache write."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.paged_attention.batch import FP8, narrow
from moe_jax.kernels.table import Kernel
from moe_jax.kernels.timing import Workload, normal, size_class
from moe_jax.kernels.trust import Trial


class Norm(NamedTuple):
    """An RMS norm of a head's first `lanes`. If it is `centred` it is a layer norm, and has a bias."""

    lanes: int
    eps: float
    centred: bool = False


class Rotation(NamedTuple):
    """Turns a pair of lanes for each frequency, from lane `start` on, and multiplies them by `amplitude`.

    Of `n` pairs, pair `i` is lanes `(i, i + n)`, or `(2i, 2i + 1)` if `interleaved`. The result's are always
    `(i, i + n)`, which no product of a query and a key can tell.
    """

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    interleaved: bool = False
    start: int = 0

    @property
    def stop(self) -> int:
        return self.start + 2 * len(self.frequencies)

    def turns(self, positions: Int[Array, " tokens"]) -> tuple[Float[Array, "tokens 1 pairs"], Array]:
        """The cosines and the sines, times the amplitude."""
        angles = positions.astype(jnp.float32)[:, None, None] * np.array(self.frequencies, np.float32)
        return jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """A projection's result, and what is still to be done to it, in this order."""

    x: Any  # [tokens, heads, dim]
    norm: Norm | None = dataclasses.field(default=None, metadata={"static": True})
    weight: Any = None  # The norm's.
    bias: Any = None
    rotation: Rotation | None = dataclasses.field(default=None, metadata={"static": True})
    cache: Any = None  # [rows, heads, dim]: the buffer to write it to.


class HeadSizes(NamedTuple):
    """The sizes and stages of one `Heads`. `stored` is its cache's type, if it has one."""

    heads: int
    dim: int
    norm: Norm | None = None
    rotation: Rotation | None = None
    stored: str | None = None

    @classmethod
    def of(cls, heads: Heads) -> "HeadSizes":
        _, count, dim = heads.x.shape
        return cls(count, dim, heads.norm, heads.rotation, None if heads.cache is None else heads.cache.dtype.name)


type WriteProblem = tuple[HeadSizes, ...]


class CacheWrite(Kernel):
    """The interface of finishing heads and caching them."""

    def write(
        self, projections: Sequence[Heads], positions: Int[Array, " tokens"], rows: Int[Array, " tokens"]
    ) -> list[Array]:
        """For each projection: its finished heads or, if it has a cache, that cache with them in their `rows`.

        A row of -1 is not written.
        """
        raise NotImplementedError


class Xla(CacheWrite):
    """The reference: `finish`, and then a scatter."""

    def write(self, projections: Sequence[Heads], positions: Array, rows: Array) -> list[Array]:
        def one(heads: Heads) -> Array:
            x, cache = finish(heads, positions), heads.cache
            if cache is None:
                return x
            return cache.at[rows].set(narrow(x, cache.dtype), mode="drop", wrap_negative_indices=False)

        return [one(heads) for heads in projections]


def finish(heads: Heads, positions: Int[Array, " tokens"]) -> Float[Array, "tokens heads dim"]:
    """The heads, normed and rotated. Differentiable."""
    x = heads.x
    if norm := heads.norm:
        wide = x[..., : norm.lanes].astype(jnp.float32)
        if norm.centred:
            wide -= wide.mean(-1, keepdims=True)
        wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + norm.eps)
        wide *= heads.weight.astype(jnp.float32)
        if norm.centred:
            wide += heads.bias.astype(jnp.float32)
        x = jnp.concatenate([wide.astype(x.dtype), x[..., norm.lanes :]], -1)
    if rotation := heads.rotation:
        cos, sin = rotation.turns(positions)
        wide = x[..., rotation.start : rotation.stop].astype(jnp.float32)
        first, second = (wide[..., 0::2], wide[..., 1::2]) if rotation.interleaved else jnp.split(wide, 2, axis=-1)
        turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
        x = jnp.concatenate([x[..., : rotation.start], turned, x[..., rotation.stop :]], -1)
    return x


def write_cache(
    projections: Sequence[Heads], positions: Int[Array, " tokens"], rows: Int[Array, " tokens"], kernels: Kernels
) -> list[Array]:
    """See `CacheWrite.write`."""
    problem, dtype = tuple(map(HeadSizes.of, projections)), projections[0].x.dtype
    kernel = kernels.pick(trial_for(problem), dtype, problem, workload_for(problem, len(rows), dtype))
    return kernel.write(projections, positions, rows)


def workload_for(sizes: WriteProblem, tokens: int, dtype: np.dtype) -> Workload:
    """The cache has only the rows that are written, since a program that does not donate it copies it."""
    tokens = size_class(tokens)

    def heads(seed: Array, size: HeadSizes) -> Heads:
        x = normal(seed, dtype, tokens, size.heads, size.dim)
        weight, bias = normal(seed, dtype, 2, size.norm.lanes) if size.norm else (None, None)
        return Heads(x, size.norm, weight, bias, size.rotation, size.stored and jnp.zeros(x.shape, size.stored))

    def run(kernel: CacheWrite, _: tuple, inputs: tuple[list[Heads], Array]) -> list[Array]:
        projections, rows = inputs
        return kernel.write(projections, rows % 256, rows)

    def inputs(seed: Array) -> tuple[list[Heads], Array]:
        return [heads(seed, size) for size in sizes], jnp.arange(tokens)

    precision = FP8 if any(size.stored == FP8.name for size in sizes) else None
    return Workload("cache_write", trial_for(sizes).case, tokens, dtype, sizes, run, inputs, precision=precision)


@functools.cache
def trial_for(sizes: WriteProblem) -> Trial:
    shapes = "-".join(f"{size.heads}x{size.dim}" for size in sizes)
    details = hashlib.sha256(repr(sizes).encode()).hexdigest()[:8]
    return Trial("cache_write", f"{shapes}-{details}", functools.partial(_trial, sizes), sizes)


def _trial(sizes: WriteProblem, kernel: CacheWrite, dtype: np.dtype) -> list[Array]:
    rng, (positions, rows) = np.random.default_rng(0), np.array([[0, 7, 0, 300], [5, 0, -1, 2]], np.int32)

    def draw(size: HeadSizes) -> Heads:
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
            HeadSizes(32, 128, Norm(128, 1e-6), _WHOLE),
            HeadSizes(4, 128, Norm(128, 1e-6), _WHOLE, "bfloat16"),
            HeadSizes(4, 128, stored="bfloat16"),
        )
    ),
    "sparse_fp8": trial_for(
        (
            HeadSizes(64, 256, None, _PART._replace(start=192)),
            HeadSizes(32, 128, None, _PART),
            HeadSizes(1, 576, Norm(512, 1e-6), _PART._replace(start=512), FP8.name),
            HeadSizes(1, 128, Norm(128, 1e-6, centred=True), _PART, FP8.name),
        )
    ),
}
