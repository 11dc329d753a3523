"""What a packed batch of tokens attends to: whole sequences with no cache, or cached pages."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.paged_attention import (
    PagedBatch,
    Pages,
    Queries,
    Variant,
    locate_tokens,
    paged_attention,
    write_rows,
)
from moe_jax.models.sequences import Sequences
from moe_jax.moe.runtime import Runtime


class Paged(NamedTuple):
    """The engine's batch: each rank's new tokens, over the pages of their sequences."""

    positions: Int[Array, " tokens"]
    rows: Int[Array, " tokens"]  # Where each token is cached on its rank; -1 for padding.
    batch: PagedBatch

    @classmethod
    def locate(cls, batch: PagedBatch, tokens: int, runtime: Runtime) -> "Paged":
        partition = runtime.partition
        local = functools.partial(locate_tokens, tokens=tokens // partition.size("tokens"))
        positions, rows = partition.per_rank(local, (partition.spec("tokens"),), partition.spec("tokens"))(batch)
        return cls(positions, rows, batch)

    @property
    def real(self) -> Bool[Array, " tokens"]:
        return self.rows >= 0

    def attend(
        self, variant: Variant, kernels: Kernels, queries: Queries, new: Pages, sinks: Array | None, pages: Any
    ) -> tuple[Array, Pages]:
        pages = write_rows(pages, self.rows, new)
        return paged_attention(queries, pages, self.batch, sinks, variant=variant, kernels=kernels), pages


type Context = Sequences | Paged


def attend(
    context: Context,
    variant: Variant,
    runtime: Runtime,
    queries: Queries,
    new: Pages,
    pages: Pages | None,
    sinks: Float[Array, " heads"] | None = None,
) -> tuple[Float[Array, "tokens heads value_dim"], Pages | None]:
    """Each rank attends with its own tokens and heads. Returns the mixed values, and `pages` with `new` written in."""
    partition = runtime.partition
    new = jax.tree.map(lambda x: jnp.repeat(x, cached_heads(x.shape[1], runtime) // x.shape[1], axis=1), new)
    tokens, heads = partition.spec("tokens"), partition.spec("tokens", "dense")
    specs = (tokens, Queries._make([heads, tokens, tokens]), heads, partition.spec("dense"), heads)
    run = partition.per_rank(lambda own, *args: own.attend(variant, runtime.kernels, *args), specs, heads)
    return run(context, queries, new, sinks, pages)


def cached_heads(kv_heads: int, runtime: Runtime) -> int:
    """KV heads are repeated until the ranks divide them, so that each rank caches the ones that it needs."""
    return math.lcm(kv_heads, runtime.partition.size("dense"))
