"""Expert-parallel dispatch and combine: tokens go to their experts' ranks and back, under `shard_map`.

An all-gather gives every token to every rank. An all-to-all has two levels. First, ranks that have the same place in
their machines gather each other's tokens, so a token crosses the network once to each machine. Then, inside a machine,
it goes only to the ranks that hold its experts. Results take the same way back, and are summed at each level.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from moe_jax.moe import all_to_all
from moe_jax.moe.all_to_all import Peers, Receipt
from moe_jax.quant.activations import as_packed, quantize_rows
from moe_jax.quant.packed import Packed
from moe_jax.sharding import Partition


class Tokens(NamedTuple):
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
    def dispatch(self, tokens: Tokens) -> tuple[Tokens, Receipt | None]:
        """Send this rank's tokens out. Returns the rows that it receives, and the receipt that `combine` needs."""
        if self.fp8:
            tokens = tokens._replace(x=quantize_rows(tokens.x))
        if not self.gathers and self.peers is None:
            return tokens, None
        (x, routes), k, receipt = _pack(tokens), tokens.ids.shape[1], None
        for gather in self.gathers:
            x, routes = lax.all_gather((x, routes), gather.axes, axis_index_groups=gather.groups, tiled=True)
        if self.peers is not None:
            x, routes, receipt = all_to_all.send(self.peers, x, routes, owners=_unpack(x, routes, k).ids // self.held)
        return _unpack(x, routes, k), receipt

    @jax.named_scope("return")
    def combine(self, y: Float[Array, "rows hidden"], receipt: Receipt | None) -> Float[Array, "tokens hidden"]:
        """For each of this rank's own tokens, the sum of every rank's `y`."""
        if self.peers is not None and receipt is not None:
            y = all_to_all.send_back(self.peers, y, receipt)
        for gather in reversed(self.gathers):
            y = lax.psum_scatter(y, gather.axes, axis_index_groups=gather.groups, tiled=True)
        return y

    def run(self, compute: Callable[[Any, Array, Array], Array], tokens: Tokens, *, in_two: bool) -> Array:
        """Dispatch, compute and combine. `compute` gives this rank's part of the output for each row it receives.

        With `in_two`, each half of the tokens travels while the other is computed. The barriers mark those stages:
        without them, XLA would merge the halves' collectives, and leave nothing to run beside them.
        """
        if not in_two:
            received, receipt = self.dispatch(tokens)
            return self.combine(compute(*received), receipt)
        first, second = map(Tokens._make, zip(*(jnp.split(field, 2) for field in tokens), strict=True))
        (first, first_receipt), second = lax.optimization_barrier((self.dispatch(first), second))
        first_y, (second, second_receipt) = lax.optimization_barrier((compute(*first), self.dispatch(second)))
        first_y, second_y = lax.optimization_barrier((self.combine(first_y, first_receipt), compute(*second)))
        return jnp.concatenate([first_y, self.combine(second_y, second_receipt)])


def by_all_gather(partition: Partition) -> Exchange:
    return Exchange((Gather(axes),) if (axes := partition.axes("senders")) else ())


def by_all_to_all(partition: Partition, peers: Peers, held: int) -> Exchange:
    # The network comes first, before the gather over the experts' width has multiplied the tokens.
    gathers = [Gather(peers.axes, stride=peers.size)] if peers.size < partition.size("experts") else []
    if width := partition.axes("expert_width"):
        gathers.append(Gather(width))
    return Exchange(tuple(gathers), peers, held)


def _pack(tokens: Tokens) -> tuple[Array, Float[Array, "tokens narrow"]]:
    """The tokens as two arrays, to save collectives: the activations, and the ids, weights and any FP8 scales.

    Small integers are exact in float32. Ids are sent plus one, so that a row of zeros is unrouted.
    """
    routes = [(tokens.ids + 1).astype(jnp.float32), tokens.weights]
    if isinstance(tokens.x, Packed):
        return tokens.x.words, jnp.concatenate([*routes, tokens.x.scales], 1)
    return tokens.x, jnp.concatenate(routes, 1)


def _unpack(x: Array, routes: Array, k: int) -> Tokens:
    ids, weights, scales = jnp.split(routes, [k, 2 * k], axis=1)
    return Tokens(as_packed(x, scales) if scales.shape[1] else x, ids.astype(jnp.int32) - 1, weights)
