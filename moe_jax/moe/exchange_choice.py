"""Choosing a step's exchange, all-gather or all-to-all: by the user's option, else by tuning, else by a cost model."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from moe_jax.kernels import permute, tuned
from moe_jax.kernels.trust import departure, outside_the_trace
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.exchange import Exchange, Gather, Peers, send, send_back
from moe_jax.moe.runtime import Runtime
from moe_jax.quant.quantize import fp8_bytes
from moe_jax.sharding import Partition

logger = logging.getLogger(__name__)

# XLA's ragged all-to-all has a barrier with room for this many ranks, and crashes with more.
_MAX_PEERS = 32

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
        row_bytes = config.routed_size * jnp.dtype(dtype).itemsize
        token_bytes = row_bytes if activations is None else fp8_bytes(config.routed_size)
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
    """How many ranks join one all-to-all: a machine's EP ranks, or their largest divisor up to `_MAX_PEERS`."""
    together = partition.ranks_per_machine("experts")
    return max(count for count in range(1, _MAX_PEERS + 1) if together % count == 0)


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
        # The share of all tokens that have an expert on any one rank.
        share = 1 - math.comb(load.slots - load.slots // ep, load.top_k) / math.comb(load.slots, load.top_k)
        rows = (peers - 1) * tokens * share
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


def candidates(runtime: Runtime) -> tuple[str, ...]:
    """The exchanges that this runtime may use. An all-to-all needs ranks on one machine with different tokens."""
    if not runtime.layout.attention_dp or runtime.any_derivative or runtime.exchange == "allgather":
        return ("allgather",)
    if count_peers(runtime.partition) == 1:
        return ("allgather",)
    return ("allgather", "all_to_all") if runtime.exchange == "auto" else ("all_to_all",)


def cheapest(runtime: Runtime, load: Load) -> str:
    return min(candidates(runtime), key=lambda name: seconds(name, runtime.partition, load))


def tuning_key(runtime: Runtime, load: Load) -> dict[str, Any]:
    """The key of a tuned exchange. Token counts are rounded down to a power of two."""
    partition = runtime.partition
    return load._replace(tokens=1 << load.tokens.bit_length() - 1)._asdict() | {
        "device": partition.device.device_kind,
        "layout": str(runtime.layout),
        "ranks_per_machine": partition.ranks_per_machine("senders"),
    }


def find_tuned(runtime: Runtime, load: Load) -> str | None:
    found = tuned.find(tuning_key(runtime, load), runtime.partition.spans_hosts)
    return found["exchange"] if found else None


def store_tuned(runtime: Runtime, load: Load, name: str) -> None:
    tuned.store(tuning_key(runtime, load), {"exchange": name}, runtime.partition.spans_hosts)


def choose(runtime: Runtime, load: Load) -> Exchange:
    first, *others = candidates(runtime)
    return build((find_tuned(runtime, load) or cheapest(runtime, load)) if others else first, runtime, load)


def build(name: str, runtime: Runtime, load: Load) -> Exchange:
    """The named exchange. With no ragged all-to-all (a CPU, or a failed check) it pads; but `auto` on GPUs gathers."""
    partition, fp8 = runtime.partition, runtime.activations is not None
    if name == "allgather":
        return Exchange((Gather(axes),) if (axes := partition.axes("senders")) else (), fp8=fp8)
    kernel = permute.choose(runtime.kernels, jnp.float32)
    peers = Peers(partition.axes("experts"), count_peers(partition), not runtime.kernels.on_cpu, kernel)
    if peers.ragged and not ragged_works(partition, peers, load):
        if runtime.exchange == "auto":
            return build("allgather", runtime, load)
        peers = peers._replace(ragged=False)
    # The network comes first, before the gather over the experts' width has multiplied the tokens.
    gathers = [Gather(peers.axes, stride=peers.size)] if peers.size < partition.size("experts") else []
    if width := partition.axes("expert_width"):
        gathers.append(Gather(width))
    return Exchange(tuple(gathers), peers, load.slots // runtime.layout.ep, fp8)


class _CheckSize(NamedTuple):
    """What a rank sends in one check: rows of `width` float32 values, each to as many as `copies` peers."""

    tokens: int
    width: int
    copies: int


_SMALL_CHECK = _CheckSize(8, 128, 2)
# For each group of peers, the sizes that have been checked, and whether each passed.
_checked: dict[tuple[Partition, Peers], dict[_CheckSize, bool]] = {}


def ragged_works(partition: Partition, peers: Peers, load: Load) -> bool:
    """Whether the ragged all-to-all gives right results here, with buffers as large as this load's.

    Every host must call this, and all get one answer. After one failure, no new size is tried or allowed.
    """
    if partition.device not in jax.local_devices():
        return True  # A program compiled for absent GPUs is never run.
    gathered = load.tokens * partition.size("senders") // peers.size
    size = _CheckSize(gathered, -(-load.row_bytes // 4), min(load.top_k, peers.size))
    passed = _checked.setdefault((partition, peers), {})
    if size not in passed and all(passed.values()):
        fault = outside_the_trace(functools.partial(_check, partition, peers, size), partition.spans_hosts)
        passed[size] = fault is None
        if fault:
            logger.warning(
                "The ragged all-to-all failed its check on these GPUs with %d tokens on each (%s), as it does where "
                "they lack peer access. exchange='auto' gathers instead, and 'all_to_all' sends padded blocks.",
                *(load.tokens, fault),
            )
    return passed.get(size, False)


def _check(partition: Partition, peers: Peers, size: _CheckSize) -> str | None:
    """An engine's steps of every size share one communicator, so a large program takes turns with a small one."""
    turns = [_counter(partition, peers, one) for one in (size, _SMALL_CHECK, size)]
    return departure(lambda: [int(count()) for count in turns], [np.int32(0)] * len(turns), np.dtype("float32"))


@functools.lru_cache(maxsize=2)  # The small program, and the latest large one.
def _counter(partition: Partition, peers: Peers, size: _CheckSize) -> Callable[[], Array]:
    return jax.jit(partition.per_rank(functools.partial(_count_wrong, partition, peers, size), (), partition.spec()))


def _count_wrong(partition: Partition, peers: Peers, size: _CheckSize) -> Array:
    """The number of wrong rows after a round trip in which each rank multiplies what it receives by `rank + 1`."""
    rank, row, copy = lax.axis_index(peers.axes), jnp.arange(size.tokens)[:, None], jnp.arange(size.copies)
    x = ((row + jnp.arange(size.width) + rank) % 251).astype(jnp.float32)
    first = rank - rank % peers.size
    owners = first + (row * (rank + 1) + copy) % peers.size
    owners = jnp.where((row + rank) % (size.copies + 1) > copy, owners, -1)  # Rows go to no peer, to one, and so on.
    rows, _, receipt = send(peers, x, jnp.zeros((size.tokens, 2)), owners)
    sums = send_back(peers, rows * (rank + 1), receipt)
    wrong = (sums != x * (owners + 1).sum(1, keepdims=True)).any(1).sum(dtype=jnp.int32)
    return lax.psum(wrong, partition.axes("tokens"))
