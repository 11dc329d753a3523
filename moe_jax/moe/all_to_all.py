"""The all-to-all dispatch and combine among the ranks of one machine. Everything here runs under `shard_map`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.kernels.pairing import Pairing, repeats, sort_into_groups, take
from moe_jax.kernels.permute import Permute, collect, spread


class Peers(NamedTuple):
    """The groups within which an all-to-all runs: the ranks along `axes`, cut into runs of `size` neighbours.

    Attributes:
        ragged: Whether to send only the rows that exist. Otherwise every run is padded to the longest possible.
        kernel: The permute kernel that copies tokens into the send buffer, and sums their results.
    """

    axes: tuple[str, ...]
    size: int
    ragged: bool
    kernel: Permute

    @property
    def groups(self) -> list[list[int]] | None:
        ranks = lax.axis_size(self.axes)
        if self.size == ranks:
            return None
        return [list(range(first, first + self.size)) for first in range(0, ranks, self.size)]

    def swap_blocks(self, blocks: Array) -> Array:
        """Block `i` goes to peer `i`, and is replaced by that peer's block for this rank."""
        return lax.all_to_all(blocks, self.axes, 0, 0, tiled=True, axis_index_groups=self.groups)


class Runs(NamedTuple):
    """Each peer's run of rows: its start in the local buffer, its length, and its start in that peer's buffer."""

    start: Int[Array, " peers"]
    size: Int[Array, " peers"]
    start_at_peer: Int[Array, " peers"]


class Receipt(NamedTuple):
    """What `send_back` needs to undo a `send`."""

    pairing: Pairing
    sent: Runs
    received: Runs


def send(
    peers: Peers, x: Float[Array, "tokens hidden"], routes: Float[Array, "tokens width"], owners: Int[Array, "tokens k"]
) -> tuple[Array, Array, Receipt]:
    """Send a token and its routes once to each peer among its `owners`, which are ranks along the peers' axes.

    Returns the received rows, their routes, and a receipt. The receive buffer has a block of `tokens` rows for each
    peer, so it cannot overflow. Where no token arrived, its rows are garbage and its routes are zero.
    """
    (tokens, k), rank = owners.shape, lax.axis_index(peers.axes)
    wanted = (owners // peers.size == rank // peers.size) & ~repeats(owners)
    destinations = jnp.where(wanted, owners % peers.size, -1)
    pairing, sizes = sort_into_groups(destinations, peers.size, num_rows=tokens * min(k, peers.size))
    starts = jnp.cumsum(sizes) - sizes

    # Routes are small, so they travel padded. A header row carries the sizes and starts, which saves a collective.
    header = jnp.zeros((peers.size, 1, routes.shape[1]), routes.dtype)
    header = header.at[:, 0, :2].set(jnp.stack([sizes, starts], 1).astype(routes.dtype))
    blocks = take(spread(peers.kernel, routes, pairing), _block_rows(starts, sizes, tokens))
    blocks = peers.swap_blocks(jnp.concatenate([header, blocks], 1))
    their_sizes, their_starts = blocks[:, 0, :2].astype(jnp.int32).T

    sent = Runs(starts, sizes, jnp.full(peers.size, rank % peers.size * tokens))
    received = Runs(jnp.arange(peers.size, dtype=jnp.int32) * tokens, their_sizes, their_starts)
    send_buffer = spread(peers.kernel, x, pairing)
    rows = _move(peers, _Sizes(len(send_buffer), peers.size * tokens, tokens), send_buffer, sent, received)
    return rows, blocks[:, 1:].reshape(len(rows), -1), Receipt(pairing, sent, received)


def send_back(peers: Peers, rows: Float[Array, "rows hidden"], receipt: Receipt) -> Float[Array, "tokens hidden"]:
    """Return each row to the peer that sent it, and sum the rows that come back for each token."""
    pairing, sent, received = receipt
    sizes = _Sizes(len(rows), len(pairing.pair), len(pairing.row))
    return collect(peers.kernel, _move(peers, sizes, rows, received, sent), pairing)


class _Sizes(NamedTuple):
    """The static sizes of one all-to-all, in rows."""

    source_rows: int
    target_rows: int
    longest_run: int


# JAX 0.11.2's own gradient of the ragged all-to-all fails with groups.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _move(peers: Peers, sizes: _Sizes, x: Array, source: Runs, target: Runs) -> Array:
    """Send each peer its run of `x`, and receive theirs. The result's other rows are garbage."""
    out = lax.empty((sizes.target_rows, x.shape[1]), x.dtype)
    if peers.ragged:
        runs = source.start, source.size, source.start_at_peer, target.size
        return lax.ragged_all_to_all(x, out, *runs, axis_name=peers.axes, axis_index_groups=peers.groups)
    blocks = peers.swap_blocks(take(x, _block_rows(source.start, source.size, sizes.longest_run)))
    rows = _block_rows(target.start, target.size, sizes.longest_run)
    return out.at[rows].set(blocks, mode="drop", wrap_negative_indices=False)


def _move_forward(peers: Peers, sizes: _Sizes, x: Array, source: Runs, target: Runs) -> tuple[Array, tuple[Runs, Runs]]:
    return _move(peers, sizes, x, source, target), (source, target)


def _move_backward(peers: Peers, sizes: _Sizes, runs: tuple[Runs, Runs], grad: Array) -> tuple[Array, None, None]:
    source, target = runs
    return (
        _move(peers, _Sizes(sizes.target_rows, sizes.source_rows, sizes.longest_run), grad, target, source),
        None,
        None,
    )


_move.defvjp(_move_forward, _move_backward)


def _block_rows(starts: Array, sizes: Array, longest: int) -> Int[Array, "peers longest"]:
    offset = jnp.arange(longest)
    return jnp.where(offset < sizes[:, None], starts[:, None] + offset, -1)
