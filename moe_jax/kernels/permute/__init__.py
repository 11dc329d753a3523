"""Copying tokens to the rows that a pairing gives them, and summing those rows again.

Each is the other's gradient, so no float is ever scatter-added, and results repeat exactly.
"""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Shaped

from moe_jax.kernels.pairing import Pairing, sort_into_groups, take
from moe_jax.kernels.permute.interface import Permute
from moe_jax.kernels.trust import Trial

__all__ = ["TRIALS", "Permute", "collect", "spread"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def spread(kernel: Permute, x: Shaped[Array, "tokens d"], pairing: Pairing) -> Shaped[Array, "rows d"]:
    return kernel.spread(x, pairing)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def collect(kernel: Permute, rows: Float[Array, "rows d"], pairing: Pairing) -> Float[Array, "tokens d"]:
    return kernel.collect(rows, pairing)


spread.defvjp(
    lambda kernel, x, pairing: (spread(kernel, x, pairing), pairing),
    lambda kernel, pairing, grad: (collect(kernel, grad, pairing), None),
)
collect.defvjp(
    lambda kernel, rows, pairing: (collect(kernel, rows, pairing), pairing),
    lambda kernel, pairing, grad: (spread(kernel, grad, pairing), None),
)


def _trial(kernel: Permute, dtype: np.dtype, device: jax.Device) -> list[Any]:
    """A few tokens and many, which a GPU shares out differently."""
    rng = np.random.default_rng(0)
    ids = rng.permuted(np.tile(np.arange(-8, 8, dtype=np.int32).clip(-1), (4100, 1)), axis=1)[:, :3]
    x = rng.normal(size=(len(ids), 1100)).astype(dtype)

    @jax.jit
    def run(x: Array, ids: Array) -> list[Array]:
        pairing, _ = sort_into_groups(ids, 8, num_rows=ids.size)
        rows = kernel.spread(x, pairing)
        return [take(rows, pairing.row), kernel.collect(rows, pairing)]

    return [run(x[:tokens], ids[:tokens]) for tokens in (8, len(x))]


TRIALS = {"plain": Trial("permute", "plain", _trial)}
