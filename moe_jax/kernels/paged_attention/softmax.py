"""Softmax attention taken one block of keys at a time, as every backend does it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

NO_PEAK = -1e30  # A finite peak keeps -inf - -inf out of a query that sees no key.


class Running(NamedTuple):
    """For each query: its largest score so far, and the sums of weights and of values relative to that."""

    peak: Float[Array, "*queries"]
    total: Float[Array, "*queries"]
    values: Float[Array, "*queries dim"]

    @classmethod
    def start(cls, queries: tuple[int, ...], dim: int, sink: Float[Array, "..."] | None) -> "Running":
        """A sink is a first key that has no value."""
        zeros = jnp.zeros(queries, jnp.float32)
        values = jnp.zeros((*queries, dim), jnp.float32)
        if sink is not None:
            return cls(zeros + sink.astype(jnp.float32), zeros + 1, values)
        return cls(zeros + NO_PEAK, zeros, values)

    def add(
        self, scores: Float[Array, "*queries keys"], visible: Bool[Array, "..."], mix: Callable[[Array], Array]
    ) -> "Running":
        """Take in a block of keys. `mix(weights)` is the weighted sum of the block's values."""
        scores = jnp.where(visible, scores, -jnp.inf)
        peak = jnp.maximum(self.peak, scores.max(-1))
        weights, decay = jnp.exp(scores - peak[..., None]), jnp.exp(self.peak - peak)
        return Running(peak, self.total * decay + weights.sum(-1), self.values * decay[..., None] + mix(weights))

    def lse(self) -> Float[Array, "*queries"]:
        """The scores' log-sum-exp."""
        return self.peak + jnp.log(self.total)

    def result(self) -> Float[Array, "*queries dim"]:
        return self.values / jnp.where(self.total == 0, 1.0, self.total)[..., None]
