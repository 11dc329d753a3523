"""The decoder's linear maps, and its dense MLP."""

from collections.abc import Sequence
from typing import Any, Literal

from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from moe_jax.kernels.dense import project
from moe_jax.kernels.linear import linears
from moe_jax.moe.experts import GatedMLP, projections, run_mlp
from moe_jax.moe.weights import Adapter, WeightMaker, specs_in_use, values_of
from moe_jax.sharding import Dim


class Linear(nnx.Module):
    """A linear layer, `x @ weight.T + bias`. Under tensor parallelism, `split` shards its outputs or its inputs.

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
        return apply_together(x, [self], dtype)[0]

    def _adapt(self, x: Array, y: Array) -> Array:
        """Add the adapter's part and the bias to the weight's product `y`."""
        if (lora := self.lora) is not None:
            change = project(project(x, lora.a[...]).astype(x.dtype), lora.b[...])
            y = self.runtime.partition.constrain((y + lora.scale * change).astype(y.dtype), "tokens", self.out_dim)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def apply_together(
    x: Float[Array, "tokens in"], maps: Sequence[Linear], dtype: DTypeLike | None = None
) -> list[Float[Array, "tokens out"]]:
    """The outputs of several linear layers on one input, such as `q`, `k` and `v`, in one kernel launch if possible."""
    runtime, (in_dim,) = maps[0].runtime, {one.in_dim for one in maps}
    partition, weights = runtime.partition, [one.weight for one in maps]

    def local(x: Array, weights: Any) -> list[Array]:
        ys = linears(x, weights, runtime.kernels, dtype or x.dtype, runtime.activations)
        return lax.psum(ys, partition.axes(in_dim)) if in_dim else ys

    in_specs = partition.spec("tokens", in_dim), specs_in_use(weights, partition)
    out_specs = [partition.spec("tokens", one.out_dim) for one in maps]
    products = partition.per_rank(local, in_specs, out_specs)(x, values_of(weights))
    return [one._adapt(x, y) for one, y in zip(maps, products, strict=True)]


class MLP(GatedMLP):
    """The gated MLP (SwiGLU by default) that a dense block has in place of experts."""

    def __init__(self, hidden: int, width: int, activation: str, maker: WeightMaker) -> None:
        super().__init__(hidden, width, maker)
        self.activation, self.runtime = activation, maker.runtime

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        partition, variables = self.runtime.partition, projections(self)

        def local(weights: Any, x: Array) -> Array:
            return lax.psum(run_mlp(weights, self.activation, self.runtime, x), partition.axes("dense"))

        tokens = partition.spec("tokens")
        return partition.per_rank(local, (specs_in_use(variables, partition), tokens), tokens)(values_of(variables), x)
