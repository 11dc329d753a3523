"""Whether a step lends experts: by the user's option, else by tuning, else by a cost model."""

import dataclasses
import math
import statistics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from moe_jax.kernels import tuned
from moe_jax.moe import exchange_choice
from moe_jax.moe.config import MoEConfig
from moe_jax.moe.exchange import Exchange
from moe_jax.moe.exchange_choice import MEMORY_BYTES_PER_SECOND, Load, Sent, count_peers
from moe_jax.moe.lending import Lending
from moe_jax.moe.runtime import Chunks, Runtime, plan_chunks

BALANCED = "balanced"
# What the best kernels reach on an H100 in a large step, with the copying of rows around the matmuls.
FLOPS_PER_SECOND = 470e12
_PLANNING_LATENCY = 60e-6  # The sort, and the plan's two dozen small kernels.
# How far experts' popularity differs: the variance of their chances of being chosen, over the most that it could be.
# Granite's is 0.19 to 0.24 on three kinds of text.
TYPICAL_SKEW = 0.21
_ROWS_WORTH_LENDING = 128  # With fewer rows to a slot, a rank's time goes on reading weights, which lending adds to.


class Step(NamedTuple):
    """The size of a layer's step. Its `load` has all of a rank's tokens, before any are cut into chunks.

    Attributes:
        expert_weights: The number of weights in one expert, over all the slices of its width.
        bits: What each takes in a pool. Wider weights than the compute type are rounded to it, with lending or without.
    """

    load: Load
    experts: int
    expert_weights: int
    bits: float

    @classmethod
    def of(cls, config: MoEConfig, runtime: Runtime, tokens: int, slots: int, bits: float, dtype: DTypeLike) -> "Step":
        weights = len(config.projections) * config.routed_size * config.intermediate_size
        bits = min(bits, 8 * jnp.dtype(dtype).itemsize)
        return cls(Load.of(config, tokens, slots, dtype, runtime.activations), config.num_experts, weights, bits)

    def slice_bytes(self, runtime: Runtime) -> float:
        """The bytes of one rank's slice of an expert."""
        return self.expert_weights * self.bits / 8 / runtime.layout.tp


def with_known_machines(runtime: Runtime) -> Runtime:
    """The runtime to plan with. Absent devices are taken to be in machines of 8, unless their layout says otherwise."""
    if (layout := runtime.layout).ranks_per_machine or layout.num_devices <= jax.device_count():
        return runtime
    return dataclasses.replace(runtime, layout=dataclasses.replace(layout, ranks_per_machine=8))


def rows_for(tokens: int, runtime: Runtime, load: Load) -> int:
    """The rows that a rank needs room for, if each sends so many tokens: its share, were all to come to its machine."""
    peers, held = count_peers(runtime.partition), load.slots // runtime.layout.ep
    return tokens * runtime.partition.size("senders") // peers * min(load.top_k, peers * held)


def plan_lending_chunks(runtime: Runtime, load: Load) -> Chunks:
    """The fewest chunks, since each one borrows anew. One runs at a time, so it may have the rows of a pair of them."""
    count = -(-load.tokens // max(1, 2 * runtime.moe_max_num_tokens // rows_for(1, runtime, load)))
    return Chunks(count, 1, -(-load.tokens // count))


def chunk_rows(runtime: Runtime, load: Load) -> int:
    """The rows of a rank's receive buffer, without the padding of its tiles."""
    return rows_for(plan_lending_chunks(runtime, load).tokens, runtime, load)


def pool_bytes(runtime: Runtime, step: Step) -> int:
    """The size of a rank's pool, which has room for its own experts and for all of one lender's."""
    return round(2 * step.load.slots // runtime.layout.ep * step.slice_bytes(runtime))


def typical_imbalance(ranks: int, experts: int, top_k: int) -> float:
    """The expected load of the busiest of these ranks over the mean, if experts have `TYPICAL_SKEW` and no replicas."""
    variance = TYPICAL_SKEW * max(0, experts / top_k - 1) * (ranks - 1) / max(1, experts - 1)
    deviations = statistics.NormalDist().inv_cdf((ranks - 3 / 8) / (ranks + 1 / 4))  # Blom's estimate of a maximum.
    return 1 + deviations * math.sqrt(variance)


def traffic(runtime: Runtime, step: Step) -> list[tuple[str, Sent]]:
    """Each collective of one chunk, with a name for it. The borrowed experts are those that the busiest rank lends."""
    partition, peers = runtime.partition, count_peers(runtime.partition)
    load = step.load._replace(tokens=plan_lending_chunks(runtime, step.load).tokens)
    rows = load.tokens * runtime.layout.tp * load.top_k * (peers - 1) / peers
    loans = 1.5 * math.log2(peers)  # This fits the plans for `TYPICAL_SKEW` on 2 to 32 ranks, for any `held`.
    return [
        *exchange_choice.gathers_traffic("all_to_all", partition, load),
        ("all-gather of counts", Sent(0, (peers - 1) * peers * load.slots // runtime.layout.ep * 4)),
        *[("all-to-all of borrowed experts", Sent(0, loans * step.slice_bytes(runtime) / 3))] * 3,
        ("all-to-all of tokens", Sent(0, rows * load.token_bytes)),
        ("all-to-all of results", Sent(0, rows * load.row_bytes)),
    ]


def seconds(runtime: Runtime, step: Step) -> tuple[float, float]:
    """The estimated times of a step's exchange and experts: without lending, and with it.

    A backward pass repeats both in about the same proportion, so one estimate serves for training and for prefill.
    """
    load, partition, ep = step.load, runtime.partition, runtime.layout.ep
    reading = load.slots // ep * step.slice_bytes(runtime) / MEMORY_BYTES_PER_SECOND

    def experts(tokens: int, uneven_parts: int) -> float:
        mean = 2 * tokens * load.top_k * step.expert_weights / FLOPS_PER_SECOND
        return max(reading, mean * typical_imbalance(uneven_parts, step.experts, load.top_k))

    chunks = plan_chunks(load.tokens, runtime)
    chunk = load._replace(tokens=chunks.tokens)
    plain = exchange_choice.seconds(exchange_choice.cheapest(runtime, chunk), partition, chunk)
    plain = chunks.rounds * chunks.together * (plain + experts(chunks.tokens, ep))

    chunks = plan_lending_chunks(runtime, load)
    lending = _PLANNING_LATENCY + exchange_choice.seconds_to_send(traffic(runtime, step))
    lending += 2 * reading  # A rank copies its own experts into the pool.
    return plain, chunks.rounds * (lending + experts(chunks.tokens, ep // count_peers(partition)))


def is_a_candidate(runtime: Runtime, step: Step) -> bool:
    """Whether `auto` considers lending. Spare slots already level the ranks, and move no weights in a step."""
    load = step.load
    is_large = load.tokens * runtime.partition.size("senders") * load.top_k >= _ROWS_WORTH_LENDING * load.slots
    has_spare_slots = load.slots >= step.experts + runtime.layout.ep
    return is_large and not has_spare_slots and len(exchange_choice.candidates(runtime)) > 1


def is_estimated_to_lend(runtime: Runtime, step: Step) -> bool:
    """Whether a step lends, unless tuning has found otherwise. A rank that is alone in its machine has no lender."""
    if not is_a_candidate(runtime, step):
        return runtime.exchange == BALANCED and count_peers(runtime.partition) > 1
    plain, lending = seconds(runtime, step)
    return lending < plain


def tuning_key(runtime: Runtime, step: Step) -> dict[str, Any]:
    sizes = {"expert_weights": step.expert_weights, "bits": step.bits, "chunk": runtime.moe_max_num_tokens}
    return exchange_choice.tuning_key(runtime, step.load) | sizes


def find_tuned(runtime: Runtime, step: Step) -> bool | None:
    found = tuned.find(tuning_key(runtime, step), runtime.partition.spans_hosts)
    return found["lends"] if found else None


def store_tuned(runtime: Runtime, step: Step, lends: bool) -> None:
    tuned.store(tuning_key(runtime, step), {"lends": lends}, runtime.partition.spans_hosts)


def lends(runtime: Runtime, step: Step) -> bool:
    found = find_tuned(runtime, step) if is_a_candidate(runtime, step) else None
    return is_estimated_to_lend(runtime, step) if found is None else found


def choose(runtime: Runtime, step: Step) -> Lending | None:
    """The step's `balanced` exchange, or None if it has another."""
    if not lends(runtime, step):
        return None
    load, held = step.load, step.load.slots // runtime.layout.ep
    rows = max(chunk_rows(runtime, load), pool_bytes(runtime, step) // 3 // load.row_bytes)  # Or one projection's pool.
    check = exchange_choice.CheckSize(rows, -(-load.row_bytes // 4), runs=2 * held)
    if (peers := exchange_choice.find_peers(runtime, load, check)) is None:
        return None
    return Lending(Exchange(exchange_choice.gathers_before(peers, runtime), fp8=runtime.activations is not None), peers)
