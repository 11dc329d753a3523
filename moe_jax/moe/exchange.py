"""Taking tokens to their experts' ranks, and the results back. Everything here runs under `shard_map`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.pairing import collect, repeats, sort_into_groups, spread, take
from moe_jax.moe.runtime import Runtime

type Axes = tuple[str, ...]
# (x, ids, weights) -> this rank's part of each row's output.
type Compute = Callable[[Array, Array, Array], Array]


def exchange(
    compute: Compute,
    runtime: Runtime,
    held: int,
    x: Float[Array, "tokens hidden"],
    ids: Int[Array, "tokens k"],
    weights: Float[Array, "tokens k"],
) -> Float[Array, "tokens hidden"]:
    """The routed output of this rank's tokens. Where ranks share their tokens, it is this rank's part of it.

    `ids` are slots, of which each rank has `held`.
    """
    partition = runtime.partition
    if not runtime.uses_all_to_all(ids.shape[1]):
        return _gathered(compute, partition.axes("senders"), x, ids, weights)

    def across_ranks(x: Array, ids: Array, weights: Array) -> Array:
        move = _padded_move if runtime.kernels.on_cpu else _ragged_move
        return _all_to_all(compute, move, partition.axes("experts"), held, x, ids, weights)

    return _gathered(across_ranks, partition.axes("expert_width"), x, ids, weights)


def _gathered(compute: Compute, axes: Axes, x: Array, ids: Array, weights: Array) -> Array:
    """All-gather, compute, reduce-scatter."""
    if not axes:
        return compute(x, ids, weights)
    with jax.named_scope("dispatch"):
        x, routes = lax.all_gather((x, _pack(ids, weights)), axes, tiled=True)
    y = compute(x, *_unpack(routes))
    with jax.named_scope("return"):
        return lax.psum_scatter(y, axes, tiled=True)


class _Runs(NamedTuple):
    """For each peer, where its rows start in a buffer here, how many they are, and where they start in its own."""

    start: Int[Array, " peers"]
    size: Int[Array, " peers"]
    start_at_peer: Int[Array, " peers"]


def _all_to_all(
    compute: Compute, move: Callable[..., Array], axes: Axes, held: int, x: Array, ids: Array, weights: Array
) -> Array:
    """Send a token once to each rank that holds any of its experts, and add up what comes back.

    The send buffer is sorted by destination. The receive buffer has a block of `tokens` rows for each sender, so it
    cannot overflow.
    """
    (tokens, k), ranks = ids.shape, lax.axis_size(axes)
    with jax.named_scope("dispatch"):
        owner = ids // held
        pairing, sizes = sort_into_groups(jnp.where(repeats(owner), -1, owner), ranks, num_rows=tokens * min(k, ranks))
        starts = jnp.cumsum(sizes) - sizes

        # Routes are small, so they travel padded, under a header that saves exchanging the sizes and starts apart.
        routes = spread(_pack(ids, weights), pairing)
        header = (
            jnp.zeros((ranks, 1, 2 * k), jnp.float32)
            .at[:, 0, :2]
            .set(jnp.stack([sizes, starts], 1).astype(jnp.float32))
        )
        letters = jnp.concatenate([header, take(routes, _block_rows(starts, sizes, tokens))], 1)
        letters = lax.all_to_all(letters, axes, 0, 0, tiled=True)
        their_sizes, their_starts = letters[:, 0, :2].astype(jnp.int32).T

        blocks = jnp.arange(ranks, dtype=jnp.int32) * tokens
        sent = _Runs(starts, sizes, jnp.full(ranks, lax.axis_index(axes) * tokens))
        received = _Runs(blocks, their_sizes, their_starts)
        rows = move(spread(x, pairing), sent, received, ranks * tokens, tokens, axes)
    rows = compute(rows, *_unpack(letters[:, 1:].reshape(ranks * tokens, 2 * k)))
    with jax.named_scope("return"):
        return collect(move(rows, received, sent, len(pairing.pair), tokens, axes), pairing)


def _ragged_move(x: Array, source: _Runs, target: _Runs, rows: int, longest: int, axes: Axes) -> Array:
    """Send each peer its run of `x`, and receive theirs into `rows` rows. The other rows are garbage."""
    out = lax.empty((rows, x.shape[1]), x.dtype)
    return lax.ragged_all_to_all(x, out, source.start, source.size, source.start_at_peer, target.size, axis_name=axes)


def _padded_move(x: Array, source: _Runs, target: _Runs, rows: int, longest: int, axes: Axes) -> Array:
    """`_ragged_move` for CPUs, which lack that collective: every run is padded to the longest possible."""
    blocks = lax.all_to_all(take(x, _block_rows(source.start, source.size, longest)), axes, 0, 0, tiled=True)
    out = lax.empty((rows, x.shape[1]), x.dtype)
    return out.at[_block_rows(target.start, target.size, longest)].set(blocks, mode="drop", wrap_negative_indices=False)


def _block_rows(starts: Array, sizes: Array, longest: int) -> Int[Array, "peers longest"]:
    offset = jnp.arange(longest)
    return jnp.where(offset < sizes[:, None], starts[:, None] + offset, -1)


def _pack(ids: Array, weights: Array) -> Float[Array, "tokens 2k"]:
    """One array makes one collective. Small integers are exact in float32, and a row of zeros is unrouted."""
    return jnp.concatenate([(ids + 1).astype(jnp.float32), weights], 1)


def _unpack(routes: Array) -> tuple[Array, Array]:
    ids, weights = jnp.split(routes, 2, axis=1)
    return ids.astype(jnp.int32) - 1, weights
