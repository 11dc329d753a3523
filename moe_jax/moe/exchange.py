"""Expert-parallel dispatch and combine: tokens go to their experts' ranks and back, under `shard_map`.

An all-gather gives every token to every rank. An all-to-all has two levels. First, ranks that have the same place in
their machines gather each other's tokens, so a token crosses the network once to each machine. Then, inside a machine,
it goes only to the ranks that hold its experts. Results take the same way back, and are summed at each level.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from moe_jax.kernels.pairing import Pairing, repeats, sort_into_groups, take
from moe_jax.kernels.permute import Permute, collect, spread
from moe_jax.quant.packed import Packed
from moe_jax.quant.quantize import as_packed, quantize_rows

# XLA's kernel shares the copying of this many runs among as many blocks of threads, if their number is a multiple of
# it. So empty runs are added, or a few long ones would be left to a few blocks.
_RUNS_AT_ONCE = 64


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
    """A run of rows for each peer, or several: its start in the local buffer, its length, and its start at the peer."""

    start: Int[Array, "peers *runs"]
    size: Int[Array, "peers *runs"]
    start_at_peer: Int[Array, "peers *runs"]


class Receipt(NamedTuple):
    """What `send_back` needs to undo a `send`."""

    pairing: Pairing
    sent: Runs
    received: Runs


class RoutedTokens(NamedTuple):
    """Token rows with their routes: the ids that each is sent to, and their weights."""

    x: Any  # [rows, hidden], which is `Packed` after an exchange in FP8.
    ids: Int[Array, "rows k"]
    weights: Float[Array, "rows k"]


class Gather(NamedTuple):
    """An all-gather over `axes`, among ranks that are `stride` apart."""

    axes: tuple[str, ...]
    stride: int = 1

    @property
    def groups(self) -> list[list[int]] | None:
        if self.stride == 1:
            return None
        return [list(range(first, lax.axis_size(self.axes), self.stride)) for first in range(self.stride)]


class Exchange(NamedTuple):
    """One way to dispatch and combine: all-gathers, then perhaps an all-to-all among `peers` of `held` slots each.

    With `fp8`, tokens are rounded before they leave. Results come back in the compute type.
    """

    gathers: tuple[Gather, ...]
    peers: Peers | None = None
    held: int = 0
    fp8: bool = False

    @jax.named_scope("dispatch")
    def dispatch(self, tokens: RoutedTokens) -> tuple[RoutedTokens, Receipt | None]:
        """Send this rank's tokens out. Returns the rows that it receives, and the receipt that `combine` needs."""
        if self.fp8:
            tokens = tokens._replace(x=quantize_rows(tokens.x))
        if not self.gathers and self.peers is None:
            return tokens, None
        (x, routes), k, receipt = _pack(tokens), tokens.ids.shape[1], None
        for gather in self.gathers:
            x, routes = lax.all_gather((x, routes), gather.axes, axis_index_groups=gather.groups, tiled=True)
        if self.peers is not None:
            x, routes, receipt = send(self.peers, x, routes, owners=_unpack(x, routes, k).ids // self.held)
        return _unpack(x, routes, k), receipt

    @jax.named_scope("return")
    def combine(self, y: Float[Array, "rows hidden"], receipt: Receipt | None) -> Float[Array, "tokens hidden"]:
        """For each of this rank's own tokens, the sum of every rank's `y`."""
        if self.peers is not None and receipt is not None:
            y = send_back(self.peers, y, receipt)
        for gather in reversed(self.gathers):
            y = lax.psum_scatter(y, gather.axes, axis_index_groups=gather.groups, tiled=True)
        return y

    def run(self, compute: Callable[[Any, Array, Array], Array], tokens: RoutedTokens, *, in_two: bool) -> Array:
        """Dispatch, compute and combine. `compute` gives this rank's part of the output for each row it receives.

        With `in_two`, each half of the tokens travels while the other is computed. The barriers mark those stages:
        without them, XLA would merge the halves' collectives, and leave nothing to run beside them.
        """
        if not in_two:
            received, receipt = self.dispatch(tokens)
            return self.combine(compute(*received), receipt)
        first, second = map(RoutedTokens._make, zip(*(jnp.split(field, 2) for field in tokens), strict=True))
        (first, first_receipt), second = lax.optimization_barrier((self.dispatch(first), second))
        first_y, (second, second_receipt) = lax.optimization_barrier((compute(*first), self.dispatch(second)))
        first_y, second_y = lax.optimization_barrier((self.combine(first_y, first_receipt), compute(*second)))
        return jnp.concatenate([first_y, self.combine(second_y, second_receipt)])


def _pack(tokens: RoutedTokens) -> tuple[Array, Float[Array, "tokens narrow"]]:
    """The tokens as two arrays, to save collectives: the activations, and the ids, weights and any FP8 scales.

    Small integers are exact in float32. Ids are sent plus one, so that a row of zeros is unrouted.
    """
    routes = [(tokens.ids + 1).astype(jnp.float32), tokens.weights]
    if isinstance(tokens.x, Packed):
        return tokens.x.words, jnp.concatenate([*routes, tokens.x.scales], 1)
    return tokens.x, jnp.concatenate(routes, 1)


def _unpack(x: Array, routes: Array, k: int) -> RoutedTokens:
    ids, weights, scales = jnp.split(routes, [k, 2 * k], axis=1)
    return RoutedTokens(as_packed(x, scales) if scales.shape[1] else x, ids.astype(jnp.int32) - 1, weights)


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
    rows = move(peers, BufferSizes(len(send_buffer), peers.size * tokens, tokens), send_buffer, sent, received)
    return rows, blocks[:, 1:].reshape(len(rows), -1), Receipt(pairing, sent, received)


def send_back(peers: Peers, rows: Float[Array, "rows hidden"], receipt: Receipt) -> Float[Array, "tokens hidden"]:
    """Return each row to the peer that sent it, and sum the rows that come back for each token."""
    pairing, sent, received = receipt
    sizes = BufferSizes(len(rows), len(pairing.pair), len(pairing.row))
    return collect(peers.kernel, move(peers, sizes, rows, received, sent), pairing)


class BufferSizes(NamedTuple):
    """The static sizes of one all-to-all, in rows."""

    source_rows: int
    target_rows: int
    most_to_a_peer: int

    @property
    def swapped(self) -> "BufferSizes":
        return BufferSizes(self.target_rows, self.source_rows, self.most_to_a_peer)


def room_for(like: Array, rows: int) -> Array:
    """A buffer of so many rows like those of `like`. It may hold anything.

    Under a gradient, JAX moves a plain `lax.empty` out of a scan, and XLA then copies it in every turn. JAX does not
    look inside `sequential_vmap`, so this one seems to depend on `like`, and stays.
    """
    return sequential_vmap(lambda like: lax.empty((rows, *like.shape[1:]), like.dtype))(like)


def transfer(peers: Peers, x: Array, out: Array, source: Runs, target: Runs, most_to_a_peer: int) -> Array:
    """Send each peer its runs of `x`, and return `out` with theirs written into it. It has no gradient."""
    if not peers.ragged:
        blocks = peers.swap_blocks(take(x, _block_rows(source.start, source.size, most_to_a_peer)))
        rows = _block_rows(target.start, target.size, most_to_a_peer)
        return out.at[rows].set(blocks, mode="drop", wrap_negative_indices=False)
    runs = [source.start, source.size, source.start_at_peer, target.size]
    if source.size.ndim == 2:
        runs = [jnp.pad(field, [(0, 0), (0, -field.shape[1] % _RUNS_AT_ONCE)]).ravel() for field in runs]
    return lax.ragged_all_to_all(x, out, *runs, axis_name=peers.axes, axis_index_groups=peers.groups)


# JAX 0.11.2's own gradient of the ragged all-to-all fails with groups.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def move(peers: Peers, sizes: BufferSizes, x: Array, source: Runs, target: Runs) -> Array:
    """Send each peer its runs of `x`, and receive theirs. The result's other rows are garbage."""
    return transfer(peers, x, room_for(x, sizes.target_rows), source, target, sizes.most_to_a_peer)


def _move_back(peers: Peers, sizes: BufferSizes, runs: tuple[Runs, Runs], grad: Array) -> tuple[Array, None, None]:
    source, target = runs
    return move(peers, sizes.swapped, grad, target, source), None, None


move.defvjp(lambda peers, sizes, x, *runs: (move(peers, sizes, x, *runs), runs), _move_back)


def _block_rows(starts: Array, sizes: Array, longest: int) -> Int[Array, "peers longest"]:
    """For each peer, the rows of its runs one after another, and then -1."""
    starts, sizes = (field.reshape(len(field), 1, -1) for field in (starts, sizes))
    offset = jnp.arange(longest)[:, None] - (jnp.cumsum(sizes, 2) - sizes)
    return jnp.where((offset >= 0) & (offset < sizes), starts + offset, -1).max(2)
