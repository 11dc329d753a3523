"""What the kernels share. They know no segments, padding, windows or sinks: only each query's first key.

Tokens are sorted so that each document's are together. A query then sees one run of keys, which ends with itself, and
a kernel can skip the blocks outside it. Each token of padding is a document of its own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from moe_jax.kernels.flash_attention import Attended, FlashAttention, FlashInputs, FlashOptions, Gradients

LENGTH_MULTIPLE = 128  # Every kernel's blocks divide this.


class SortedTokens(NamedTuple):
    """The tokens of each row in the kernels' order, with padding added to fill the last block.

    Attributes:
        length: The number of tokens before that padding.
        source: The index that each sorted token came from, or None if no token moves.
        target: The index that each token goes to, or None likewise.
        first_key: The first sorted token that each sorted token sees.
    """

    length: int
    source: Int[Array, "batch padded"] | None
    target: Int[Array, "batch length"] | None
    first_key: Int[Array, "batch padded"]

    def sort(self, x: Array) -> Array:
        return fill_block(x) if self.source is None else _take_tokens(x, self.source)

    def unsort(self, x: Array) -> Array:
        return x[:, : self.length] if self.target is None else _take_tokens(x, self.target)


def find_runs(inputs: FlashInputs, settings: FlashOptions) -> SortedTokens:
    length = inputs.segments.shape[1]
    segments, padding = fill_block(inputs.segments), ~fill_block(inputs.real)
    index = lax.broadcasted_iota(jnp.int32, segments.shape, 1)
    source = target = None
    if not settings.contiguous:
        padding, segments, source = lax.sort((padding, segments, index), num_keys=3)
        target = lax.sort((source, index), num_keys=1)[1][:, :length]
    continues = (segments == jnp.roll(segments, 1, 1)) & ~padding & ~jnp.roll(padding, 1, 1)
    first_key = lax.cummax(jnp.where(continues, 0, index), 1)
    if settings.window is not None and settings.window < length:
        first_key = jnp.maximum(first_key, index - (settings.window - 1))
        if source is not None:
            first_key = _first_in_window(first_key, source, settings.window)
    return SortedTokens(length, source, target, first_key)


def query_ends(first_key: Int[Array, "batch padded"], block: int) -> Int[Array, "batch blocks"]:
    """For each block of keys, the end of the queries that see it. `first_key` never falls along a row."""
    block_ends = jnp.arange(block, first_key.shape[1] + 1, block)
    return (first_key[:, None] < block_ends[:, None]).sum(-1, dtype=jnp.int32)


def _first_in_window(earliest: Array, source: Array, window: int) -> Array:
    """A binary search back from each token. A window counts the padding and other documents that sorting took out."""
    first = lax.broadcasted_iota(jnp.int32, source.shape, 1)
    for bit in reversed(range((window - 1).bit_length())):
        candidate = jnp.maximum(first - 2**bit, earliest)
        first = jnp.where(_take_tokens(source, candidate) > source - window, candidate, first)
    return first


def fill_block(x: Array) -> Array:
    """Pad each row with zeros to a multiple of `LENGTH_MULTIPLE` tokens."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % LENGTH_MULTIPLE)] + [(0, 0)] * (x.ndim - 2))


def _take_tokens(x: Array, index: Int[Array, "batch n"]) -> Array:
    """Zeros where an index is past the end."""
    return jax.vmap(lambda row, own: row.at[own].get(mode="fill", fill_value=0))(x, index)


class Blockwise(FlashAttention):
    """The base of the backends that skip blocks. It sorts the tokens, and applies any sinks."""

    def forward_runs(self, q: Array, k: Array, v: Array, first_key: Array, scale: float) -> Attended:
        """Each query attends to the keys from its `first_key` to its own."""
        raise NotImplementedError

    def backward_runs(
        self, q: Array, k: Array, v: Array, first_key: Array, scale: float, attended: Attended, grad_out: Array
    ) -> Gradients:
        """A key's weight must be taken as `exp(score - lse)`. Sinks then need no code: they are part of `lse`."""
        raise NotImplementedError

    def forward(self, inputs: FlashInputs, settings: FlashOptions) -> Attended:
        runs = find_runs(inputs, settings)
        q, k, v = map(runs.sort, (inputs.q, inputs.k, inputs.v))
        out, lse = map(runs.unsort, self.forward_runs(q, k, v, runs.first_key, settings.scale))
        if inputs.sinks is None:
            return Attended(out, lse)
        # A sink adds to the softmax's denominator, and so shrinks all of a query's weights alike.
        with_sink = jnp.logaddexp(lse, inputs.sinks.astype(jnp.float32))
        return Attended((out * jnp.exp(lse - with_sink)[..., None]).astype(out.dtype), with_sink)

    def backward(self, inputs: FlashInputs, settings: FlashOptions, attended: Attended, grad_out: Array) -> Gradients:
        runs = find_runs(inputs, settings)
        q, k, v, attended, grad_out = jax.tree.map(runs.sort, (inputs.q, inputs.k, inputs.v, attended, grad_out))
        grads = self.backward_runs(q, k, v, runs.first_key, settings.scale, attended, grad_out)
        return jax.tree.map(runs.unsort, grads)
