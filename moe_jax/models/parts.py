"""The decoder's small parts: linear maps, norms and the vocabulary's table."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.dense import project
from moe_jax.kernels.pairing import take
from moe_jax.moe.weights import WeightMaker
from moe_jax.sharding import Dim


class Linear(nnx.Module):
    """`x @ weight.T + bias`, split over its outputs or its inputs if `split_out` or `split_in` says so."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        maker: WeightMaker,
        *,
        split_out: bool = False,
        split_in: bool = False,
        bias: bool = False,
    ) -> None:
        self.runtime = maker.runtime
        self.out_dim: Dim | None = "dense" if split_out else None
        self.weight = maker.matrix((outputs, inputs), ("stored", "dense") if split_in else (self.out_dim, "stored"))
        self.bias = maker.vector((outputs,), (self.out_dim,)) if bias else None

    def __call__(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        return self.exact(x).astype(x.dtype)

    def exact(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        """The result before it is rounded from float32."""
        partition = self.runtime.partition
        matvec = self.runtime.kernels.on_cpu and len(x) == partition.size("tokens")
        y = partition.constrain(project(x, self.weight[...], matvec=matvec), "tokens", self.out_dim)
        return y if self.bias is None else y + self.bias[...].astype(jnp.float32)


class Vocabulary(Linear):
    """A row for each token: `embed` looks rows up, and `exact` scores against them.

    Rows are added so that the table splits evenly. No id reaches them, and callers cut their logits off.
    """

    def __init__(self, size: int, hidden: int, maker: WeightMaker) -> None:
        super().__init__(hidden, size + -size % maker.runtime.partition.size("dense"), maker, split_out=True)
        self.size = size

    def embed(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        """A traced id out of range cannot raise, so it gives NaN."""
        rows = take(self.weight[...], jnp.where(ids < self.size, ids, -1), jnp.nan)
        return self.runtime.partition.constrain(rows, "tokens", None)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, maker: WeightMaker) -> None:
        self.eps = eps
        self.weight = maker.vector((size,), (None,), fill=1)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.eps)
        return (wide * self.weight[...].astype(jnp.float32)).astype(x.dtype)
