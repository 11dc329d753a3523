"""The gated delta rule for one head: a token, a chunk or a whole sequence at a time. Differentiable.

A head's memory `S` maps keys to values. Each token decays it, corrects what it gives for the token's key, and reads it:

    S = exp(log_decay) * S
    S = S + outer(k, beta * (v - k @ S))
    out = q @ S
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from moe_jax.kernels.dense import einsum, precision

CHUNK = 64
_FORGET = -1e30  # A log of a decay that leaves nothing. Minus infinity would make the gradient NaN.


type Memory = Float[Array, "key_dim value_dim"]  # In float32.


class Tokens(NamedTuple):
    """The rule's inputs. The last two are float32. A token of zeros leaves the memory as it is."""

    q: Float[Array, "... key_dim"]
    k: Float[Array, "... key_dim"]
    v: Float[Array, "... value_dim"]
    log_decay: Float[Array, "..."]
    beta: Float[Array, "..."]


def one_token(memory: Memory, token: Tokens) -> tuple[Memory, Float[Array, " value_dim"]]:
    q, k, v = (x.astype(jnp.float32) for x in (token.q, token.k, token.v))
    memory *= jnp.exp(token.log_decay)
    correction = token.beta * (v - (k[:, None] * memory).sum(0))
    memory += k[:, None] * correction[None, :]
    return memory, (q[:, None] * memory).sum(0).astype(token.v.dtype)


class ChunkTerms(NamedTuple):
    """What a chunk's tokens do to each other. It does not depend on the memory, so all chunks can find it at once."""

    corrections: Float[Array, "size size"]  # From the first memory's errors, to what each token adds.
    scores: Float[Array, "size size"]  # From what each token adds, to each one's result.
    decay_in: Float[Array, " size"]  # What is left of the first memory at each token.
    decay_out: Float[Array, " size"]  # What is left of each token's addition at the end.


def chunk_terms(chunk: Tokens) -> ChunkTerms:
    """Its size is a power of two."""
    place = jnp.arange(len(chunk.q), dtype=jnp.int32)
    later, earlier = place[:, None], place[None, :]
    # Each stretch is summed for itself. A difference of running sums would lose its digits after a strong decay.
    steps = jnp.where(later > earlier, chunk.log_decay[:, None], 0.0)
    decay = jnp.where(later >= earlier, jnp.exp(jnp.cumsum(steps, 0)), 0.0)
    overlaps = chunk.beta[:, None] * einsum("id,jd->ij", chunk.k, chunk.k) * decay
    inverse = _unit_lower_inverse(overlaps, precision(chunk.q.dtype))
    return ChunkTerms(
        corrections=(inverse * chunk.beta[None, :]).astype(chunk.q.dtype),
        scores=(einsum("id,jd->ij", chunk.q, chunk.k) * decay).astype(chunk.q.dtype),
        decay_in=jnp.exp(jnp.cumsum(chunk.log_decay)),
        decay_out=jnp.exp(steps.sum(0)),
    )


def one_chunk(memory: Memory, chunk: Tokens, terms: ChunkTerms) -> tuple[Memory, Float[Array, "size value_dim"]]:
    """The same as `one_token` for each in turn, from five matmuls."""
    dtype, decay_in = chunk.q.dtype, terms.decay_in[:, None]
    rounded = memory.astype(dtype)
    errors = chunk.v.astype(jnp.float32) - decay_in * einsum("ik,kv->iv", chunk.k, rounded)
    added = einsum("ij,jv->iv", terms.corrections, errors.astype(dtype))
    out = decay_in * einsum("ik,kv->iv", chunk.q, rounded) + einsum("ij,jv->iv", terms.scores, added.astype(dtype))
    left = (added * terms.decay_out[:, None]).astype(dtype)
    return memory * jnp.exp(chunk.log_decay.sum()) + einsum("ki,iv->kv", chunk.k.T, left), out.astype(dtype)


def _unit_lower_inverse(matrix: Float[Array, "size size"], how: lax.Precision) -> Float[Array, "size size"]:
    """The inverse of a matrix with ones on its diagonal and `matrix` below it.

    Each round joins pairs of inverted blocks on the diagonal. A series of powers would be shorter, but its terms grow
    past float32's digits when a chunk repeats one key.
    """
    place = jnp.arange(len(matrix), dtype=jnp.int32)
    row, column = place[:, None], place[None, :]

    def corners(level: int) -> Array:
        """What lies between two neighbouring blocks of 2**level."""
        return jnp.where((row > column) & ((row ^ column) >> level == 1), matrix, 0.0)

    inverse = (row == column).astype(jnp.float32) - corners(0)
    for level in range(1, len(matrix).bit_length() - 1):
        inverse -= jnp.dot(jnp.dot(inverse, corners(level), precision=how), inverse, precision=how)
    return inverse


def over_sequence(tokens: Tokens, starts: Bool[Array, " length"]) -> Float[Array, "length heads value_dim"]:
    """The memory is emptied before each token that `starts` marks."""
    length, heads, key_dim = tokens.q.shape
    size = min(CHUNK, 1 << (length - 1).bit_length())

    def in_chunks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, size, *x.shape[1:]).swapaxes(1, 2)

    @jax.checkpoint  # The gradient keeps only each chunk's first memory.
    def add_chunk(memories: Array, chunk: tuple[Tokens, ChunkTerms]) -> tuple[Array, Array]:
        return jax.vmap(one_chunk)(memories, *chunk)

    chunks = jax.tree.map(in_chunks, tokens._replace(log_decay=jnp.where(starts[:, None], _FORGET, tokens.log_decay)))
    terms = jax.checkpoint(jax.vmap(jax.vmap(chunk_terms)))(chunks)
    _, out = lax.scan(add_chunk, jnp.zeros((heads, key_dim, tokens.v.shape[2]), jnp.float32), (chunks, terms))
    return out.swapaxes(1, 2).reshape(-1, *tokens.v.shape[1:])[:length]
