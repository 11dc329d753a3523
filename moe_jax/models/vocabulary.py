"""The vocabulary's table, for embedding tokens and for scoring them."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.pairing import take
from moe_jax.models.linear import Linear
from moe_jax.moe.weights import WeightMaker
from moe_jax.quant.packed import Packed, expand
from moe_jax.sharding import Partition


class Vocabulary(Linear):
    """The embedding table or the output head: `embed` looks up tokens' rows, and a call gives logits.

    Rows are added so that the table splits evenly. No id reaches them, and callers cut their logits off.
    """

    def __init__(self, size: int, hidden: int, maker: WeightMaker, *, is_head: bool) -> None:
        rows = size + -size % maker.runtime.partition.size("dense")
        super().__init__(hidden, rows, maker, split="out", kind="head" if is_head else None)
        self.size = size

    @jax.named_scope("embed")
    def embed(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        """The embeddings of `ids`. An id out of range gives NaN, since a traced one cannot raise."""
        table, ids = self.weight.get_value(), jnp.where(ids < self.size, ids, -1)
        if isinstance(table, Packed):
            scales = take(table.scales, ids // table.block[0], jnp.nan)
            rows = expand(Packed(take(table.words, ids), scales, table.format, (1, table.block[1])), jnp.float32)
        elif self.runtime.kernels.on_cpu:  # A CPU adds up the gradients of a repeated id in a fixed order.
            rows = take(table, ids, jnp.nan)
        else:
            rows = look_up(self.runtime.partition, table, ids)
        return self.runtime.partition.constrain(rows, "tokens", None)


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
