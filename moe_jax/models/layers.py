"""The decoder's plain layers: linear maps, the dense MLP, norms, and the table of embeddings."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from moe_jax.kernels.add_norm import rms_norm
from moe_jax.kernels.dense import project
from moe_jax.kernels.grouped_matmul import LowRank
from moe_jax.kernels.linear import linears
from moe_jax.kernels.pairing import take
from moe_jax.models.config import ModelConfig
from moe_jax.moe.adapted import change_by
from moe_jax.moe.experts import GatedMLP, projections, run_mlp
from moe_jax.moe.weights import Adapter, Kind, WeightMaker, specs_in_use, values_of
from moe_jax.quant.packed import Packed, expand
from moe_jax.sharding import Dim, Partition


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
        kind: Kind | None = "dense",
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

    def finish(self, x: Array, y: Array) -> Array:
        """Add the adapter's part and the bias to the weight's product `y`."""
        if (lora := self.lora) is not None:
            change = change_by(LowRank(lora.a[...], lora.b[...], lora.scale), x)
            y = self.runtime.partition.constrain((y + change).astype(y.dtype), "tokens", self.out_dim)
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
    return [one.finish(x, y) for one, y in zip(maps, products, strict=True)]


class MLP(GatedMLP):
    """The MLP (SwiGLU by default) that a dense block has in place of experts."""

    def __init__(self, hidden: int, width: int, activation: str, maker: WeightMaker) -> None:
        super().__init__(hidden, width, activation, maker)
        self.activation, self.runtime = activation, maker.runtime

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        partition, variables = self.runtime.partition, projections(self)

        def local(weights: Any, x: Array) -> Array:
            return lax.psum(run_mlp(weights, self.activation, self.runtime, x), partition.axes("dense"))

        tokens = partition.spec("tokens")
        return partition.per_rank(local, (specs_in_use(variables, partition), tokens), tokens)(values_of(variables), x)


class RMSNorm(nnx.Module):
    """RMS normalisation. If `zero_centred`, it multiplies by `1 + weight`, so weight decay pulls the gain to 1."""

    def __init__(self, size: int, eps: float, maker: WeightMaker, *, zero_centred: bool = False) -> None:
        self.eps, self.zero_centred = eps, zero_centred
        self.weight = maker.vector((size,), (None,), fill=0 if zero_centred else 1)

    @property
    def scale(self) -> Float[Array, " size"]:
        return 1 + self.weight[...].astype(jnp.float32) if self.zero_centred else self.weight[...]

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return rms_norm(x, self.scale, self.eps)


def decoder_norm(size: int, config: ModelConfig, maker: WeightMaker) -> RMSNorm:
    return RMSNorm(size, config.norm_eps, maker, zero_centred=config.zero_centred_norms)


class LayerNorm(nnx.Module):
    """The weights of a layer norm. It has no call: the kernel that writes the cache applies it."""

    def __init__(self, size: int, eps: float, maker: WeightMaker) -> None:
        self.eps = eps
        self.weight = maker.vector((size,), (None,), fill=1)
        self.bias = maker.vector((size,), (None,))


class TokenTable(Linear):
    """The embedding table or the output head: `embed` looks up tokens' rows, and a call gives logits.

    Rows are added so that the table splits evenly. No id reaches them, and callers cut their logits off.
    """

    def __init__(self, size: int, hidden: int, maker: WeightMaker, *, is_head: bool) -> None:
        rows = size + -size % maker.runtime.partition.size("dense")
        super().__init__(hidden, rows, maker, split="out", kind="head" if is_head else "embedding")
        self.size = size

    @jax.named_scope("embed")
    def embed(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        """The embeddings of `ids`. An id out of range gives NaN, since a traced one cannot raise."""
        table, ids = self.weight.get_value(), jnp.where(ids < self.size, ids, -1)
        if isinstance(table, Packed):
            of_scales, block = ids // table.block[0], (1, table.block[1])
            own = table.changed(lambda words: take(words, ids), lambda scales: take(scales, of_scales), block)
            rows = jnp.where(ids[:, None] >= 0, expand(own, jnp.float32), jnp.nan)
        else:
            rows = self._rows(table, ids)
        if (lora := self.lora) is not None:
            rows += lora.scale * project(self._rows(lora.b[...], ids), lora.a[...].T)
        return self.runtime.partition.constrain(rows, "tokens", None)

    def _rows(self, table: Array, ids: Array) -> Array:
        if self.runtime.kernels.on_cpu:  # A CPU adds up the gradients of a repeated id in a fixed order.
            return take(table, ids, jnp.nan)
        return look_up(self.runtime.partition, table, ids)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def look_up(
    partition: Partition, table: Float[Array, "rows hidden"], ids: Int[Array, " tokens"]
) -> Float[Array, "tokens hidden"]:
    """`table[ids]`, with a deterministic gradient.

    A gather's own gradient is a scatter-add, and a GPU adds the rows of a repeated id in no fixed order.
    """
    return take(table, ids, jnp.nan)


@look_up.defjvp
def _look_up_jvp(partition: Partition, primals: tuple[Array, Array], tangents: tuple) -> tuple[Array, Array]:
    def local(table: Array, ids: Array) -> Array:
        rows = _read_each_row_once(table, ids - partition.rank("dense") * len(table))
        return lax.psum(rows, partition.axes("dense")).astype(table.dtype)

    tokens = partition.spec("tokens")
    tangent = partition.per_rank(local, (partition.spec("dense"), tokens), tokens)(tangents[0], primals[1])
    return look_up(partition, *primals), tangent


def _read_each_row_once(table: Array, ids: Array) -> Array:
    """`table[ids]` in float32, with zeros for ids out of range, from gathers in which no index repeats.

    The ids are sorted, the first of each run reads its row, and a scan copies that along the run. JAX's transpose of
    this is a scan that sums each run, and then one write to each row.
    """
    order = jnp.argsort(ids)
    sorted_ids, place = ids[order], jnp.arange(len(ids))
    starts_run = (place == 0) | (sorted_ids != jnp.roll(sorted_ids, 1))
    reads = starts_run & (sorted_ids >= 0) & (sorted_ids < len(table))
    index = jnp.where(reads, sorted_ids, len(table) + place)  # The others are out of range, and distinct too.
    firsts = table.at[index].get(mode="fill", fill_value=0, unique_indices=True).astype(jnp.float32)

    def latest(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        """Join two spans of the scan: whether a run starts in either, and the row of the last run that starts."""
        return earlier[0] | later[0], jnp.where(later[0], later[1], earlier[1])

    rows = lax.associative_scan(latest, (starts_run[:, None], firsts))[1]
    return rows.at[jnp.argsort(order)].get(unique_indices=True)
