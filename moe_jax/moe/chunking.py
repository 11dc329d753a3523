"""Running a rank's tokens in chunks, so that temporary memory follows the chunk and not the batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.moe.runtime import Runtime


class Chunks(NamedTuple):
    """How a rank's tokens are chunked: `rounds` rounds, each of `together` chunks of `tokens` tokens."""

    rounds: int
    together: int
    tokens: int


def plan_chunks(tokens_per_rank: int, runtime: Runtime) -> Chunks:
    """The fewest chunks whose receive buffer stays within `moe_max_num_tokens` rows.

    The buffer has room for every sender's padded tokens, however few are real. Shapes alone decide this, so every
    rank runs the same collectives. Where tokens travel, chunks run in pairs: one travels while the other is computed.
    """
    senders = runtime.partition.size("senders")
    count = -(-tokens_per_rank // (runtime.moe_max_num_tokens // senders))
    together = 2 if count > 1 and senders > 1 else 1
    rounds = -(-count // together)
    return Chunks(rounds, together, -(-tokens_per_rank // (rounds * together)))


def received_rows(tokens_per_rank: int, runtime: Runtime) -> int:
    return runtime.partition.size("senders") * plan_chunks(tokens_per_rank, runtime).tokens


def map_rounds(fn: Callable[..., Array], chunks: Chunks, *arrays: Array) -> Array:
    """`fn(*arrays)`, computed a round at a time. `fn` must treat rows independently; padding is 0, False or -1."""
    if chunks.rounds == chunks.together == 1:
        return fn(*arrays)
    tokens, rounds, size = len(arrays[0]), chunks.rounds, chunks.together * chunks.tokens

    def cut(x: Array) -> Array:
        fill = -1 if jnp.issubdtype(x.dtype, jnp.integer) else 0
        padded = jnp.pad(x, [(0, rounds * size - tokens)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
        return padded.reshape(rounds, size, *x.shape[1:])

    # Without the checkpoint, the backward pass would keep every round's buffers.
    out = lax.map(lambda rows: jax.checkpoint(fn, prevent_cse=False)(*rows), [cut(x) for x in arrays])
    return out.reshape(rounds * size, *out.shape[2:])[:tokens]
