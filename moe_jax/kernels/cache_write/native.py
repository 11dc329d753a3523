"""The norms of heads, RoPE and the cache write of all a layer's projections, in one native call."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from moe_jax.kernels import native
from moe_jax.kernels.cache_write import CacheWrite, Heads


@dataclasses.dataclass(frozen=True)
class Native(native.VectorPath, CacheWrite):
    """It writes the caches in place. XLA makes the cosines and sines, once for all the layers that share them."""

    def write(self, projections: Sequence[Heads], positions: Array, rows: Array) -> list[Array]:
        arrays, aliases = [rows], {}
        for i, heads in enumerate(projections):
            if heads.cache is not None:
                assert heads.cache.shape[1:] == heads.x.shape[1:]
                aliases[len(arrays) + 1] = i
            assert len(heads.x) == len(rows) == len(positions)
            turns = heads.rotation and jnp.concatenate(heads.rotation.turns(positions), -1)
            bias = heads.bias if heads.norm and heads.norm.centred else None
            arrays += [heads.x, heads.cache, heads.norm and heads.weight, bias, turns]
        results = [heads.x if heads.cache is None else heads.cache for heads in projections]
        rotations = [heads.rotation for heads in projections]
        return native.call(
            "cache_write",
            [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in results],
            *arrays,
            aliases=aliases,
            eps=np.array([heads.norm.eps if heads.norm else 0 for heads in projections], np.float32),
            first_turned=np.array([rotation.start if rotation else 0 for rotation in rotations], np.int32),
            interleaved=np.array([bool(rotation and rotation.interleaved) for rotation in rotations], np.int32),
            path=self.path,
        )
