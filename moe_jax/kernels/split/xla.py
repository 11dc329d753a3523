"""The levelling itself, in operations that Pallas can lower too."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from moe_jax.kernels.split.interface import Split

ROUNDS = 30


class Xla(Split):
    backend = "xla"

    def level(self, fixed: Array, counts: Array, holds: Array) -> Array:
        return level(fixed, counts, holds, len(fixed))


def level(
    fixed: Int[Array, " lanes"], counts: Int[Array, " experts"], holds: Bool[Array, "experts lanes"], ranks: int
) -> Int[Array, "experts lanes"]:
    """Each rank has an appetite, and an expert is shared among its holders in proportion to theirs.

    Every round scales a rank's appetite by (mean load / its load) ** 1.5. Lanes past `ranks` are padding.
    """
    floor, tokens = fixed.astype(jnp.float32), counts.astype(jnp.float32)[:, None]
    mean = jnp.maximum(floor.sum() + tokens.sum(), 1) / ranks

    def shares(log_appetite: Array) -> Array:
        keys = jnp.where(holds, log_appetite[None, :], -1e30)
        weights = jnp.exp(keys - keys.max(1)[:, None])
        return jnp.where(holds, weights / weights.sum(1)[:, None], 0)

    def adjust(_: Array, log_appetite: Array) -> Array:
        load = floor + (shares(log_appetite) * tokens).sum(0)
        return log_appetite - 1.5 * jnp.log(jnp.clip(load / mean, 0.25, 4))

    final = shares(lax.fori_loop(0, ROUNDS, adjust, jnp.zeros_like(floor)))
    # Summed as integers, so that rounding cannot give a token to a rank that lacks the expert.
    running = jnp.cumsum((final * 2**24).astype(jnp.int32), 1)
    total = running.max(1)[:, None]
    ends = (running.astype(jnp.float32) / jnp.maximum(total, 1).astype(jnp.float32) * tokens + 0.5).astype(jnp.int32)
    return jnp.where(running == total, counts[:, None], jnp.minimum(ends, counts[:, None]))
