"""The decoder's small parts: linear maps, the dense MLP, norms and the vocabulary's table."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.kernels.dense import project
from moe_jax.kernels.linear import linear
from moe_jax.kernels.pairing import take
from moe_jax.moe.experts import GatedMLP, projections, run_mlp
from moe_jax.moe.weights import Adapter, WeightMaker, specs_in_use, values_of
from moe_jax.quant.packed import Packed, expand
from moe_jax.sharding import Dim


class Linear(nnx.Module):
    """`x @ weight.T + bias`. Without attention DP, the ranks share out its outputs or inputs as `split` says.

    `kind` tells `quantize` what the weight is. With None it is never packed.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        maker: WeightMaker,
        *,
        split: Literal["out", "in"] | None = None,
        bias: bool = False,
        kind: Literal["dense", "head"] | None = "dense",
    ) -> None:
        self.runtime = maker.runtime
        self.out_dim: Dim | None = "dense" if split == "out" else None
        self.in_dim: Dim | None = "dense" if split == "in" else None
        dims: tuple[Dim | None, Dim] = ("stored", "dense") if split == "in" else (self.out_dim, "stored")
        self.weight = maker.matrix((outputs, inputs), dims, kind)
        self.bias = maker.vector((outputs,), (self.out_dim,)) if bias else None
        self.lora: Adapter | None = None

    def __call__(self, x: Float[Array, "tokens in"], dtype: DTypeLike | None = None) -> Float[Array, "tokens out"]:
        """The result has the type of `x` unless another is given."""
        partition = self.runtime.partition

        def local(x: Array, weight: Any) -> Array:
            y = linear(x, weight, self.runtime.kernels, dtype or x.dtype)
            return lax.psum(y, partition.axes(self.in_dim)) if self.in_dim else y

        specs = partition.spec("tokens", self.in_dim), specs_in_use(self.weight, partition)
        y = partition.per_rank(local, specs, partition.spec("tokens", self.out_dim))(x, values_of(self.weight))
        if (lora := self.lora) is not None:
            change = project(project(x, lora.a[...]).astype(x.dtype), lora.b[...])
            y = partition.constrain((y + lora.scale * change).astype(y.dtype), "tokens", self.out_dim)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Vocabulary(Linear):
    """A row for each token: `embed` looks rows up, and a call scores against them.

    Rows are added so that the table splits evenly. No id reaches them, and callers cut their logits off.
    """

    def __init__(self, size: int, hidden: int, maker: WeightMaker, *, is_head: bool) -> None:
        rows = size + -size % maker.runtime.partition.size("dense")
        super().__init__(hidden, rows, maker, split="out", kind="head" if is_head else None)
        self.size = size

    @jax.named_scope("embed")
    def embed(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        """A traced id out of range cannot raise, so it gives NaN."""
        table, ids = self.weight.get_value(), jnp.where(ids < self.size, ids, -1)
        if isinstance(table, Packed):
            scales = take(table.scales, ids // table.block[0], jnp.nan)
            rows = expand(Packed(take(table.words, ids), scales, table.format, (1, table.block[1])), jnp.float32)
        else:
            rows = take(table, ids, jnp.nan)
        return self.runtime.partition.constrain(rows, "tokens", None)


class MLP(GatedMLP):
    """What a dense block has in place of experts."""

    def __init__(self, hidden: int, width: int, activation: str, maker: WeightMaker) -> None:
        super().__init__(hidden, width, maker)
        self.activation, self.runtime = activation, maker.runtime

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        partition, variables = self.runtime.partition, projections(self)

        def local(weights: Any, x: Array) -> Array:
            return lax.psum(run_mlp(weights, self.activation, self.runtime, x), partition.axes("dense"))

        tokens = partition.spec("tokens")
        return partition.per_rank(local, (specs_in_use(variables, partition), tokens), tokens)(values_of(variables), x)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, maker: WeightMaker) -> None:
        self.eps = eps
        self.weight = maker.vector((size,), (None,), fill=1)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.eps)
        return (wide * self.weight[...].astype(jnp.float32)).astype(x.dtype)


class LayerNorm(RMSNorm):
    def __init__(self, size: int, eps: float, maker: WeightMaker) -> None:
        super().__init__(size, eps, maker)
        self.bias = maker.vector((size,), (None,))

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        return (super().__call__(wide - wide.mean(-1, keepdims=True)) + self.bias[...]).astype(x.dtype)
