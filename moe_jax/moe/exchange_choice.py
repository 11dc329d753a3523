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
from moe_jax.moe.exchange import BufferSizes, Exchange, Gather, Peers, Runs, move, send, send_back
from moe_jax.moe.runtime import Runtime
from moe_jax.quant.quantize import fp8_bytes
from moe_jax.sharding import Partition

logger = logging.getLogger(__name__)

# XLA's ragged all-to-all has a barrier with room for this many ranks, and crashes with more.
_MAX_PEERS = 32

# Machines of H100s, with a 400 Gb/s link for each GPU. Only the ratios matter, and newer machines' are much the same.
_NETWORK_BYTES_PER_SECOND = 50e9
_NVLINK_BYTES_PER_SECOND = 370e9
MEMORY_BYTES_PER_SECOND = 3e12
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

    @property
    def route_bytes(self) -> int:
        return 8 * self.top_k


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


def gathers_traffic(exchange: str, partition: Partition, load: Load) -> list[tuple[str, Sent]]:
    """The all-gathers and reduce-scatters of an `allgather` or an `all_to_all`, with a name for each."""
    gathers, peers = [(partition.size("senders"), partition.ranks_per_machine("senders"))], count_peers(partition)
    if exchange == "all_to_all":
        gathers = [
            (partition.size("experts") // peers, partition.ranks_per_machine("experts") // peers),
            (partition.size("expert_width"), partition.ranks_per_machine("expert_width")),
        ]
    collectives, tokens, token_bytes = [], load.tokens, load.token_bytes + load.route_bytes
    for ranks, per_machine in gathers:
        if ranks > 1:
            collectives += [
                ("all-gather of tokens", gathering(tokens * token_bytes, ranks, per_machine)),
                ("reduce-scatter of results", gathering(tokens * load.row_bytes, ranks, per_machine)),
            ]
        tokens *= ranks
    return collectives


def traffic(exchange: str, partition: Partition, load: Load) -> list[tuple[str, Sent]]:
    """Each collective of an `allgather` or an `all_to_all`, with a name for it."""
    collectives = gathers_traffic(exchange, partition, load)
    if exchange == "all_to_all":
        ep, peers = partition.size("experts"), count_peers(partition)
        # The share of all tokens that have an expert on any one rank.
        share = 1 - math.comb(load.slots - load.slots // ep, load.top_k) / math.comb(load.slots, load.top_k)
        offered = (peers - 1) * load.tokens * partition.size("senders") // peers
        collectives += [
            ("all-to-all of routes", Sent(0, offered * load.route_bytes)),
            ("all-to-all of tokens", Sent(0, offered * share * load.token_bytes)),
            ("all-to-all of results", Sent(0, offered * share * load.row_bytes)),
        ]
    return collectives


def seconds_to_send(collectives: list[tuple[str, Sent]]) -> float:
    """Each collective's latency, plus its bytes over each link's bandwidth."""
    total = 0.0
    for _, sent in collectives:
        total += _NETWORK_LATENCY if sent.network else _NVLINK_LATENCY
        total += sent.network / _NETWORK_BYTES_PER_SECOND + sent.nvlink / _NVLINK_BYTES_PER_SECOND
    return total


def seconds(exchange: str, partition: Partition, load: Load) -> float:
    """The estimated time of an exchange."""
    total = seconds_to_send(traffic(exchange, partition, load))
    if exchange == "all_to_all":
        peers = count_peers(partition)
        send_buffer = load.tokens * partition.size("senders") // peers * min(load.top_k, peers) * load.row_bytes
        total += _SORTING_LATENCY + 3 * send_buffer / MEMORY_BYTES_PER_SECOND  # Sorting, packing and summing.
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
    count = count_peers(partition)
    gathered = load.tokens * partition.size("senders") // count
    peers = find_peers(runtime, load, CheckSize(gathered, -(-load.row_bytes // 4), copies=min(load.top_k, count)))
    if peers is None:
        return build("allgather", runtime, load)
    return Exchange(gathers_before(peers, runtime), peers, load.slots // runtime.layout.ep, fp8)


def gathers_before(peers: Peers, runtime: Runtime) -> tuple[Gather, ...]:
    """The all-gathers that bring tokens to every group of peers."""
    # The network comes first, before the gather over the experts' width has multiplied the tokens.
    gathers = [Gather(peers.axes, stride=peers.size)] if peers.size < runtime.layout.ep else []
    if width := runtime.partition.axes("expert_width"):
        gathers.append(Gather(width))
    return tuple(gathers)


class CheckSize(NamedTuple):
    """What a rank sends in one check: rows of `width` float32 values.

    Attributes:
        copies: Each row goes to as many as this many peers, as in an `all_to_all`.
        runs: If it is given, each peer gets this many runs of rows instead, as in a `balanced` exchange.
    """

    tokens: int
    width: int
    copies: int = 1
    runs: int | None = None


def find_peers(runtime: Runtime, load: Load, size: CheckSize) -> Peers | None:
    """The peers of an all-to-all with buffers of this size. None if the ragged one fails, and `auto` may avoid it."""
    partition, kernel = runtime.partition, permute.choose(runtime.kernels, jnp.float32)
    peers = Peers(partition.axes("experts"), count_peers(partition), not runtime.kernels.on_cpu, kernel)
    if peers.ragged and not ragged_works(partition, peers, load, size):
        return None if runtime.exchange == "auto" else peers._replace(ragged=False)
    return peers


_SMALL_CHECK = CheckSize(8, 128, 2)
# For each group of peers, the sizes that have been checked, and whether each passed.
_checked: dict[tuple[Partition, Peers], dict[CheckSize, bool]] = {}


def ragged_works(partition: Partition, peers: Peers, load: Load, size: CheckSize) -> bool:
    """Whether the ragged all-to-all gives right results here, with buffers of the size that this load needs.

    Every host must call this, and all get one answer. After one failure, no new size is tried or allowed.
    """
    if partition.device not in jax.local_devices():
        return True  # A program compiled for absent GPUs is never run.
    passed = _checked.setdefault((partition, peers), {})
    if size not in passed and all(passed.values()):
        fault = outside_the_trace(functools.partial(_check, partition, peers, size), partition.spans_hosts)
        passed[size] = fault is None
        if fault:
            logger.warning(
                "The ragged all-to-all failed its check on these GPUs with %d tokens on each (%s), as it does where "
                "they lack peer access. exchange='auto' gathers instead, and 'all_to_all' and 'balanced' send padded "
                "blocks.",
                *(load.tokens, fault),
            )
    return passed.get(size, False)


def _check(partition: Partition, peers: Peers, size: CheckSize) -> str | None:
    """An engine's steps of every size share one communicator, so a large program takes turns with a small one."""
    turns = [_counter(partition, peers, one) for one in (size, _SMALL_CHECK, size)]
    return departure(lambda: [int(count()) for count in turns], [np.int32(0)] * len(turns), np.dtype("float32"))


@functools.lru_cache(maxsize=2)  # The small program, and the latest large one.
def _counter(partition: Partition, peers: Peers, size: CheckSize) -> Callable[[], Array]:
    count = _count_wrong if size.runs is None else _count_wrong_in_runs
    return jax.jit(partition.per_rank(functools.partial(count, partition, peers, size), (), partition.spec()))


def _count_wrong(partition: Partition, peers: Peers, size: CheckSize) -> Array:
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


def _count_wrong_in_runs(partition: Partition, peers: Peers, size: CheckSize) -> Array:
    """The number of wrong rows after every rank has sent each peer runs that are empty, half full and full."""
    assert size.runs
    rank, peer, run = lax.axis_index(peers.axes) % peers.size, jnp.arange(peers.size)[:, None], jnp.arange(size.runs)
    room = -(-size.tokens // (peers.size * size.runs))
    offset, rows = jnp.arange(room), peers.size * size.runs * room
    here, there = ((owner * size.runs + run) * room for owner in (peer, jnp.full_like(peer, rank)))
    runs = Runs(here, (rank + peer + run) % 3 * room // 2, there)  # Both ends of a run have the same.

    def values(sender: Array, starts: Array) -> Array:
        return ((((starts + sender)[:, :, None] + offset)[..., None] + jnp.arange(size.width)) % 251).astype(
            jnp.float32
        )

    got = move(peers, BufferSizes(rows, rows, size.runs * room), values(rank, here).reshape(rows, -1), runs, runs)
    differs = (got.reshape(*here.shape, room, -1) != values(peer, there)).any(-1)
    return lax.psum((differs & (offset < runs.size[:, :, None])).sum(dtype=jnp.int32), partition.axes("tokens"))
