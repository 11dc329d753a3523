"""Choosing a step's dispatch, all-gather or all-to-all: by the user's option, else by tuning, else by a cost model."""

from typing import Any

import jax.numpy as jnp

from moe_jax.kernels import permute, tuned
from moe_jax.moe.all_to_all import Peers
from moe_jax.moe.exchange import Exchange, by_all_gather, by_all_to_all
from moe_jax.moe.exchange_costs import Load, count_peers, seconds
from moe_jax.moe.exchange_trial import ragged_works
from moe_jax.moe.runtime import Runtime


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
    return _route(name, runtime, load)._replace(fp8=runtime.activations is not None)


def _route(name: str, runtime: Runtime, load: Load) -> Exchange:
    """The named exchange. With no ragged all-to-all (a CPU, or a failed check) it pads; but `auto` on GPUs gathers."""
    partition = runtime.partition
    if name == "allgather":
        return by_all_gather(partition)
    kernel = permute.choose(runtime.kernels, jnp.float32)
    peers = Peers(partition.axes("experts"), count_peers(partition), not runtime.kernels.on_cpu, kernel)
    if peers.ragged and not ragged_works(partition, peers):
        if runtime.exchange == "auto":
            return by_all_gather(partition)
        peers = peers._replace(ragged=False)
    return by_all_to_all(partition, peers, held=load.slots // runtime.layout.ep)
