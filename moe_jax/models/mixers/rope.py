"""Rotary position embeddings (RoPE), and the ways of stretching them to a longer context."""

import dataclasses
import math

import numpy as np

from moe_jax.kernels.cache_write import Rotation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yarn:
    """The parameters of YaRN, which extends RoPE to a longer context.

    Pairs that turn fewer than `beta_slow` times over `original_length` are slowed by `factor`, those that turn more
    than `beta_fast` times are left alone, and a ramp joins the two. `amplitude` multiplies the rotated values.
    """

    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    amplitude: float

    def ramp_limits(self, dim: int, theta: float) -> tuple[float, float]:
        low, high = (
            dim * math.log(self.original_length / (2 * math.pi * turns)) / (2 * math.log(theta))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, dim - 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3:
    """Llama 3's RoPE scaling: like `Yarn`, with a ramp that is linear in the number of turns, and no amplitude."""

    factor: float
    original_length: int
    fewest_turns: float
    most_turns: float


@dataclasses.dataclass(frozen=True)
class Rope:
    """A rotary embedding (RoPE). Dimensions are paired as (i, i + dim / 2), or as (2i, 2i + 1) if `interleaved`.

    Only the fastest `turning_share` of the pairs turn, which is called proportional RoPE.
    """

    theta: float
    yarn: Yarn | None = None
    interleaved: bool = False
    llama3: Llama3 | None = None
    turning_share: float = 1.0

    def frequencies(self, dim: int) -> np.ndarray:
        frequencies = self.theta ** -(np.arange(0, dim, 2) / dim)
        if self.yarn:
            low, high = self.yarn.ramp_limits(dim, self.theta)
            slowed = np.clip((np.arange(dim // 2) - low) / (high - low or 1e-3), 0, 1)
            frequencies *= 1 - slowed + slowed / self.yarn.factor
        if ramp := self.llama3:
            turns = ramp.original_length * frequencies / (2 * math.pi)
            frequencies *= np.interp(turns, [ramp.fewest_turns, ramp.most_turns], [1 / ramp.factor, 1])
        frequencies[int(self.turning_share * dim // 2) :] = 0
        return frequencies.astype(np.float32)

    def rotation(self, dim: int, start: int = 0) -> Rotation:
        """The rotation of `dim` dimensions of a head, from `start` on."""
        amplitude = self.yarn.amplitude if self.yarn else 1.0
        return Rotation(tuple(self.frequencies(dim).tolist()), amplitude, self.interleaved, start)
