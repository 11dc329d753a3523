"""Whether a model fits on some GPUs, and on which layouts: the reports that `fit --json` prints."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from moe_jax.checkpoint.reading.source import SourceName
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.memory import Deployment, Estimate
from moe_jax.engine.runner.step import Bucket
from moe_jax.engine.setup import prefill_options
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.moe.exchange_choice import Load, Sent, cheapest, gathering, traffic
from moe_jax.moe.runtime import plan_chunks
from moe_jax.sharding import Dim, Layout
from moe_jax.sizing.compiled import largest_steps, lower_for, read_compiled
from moe_jax.sizing.estimate import (
    as_served,
    can_serve,
    concurrent_requests,
    decode_bound,
    estimate_on,
    max_cache_tokens,
    plan_deployment,
)
from moe_jax.sizing.gpus import Gpu, check_gpu_count, on_machines
from moe_jax.sizing.training import Training, estimate_training, lower_training

logger = logging.getLogger(__name__)

REQUEST_TOKENS = 8192  # A request's length, unless one is given.
MOST_GPUS_TRIED, _GPUS_AT_A_TIME = 256, 8

type Report = dict[str, Any]


def report_serving(
    model: SourceName,
    options: Mapping[str, Any],
    gpu: Gpu,
    request_tokens: int | None = None,
    num_gpus: int | None = None,
    *,
    compile: bool = False,
) -> Report:
    """Each GPU's memory and traffic when serving with `LLM`'s options, and whether a request of that length `fits`.

    With no layout, it is the report of the best one, and `layouts` ranks all that fit. With split prefill, it is the
    decode instance's, and `instances` has them all. `compile` adds the compiler's figures.
    """
    deployment = plan_deployment(model, options, EngineConfig())
    length = _request_tokens(request_tokens, deployment)

    def report(found: Estimate) -> Report:
        estimated = _layout_report(found, gpu, length)
        if compile:
            _add_compiled(estimated, found.deployment, gpu)
        return estimated

    if deployment.engine.disaggregation:
        instances = {"decode": deployment}
        for number, own in enumerate(prefill_options(options, deployment.engine)):
            instances[f"prefill {number}"] = plan_deployment(model, own, EngineConfig())
        if num_gpus not in (None, gpus := sum(one.runtime.layout.num_devices for one in instances.values())):
            raise MoEJaxError(f"The {len(instances)} instances have {gpus} GPUs in all, not --num-gpus {num_gpus}.")
        reports = [{"instance": name} | report(as_served(one, gpu)) for name, one in instances.items()]
        return reports[0] | {"fits": all(one["fits"] for one in reports), "instances": reports}
    if "layout" in options:
        layout = deployment.runtime.layout
        if num_gpus not in (None, count := layout.num_devices):
            raise MoEJaxError(f"Layout {layout} has {count} GPUs, not --num-gpus {num_gpus}. Give only one.")
        return report(as_served(deployment, gpu))
    if not (ranked := _rank_layouts(deployment, gpu, length, num_gpus)):
        whole = _estimate_whole(deployment, gpu)
        sizes = {"parameters": sum(whole.parameters.values()), "weight_bytes": sum(whole.weight_bytes.values())}
        return sizes | {"weight_bytes_per_device": None, "request_tokens": length, "fits": False, "layouts": []}
    best = report(ranked[0])
    return best | {"layouts": [best, *(_layout_report(found, gpu, length) for found in ranked[1:])]}


def report_training(training: Training, gpu: Gpu, *, compile: bool = False) -> Report:
    """Each GPU's memory in a training step, and whether it `fits`. With `compile`, the compiler's total decides."""
    layout, lora = on_machines(training.deployment.runtime.layout, gpu), training.deployment.lora
    training = training._replace(deployment=training.deployment.with_layout(layout))
    found = estimate_training(training)
    report = {
        "layout": str(layout),
        "num_gpus": layout.num_devices,
        "gpu": gpu.name,
        "lora_rank": lora["rank"] if lora else 0,
        "tokens_per_rank": training.tokens_per_rank,
        "weight_bytes_per_device": found.weights,
        "optimizer_bytes_per_device": found.optimizer,
        "gradient_bytes_per_device": found.gradients,
        "activation_bytes_per_device": found.activations,
        "total_bytes_per_device": sum(found),
        "budget_bytes_per_device": gpu.budget,
        "fits": sum(found) <= gpu.budget,
    }
    if compile:
        logger.info("Compiling the training step, which can take half an hour for a large model")
        compiled = read_compiled(lambda: lower_training(training, gpu), layout, gpu)
        report |= {"compiled": compiled, "fits": compiled["total_bytes"] <= gpu.budget}
    return report


def _request_tokens(given: int | None, deployment: Deployment) -> int:
    context = deployment.config.max_positions
    if given is None:
        return min(REQUEST_TOKENS, deployment.engine.max_seq_len or context, context)
    check_count("--request-tokens", given)
    if given > context:
        raise MoEJaxError(f"--request-tokens {given} is more than the model's context of {context}.")
    return given


def _layout_report(found: Estimate, gpu: Gpu, length: int) -> Report:
    deployment = found.deployment
    return {
        "layout": str(deployment.runtime.layout),
        "num_gpus": deployment.runtime.layout.num_devices,
        "gpu": gpu.name,
        "ranks_per_machine": deployment.runtime.layout.ranks_per_machine,
        "num_slots": deployment.slots_per_rank * deployment.runtime.layout.ep,
        "format": deployment.format or deployment.runtime.param_dtype.name,
        "parameters": sum(found.parameters.values()),
        "active_parameters": found.active_parameters,
        "weight_bytes_per_device": sum(found.weight_bytes.values()),
        "cache_bytes_per_device": found.cache_bytes + found.slot_bytes,
        "temporary_bytes_per_device": found.temporary_bytes,
        "total_bytes_per_device": found.total_bytes,
        "budget_bytes_per_device": gpu.budget,
        "fits": can_serve(found, gpu, length),
        "cache_tokens": deployment.engine.kv_cache.max_tokens,
        "max_cache_tokens": max_cache_tokens(found, gpu),
        "request_tokens": length,
        "longest_request": found.longest_request,
        "concurrent_requests": concurrent_requests(found, gpu, length),
        "tokens_per_second_upper_bound": round(decode_bound(found, gpu, length)),
        "steps": {name: _step_report(found, bucket) for name, bucket in largest_steps(deployment).items()},
    }


def _step_report(found: Estimate, bucket: Bucket) -> Report:
    traffic = step_traffic(found, bucket.tokens, bucket.sequences)
    return {
        "tokens": bucket.tokens,
        "exchange": traffic.exchange,
        "bytes_sent": {name: round(sent.network + sent.nvlink) for name, sent in traffic.collectives.items()},
        "network_bytes": round(traffic.total.network),
        "nvlink_bytes": round(traffic.total.nvlink),
    }


def _add_compiled(report: Report, deployment: Deployment, gpu: Gpu) -> None:
    for name, bucket in largest_steps(deployment).items():
        logger.info("Compiling the %s step of %s, which can take minutes", name, report["layout"])
        lower = functools.partial(lower_for, deployment, gpu, bucket)
        report["steps"][name]["compiled"] = read_compiled(lower, deployment.runtime.layout, gpu)
    steps_fit = all(step["compiled"]["total_bytes"] <= gpu.budget for step in report["steps"].values())
    if deployment.engine.uses_draft_layer:  # Only the estimate counts the draft layer's weights.
        steps_fit = steps_fit and report["fits"]
    report["fits"] = steps_fit and report["request_tokens"] <= report["longest_request"]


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


def _rank_layouts(deployment: Deployment, gpu: Gpu, length: int, num_gpus: int | None) -> list[Estimate]:
    """The layouts that fit, most requests first. By default, on the fewest of 1, 2, 4, 8, 16, 24, ... 256 GPUs."""
    if num_gpus is not None:
        check_count("--num-gpus", num_gpus)
        check_gpu_count(num_gpus)
    weights = sum(_estimate_whole(deployment, gpu).weight_bytes.values())
    for count in [num_gpus] if num_gpus else [1, 2, 4, *range(_GPUS_AT_A_TIME, MOST_GPUS_TRIED + 1, _GPUS_AT_A_TIME)]:
        if count * gpu.budget < weights:
            continue
        fitting = [one for one in _estimates(deployment, gpu, count) if can_serve(one, gpu, length)]
        if fitting:
            return _ranked(fitting, gpu, length)
    return []


def _estimate_whole(deployment: Deployment, gpu: Gpu) -> Estimate:
    """The estimate with no replicas. For a deployment on one device, that is the size of the whole model."""
    return estimate_on(deployment._replace(num_slots=None), gpu)


def _ranked(fitting: list[Estimate], gpu: Gpu, length: int) -> list[Estimate]:
    """The estimates, most requests first. Within a tenth of the best, the least traffic wins: network, then NVLink."""
    close = 0.9 * max(concurrent_requests(one, gpu, length) for one in fitting)

    def key(one: Estimate) -> tuple[float, ...]:
        return -min(concurrent_requests(one, gpu, length), close), *step_traffic(one, 1, 1).total

    return sorted(fitting, key=key)


def _estimates(deployment: Deployment, gpu: Gpu, count: int) -> Iterator[Estimate]:
    """One for each layout of `count` GPUs. TP communicates in every layer, so it stays within a machine."""
    for tp, ep in itertools.product(range(1, min(gpu.per_machine, _GPUS_AT_A_TIME) + 1), range(1, count + 1)):
        if count % (ep * tp) == 0:
            for attention_dp in (True, False) if ep * tp > 1 else (True,):
                layout = Layout(dp=count // (ep * tp), ep=ep, tp=tp, attention_dp=attention_dp)
                with contextlib.suppress(MoEJaxError):  # A layout that this model cannot be cut into.
                    yield as_served(deployment.with_layout(layout), gpu)
