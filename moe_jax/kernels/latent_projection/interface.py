"""What a backend implements to take each head into the latent space and out of it."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from moe_jax.kernels.table import Kernel


class Problem(NamedTuple):
    heads: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    rank: int
    dtype: str
    few_tokens: bool  # Whether a step has at most `FEW_TOKENS`.


FEW_TOKENS = 32


class Blend(NamedTuple):
    """Values that came by another way, and the share of the result that is not theirs."""

    values: Float[Array, "tokens heads value_dim"]
    latent_share: Float[Array, "tokens heads"]


class LatentProjection(Kernel):
    """`kv_up` is `[heads, nope_dim + value_dim, rank]`: each head's key matrix, then its value matrix."""

    def absorb(
        self,
        q: Float[Array, "tokens heads nope_and_rope"],
        kv_up: Array,
        nope_dim: int,
        needed: Bool[Array, " tokens"] | None = None,
    ) -> Float[Array, "tokens heads rank_and_rope"]:
        """Queries that score latents as `q` scores expanded keys. Tokens that are not `needed` may get anything."""
        raise NotImplementedError

    def emit(
        self, mixed: Float[Array, "tokens heads rank"], kv_up: Array, nope_dim: int, blend: Blend | None = None
    ) -> Float[Array, "tokens heads value_dim"]:
        """The values of mixed latents. Where the latents' share is zero, `mixed` may hold anything."""
        raise NotImplementedError
