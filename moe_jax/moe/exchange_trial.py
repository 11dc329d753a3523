"""A first-use check of the ragged all-to-all, which XLA cannot run between GPUs that lack peer access."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from moe_jax.kernels.trust import departure, outside_the_trace
from moe_jax.moe import all_to_all
from moe_jax.moe.all_to_all import Peers
from moe_jax.sharding import Partition

logger = logging.getLogger(__name__)

# The engine's steps of every size share one communicator, so the check's sizes grow and shrink too.
_TOKENS = (8, 256, 8)
_WIDTH = 128


@functools.cache
def ragged_works(partition: Partition, peers: Peers) -> bool:
    """Whether the ragged all-to-all gives right results here. Every host must call this, and all get one answer."""
    if partition.device not in jax.local_devices():
        return True  # A program compiled for absent GPUs is never run.

    def count_wrong(tokens: int) -> Array:
        locally = functools.partial(_count_wrong, partition, peers, tokens)
        return jax.jit(partition.per_rank(locally, (), partition.spec()))()

    def check() -> str | None:
        expected = [np.int32(0)] * len(_TOKENS)
        return departure(lambda: [count_wrong(tokens) for tokens in _TOKENS], expected, np.dtype("float32"))

    if fault := outside_the_trace(check, partition.spans_hosts):
        logger.warning(
            "The ragged all-to-all failed its check on these GPUs (%s), as it does where they lack peer access. "
            "exchange='auto' gathers instead, and 'all_to_all' sends padded blocks.",
            fault,
        )
    return fault is None


def _count_wrong(partition: Partition, peers: Peers, tokens: int) -> Array:
    """The number of wrong values after a round trip in which each rank multiplies what it receives by `rank + 1`."""
    rank, row = lax.axis_index(peers.axes), jnp.arange(tokens)
    x = ((row[:, None] + jnp.arange(_WIDTH) + rank) % 251).astype(jnp.float32)
    first = rank - rank % peers.size
    owners = first + jnp.stack([row * (rank + 1), row * (rank + 1) + 1], 1) % peers.size
    owners = jnp.where(row[:, None] % 3 > jnp.arange(2), owners, -1)
    rows, _, receipt = all_to_all.send(peers, x, jnp.zeros((tokens, 2)), owners)
    sums = all_to_all.send_back(peers, rows * (rank + 1), receipt)
    wrong = (sums != x * (owners + 1).sum(1, keepdims=True)).sum(dtype=jnp.int32)
    return lax.psum(wrong, partition.axes("tokens"))
