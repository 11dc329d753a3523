"""Ranking the layouts that a model fits on."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from moe_jax.engine.memory import Deployment, Estimate
from moe_jax.errors import MoEJaxError
from moe_jax.moe.exchange_choice import Load, Sent, cheapest, gathering, traffic
from moe_jax.moe.runtime import plan_chunks
from moe_jax.sharding import Dim, Layout
from moe_jax.sizing.estimate import as_served, can_serve, concurrent_requests, estimate_on
from moe_jax.sizing.gpus import MAX_GPUS, Gpu


class Traffic(NamedTuple):
    """The exchange that a step uses, and the bytes that one GPU sends in each kind of collective."""

    exchange: str
    collectives: dict[str, Sent]

    @property
    def total(self) -> Sent:
        sent = self.collectives.values()
        return Sent(sum(one.network for one in sent), sum(one.nvlink for one in sent))


def step_traffic(estimate: Estimate, tokens: int, sequences: int) -> Traffic:
    """The traffic of a step with `tokens` from `sequences` on each rank that holds tokens of its own."""
    deployment = estimate.deployment
    config, runtime, partition = deployment.config, deployment.runtime, deployment.runtime.partition
    row_bytes, chunks = config.hidden_size * deployment.value_bytes, plan_chunks(tokens, runtime)
    slots = deployment.slots_per_rank * runtime.layout.ep
    assert runtime.dtype is not None
    load = Load.of(config.moe, chunks.tokens, slots, runtime.dtype, runtime.activations)
    exchange, collectives = cheapest(runtime, load), dict[str, Sent]()

    def add(name: str, times: int, sent: Sent) -> None:
        before = collectives.get(name, Sent(0, 0))
        if times and any(sent):
            collectives[name] = Sent(before.network + times * sent.network, before.nvlink + times * sent.nvlink)

    def over(dim: Dim, whole_bytes: float) -> Sent:
        return gathering(whole_bytes / partition.size(dim), partition.size(dim), partition.ranks_per_machine(dim))

    for name, sent in traffic(exchange, partition, load):
        add(name, len(config.moe_layer_ids) * chunks.rounds * chunks.together, sent)
    # After the embedding, and after each half of each block. Each is a reduce-scatter and then an all-gather.
    add("all-reduce of activations", 2 * (1 + 2 * config.num_layers), over("dense", tokens * row_bytes))
    add("all-gather of logits", 1, over("dense", sequences * config.vocab_size * 4))
    add("all-gather of weights", 1, over("stored", runtime.layout.fsdp * sum(estimate.weight_bytes.values())))
    return Traffic(exchange, collectives)


_GPUS_AT_A_TIME = 8


def rank_layouts(deployment: Deployment, gpu: Gpu, length: int, num_gpus: int | None) -> list[Estimate]:
    """The layouts that fit, most requests first. By default, on the fewest of 1, 2, 4, 8, 16, 24, ... 256 GPUs."""
    weights = sum(estimate_whole(deployment, gpu).weight_bytes.values())
    for count in [num_gpus] if num_gpus else [1, 2, 4, *range(_GPUS_AT_A_TIME, MAX_GPUS // 4 + 1, _GPUS_AT_A_TIME)]:
        if count * gpu.budget < weights:
            continue
        fitting = [one for one in _estimates(deployment, gpu, count) if can_serve(one, gpu, length)]
        if fitting:
            return _ranked(fitting, gpu, length)
    return []


def estimate_whole(deployment: Deployment, gpu: Gpu) -> Estimate:
    """The estimate with no replicas. For a deployment on one device, that is the size of the whole model."""
    return estimate_on(deployment._replace(num_slots=None), gpu)


def _ranked(fitting: list[Estimate], gpu: Gpu, length: int) -> list[Estimate]:
    """The estimates, most requests first. Within a tenth of the best, the least traffic wins: network, then NVLink."""
    close = 0.9 * max(concurrent_requests(one, gpu, length) for one in fitting)

    def key(one: Estimate) -> tuple[float, ...]:
        return -min(concurrent_requests(one, gpu, length), close), *step_traffic(one, 1, 1).total

    return sorted(fitting, key=key)


def _estimates(deployment: Deployment, gpu: Gpu, count: int) -> Iterator[Estimate]:
    for layout in _layouts(count, gpu.per_machine):
        with contextlib.suppress(MoEJaxError):  # A layout that this model cannot be cut into.
            yield as_served(deployment.with_layout(layout), gpu)


def _layouts(count: int, per_machine: int) -> Iterator[Layout]:
    """The layouts of `count` GPUs to try. TP communicates in every layer, so it stays within a machine."""
    for tp in range(1, min(per_machine, _GPUS_AT_A_TIME) + 1):
        for ep in range(1, count // tp + 1):
            if count % (ep * tp) == 0:
                for attention_dp in (True, False) if ep * tp > 1 else (True,):
                    yield Layout(dp=count // (ep * tp), ep=ep, tp=tp, attention_dp=attention_dp)
