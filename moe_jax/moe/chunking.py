"""Running a rank's tokens a chunk at a time, so that temporary memory follows the chunk and not the batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from moe_jax.moe.runtime import Runtime


def count_chunks(tokens_per_rank: int, runtime: Runtime) -> int:
    """The fewest chunks whose receive buffer stays within `moe_max_num_tokens` rows.

    The buffer has room for every sender's padded tokens, however few are real. Shapes alone decide this, so every
    rank runs the same collectives.
    """
    return -(-tokens_per_rank // (runtime.moe_max_num_tokens // runtime.partition.size("senders")))


def received_rows(tokens_per_rank: int, runtime: Runtime) -> int:
    return runtime.partition.size("senders") * -(-tokens_per_rank // count_chunks(tokens_per_rank, runtime))


def map_chunks(fn: Callable[..., Array], runtime: Runtime, *arrays: Array) -> Array:
    """`fn(*arrays)`, for a `fn` that treats rows independently. Added rows are 0, False, or the integer -1."""
    tokens = len(arrays[0])
    chunks = count_chunks(tokens, runtime)
    if chunks == 1:
        return fn(*arrays)
    size = -(-tokens // chunks)

    def cut(x: Array) -> Array:
        fill = -1 if jnp.issubdtype(x.dtype, jnp.integer) else 0
        padded = jnp.pad(x, [(0, chunks * size - tokens)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
        return padded.reshape(chunks, size, *x.shape[1:])

    # Without the checkpoint, the backward pass would keep every chunk's buffers.
    out = lax.map(lambda chunk: jax.checkpoint(fn, prevent_cse=False)(*chunk), [cut(x) for x in arrays])
    return out.reshape(chunks * size, *out.shape[2:])[:tokens]
