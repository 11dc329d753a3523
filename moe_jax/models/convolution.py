"""A short depthwise causal convolution, in float32. Its last tap multiplies a token's own input."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moe_jax.kernels.paged_attention.batch import PagedBatch, query_blocks
from moe_jax.kernels.pairing import take

type Taps = Float[Array, "width heads lanes"]


def convolve_sequence(x: Float[Array, "length heads lanes"], taps: Taps, segments: Int[Array, " length"]) -> Array:
    """Convolve one packed sequence. Each segment must be contiguous, and is convolved as if zeros came before it."""
    out = taps[-1] * x
    for lag in range(1, len(taps)):
        within = (jnp.arange(len(x)) >= lag) & (jnp.roll(segments, lag) == segments)
        out += taps[-1 - lag] * jnp.where(within[:, None, None], jnp.roll(x, lag, 0), 0)
    return out


def convolve_step(
    x: Float[Array, "tokens heads lanes"],
    taps: Taps,
    pool: Float[Array, "rows heads width_less_one lanes"],
    slots: Int[Array, " sequences"],
    batch: PagedBatch,
) -> tuple[Array, Array]:
    """Convolve an engine step's tokens. Also returns `pool`, with each sequence's last inputs updated in its slot."""
    lens, kept = batch.query_lens, len(taps) - 1
    firsts, tails = jnp.cumsum(lens) - lens, take(pool, jnp.where(batch.kv_lens > lens, slots, -1))

    def input_at(sequence: Array, offset: Array) -> Array:
        """`offset` counts from the sequence's first new token."""
        earlier = tails.at[sequence, :, kept + offset].get(mode="clip")
        return jnp.where((offset >= 0)[..., None, None], take(x, firsts[sequence] + offset), earlier)

    owner = query_blocks(batch, len(x), 1).sequence
    offset = jnp.zeros_like(owner) if batch.decode_only else jnp.arange(len(x)) - firsts[owner]
    out = taps[-1] * x
    for lag in range(1, len(taps)):
        out += taps[-1 - lag] * input_at(owner, offset - lag)
    last_inputs = input_at(jnp.arange(len(lens))[:, None], lens[:, None] - kept + jnp.arange(kept))
    return out, pool.at[slots].set(last_inputs.swapaxes(1, 2), mode="drop", wrap_negative_indices=False)
