"""The cost model of dispatch and combine: bytes sent and time taken, under uniform routing. It needs no device."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax.moe.config import MoEConfig
from moe_jax.quant.activations import fp8_bytes
from moe_jax.sharding import Partition

# XLA's ragged all-to-all has a barrier with room for this many ranks, and crashes with more.
MAX_PEERS = 32

# Machines of H100s, with a 400 Gb/s link for each GPU. Only the ratios matter, and newer machines' are much the same.
_NETWORK_BYTES_PER_SECOND = 50e9
_NVLINK_BYTES_PER_SECOND = 370e9
_MEMORY_BYTES_PER_SECOND = 3e12
_NETWORK_LATENCY = 30e-6
_NVLINK_LATENCY = 15e-6
_SORTING_LATENCY = 30e-6  # The dozen small kernels that sort tokens by rank.


class Load(NamedTuple):
    """The size of one exchange: a chunk of `tokens` on each rank, routed among `slots` expert slots in all.

    A token travels as `token_bytes`, and its result as `row_bytes`.
    """

    tokens: int
    row_bytes: int
    top_k: int
    slots: int
    token_bytes: int

    @classmethod
    def of(cls, config: MoEConfig, tokens: int, slots: int, dtype: DTypeLike, activations: str | None) -> "Load":
        row_bytes = config.hidden_size * jnp.dtype(dtype).itemsize
        token_bytes = row_bytes if activations is None else fp8_bytes(config.hidden_size)
        return cls(tokens, row_bytes, config.top_k, slots, token_bytes)


class Sent(NamedTuple):
    """The bytes that one GPU sends in one collective."""

    network: float
    nvlink: float


def gathering(shard_bytes: float, ranks: int, per_machine: int) -> Sent:
    """The bytes of an all-gather or a reduce-scatter. Each shard crosses the network once to each other machine."""
    machines = ranks // per_machine
    return Sent((machines - 1) * shard_bytes, (ranks - machines) * shard_bytes)


def count_peers(partition: Partition) -> int:
    """How many ranks join one all-to-all: a machine's EP ranks, or their largest divisor up to `MAX_PEERS`."""
    together = partition.ranks_per_machine("experts")
    return max(count for count in range(1, MAX_PEERS + 1) if together % count == 0)


def share_needed(load: Load, ranks: int) -> float:
    """The share of all tokens that have an expert on any one rank."""
    return 1 - math.comb(load.slots - load.slots // ranks, load.top_k) / math.comb(load.slots, load.top_k)


def traffic(exchange: str, partition: Partition, load: Load) -> list[tuple[str, Sent]]:
    """Each collective of an `allgather` or an `all_to_all`, with a name for it."""
    ep, peers, route_bytes = partition.size("experts"), count_peers(partition), 8 * load.top_k
    gathers = [(partition.size("senders"), partition.ranks_per_machine("senders"))]
    if exchange == "all_to_all":
        gathers = [
            (ep // peers, partition.ranks_per_machine("experts") // peers),
            (partition.size("expert_width"), partition.ranks_per_machine("expert_width")),
        ]
    collectives, tokens = [], load.tokens
    for ranks, per_machine in gathers:
        if ranks > 1:
            collectives += [
                ("all-gather of tokens", gathering(tokens * (load.token_bytes + route_bytes), ranks, per_machine)),
                ("reduce-scatter of results", gathering(tokens * load.row_bytes, ranks, per_machine)),
            ]
        tokens *= ranks
    if exchange == "all_to_all":
        rows = (peers - 1) * tokens * share_needed(load, ep)
        collectives += [
            ("all-to-all of routes", Sent(0, (peers - 1) * tokens * route_bytes)),
            ("all-to-all of tokens", Sent(0, rows * load.token_bytes)),
            ("all-to-all of results", Sent(0, rows * load.row_bytes)),
        ]
    return collectives


def seconds(exchange: str, partition: Partition, load: Load) -> float:
    """The estimated time of an exchange: each collective's latency, plus its bytes over each link's bandwidth."""
    total = 0.0
    for _, sent in traffic(exchange, partition, load):
        total += _NETWORK_LATENCY if sent.network else _NVLINK_LATENCY
        total += sent.network / _NETWORK_BYTES_PER_SECOND + sent.nvlink / _NVLINK_BYTES_PER_SECOND
    if exchange == "all_to_all":
        peers = count_peers(partition)
        send_buffer = load.tokens * partition.size("senders") // peers * min(load.top_k, peers) * load.row_bytes
        total += _SORTING_LATENCY + 3 * send_buffer / _MEMORY_BYTES_PER_SECOND  # Sorting, packing and summing.
    return total
