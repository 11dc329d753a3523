"""The vocabulary's table, for embedding tokens and for scoring them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.pairing import take
from moe_jax.models.linear import Linear
from moe_jax.moe.weights import WeightMaker
from moe_jax.quant.packed import Packed, expand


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
