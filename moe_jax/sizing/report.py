"""Whether a model can be served on GPUs that need not be present, on which layouts, and how fast."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from moe_jax.checkpoint.load import LoadOptions, adapter_settings, make_runtime, storage_format
from moe_jax.checkpoint.reading.source import SourceName, open_source
from moe_jax.engine.cache.plan import plan_cache, with_draft_layer
from moe_jax.engine.config import EngineConfig, KVCacheConfig, resolve
from moe_jax.engine.memory import Deployment, Estimate, estimate
from moe_jax.engine.runner.step import Bucket
from moe_jax.engine.setup import prefill_options, suited_to
from moe_jax.engine.sizes import needs_expert_cache, sized_for_gpu, with_expert_cache
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.moe import lending_choice
from moe_jax.moe.exchange_choice import Sent, cheapest, gathering, traffic
from moe_jax.moe.runtime import plan_chunks
from moe_jax.sharding import Dim, Layout
from moe_jax.sharding.layout import as_layout
from moe_jax.sizing.compiled import largest_steps, lower_for, read_compiled
from moe_jax.sizing.gpus import Gpu, check_gpu_count, on_machines

logger = logging.getLogger(__name__)

SERVING_LOAD = EngineConfig(max_batch_size=32, max_num_tokens=2048, kv_cache=KVCacheConfig(max_tokens=65_536))
REQUEST_TOKENS = 8192  # A request's length, unless one is given.
MOST_GPUS_TRIED, _GPUS_AT_A_TIME = 256, 8

type Report = dict[str, Any]


def plan_deployment(model: SourceName, options: Mapping[str, Any], load: EngineConfig = SERVING_LOAD) -> Deployment:
    """The `Deployment` for `LLM`'s options, with `load` for the sizes that they leave out."""
    check_gpu_count(as_layout(options.get("layout")).num_devices)
    loading = LoadOptions.among(options)
    source = open_source(model, loading.num_layers, loading.revision)
    runtime = make_runtime(source, loading)
    given, origins = resolve(options, source.family.defaults)
    engine = suited_to(given.over(load), source.config)
    format = storage_format(source, loading.quantize, from_shapes=True)
    num_slots = engine.load_balancer.num_slots if engine.load_balancer else loading.num_slots
    # A search over layouts would take these faults for layouts that do not fit, and only after trying them all.
    plan_cache(source.config, engine)
    if num_slots is not None and "layout" not in options:
        check_count("num_slots", num_slots, minimum=source.config.moe.num_experts)
    cache_limit = engine.kv_cache.max_tokens if origins["kv_cache.max_tokens"] == "user" else None
    lora = adapter_settings(loading.adapter, source, runtime)
    deployment = Deployment(source.config, format, runtime, engine, num_slots, lora, cache_limit)
    if engine.expert_cache.is_on:
        deployment.check_can_offload()
    return deployment


def as_served(deployment: Deployment, gpu: Gpu) -> Estimate:
    """The estimate on machines of this GPU, with the step and the cache that the engine would have there."""
    found = estimate(deployment.with_layout(on_machines(deployment.runtime.layout, gpu)))
    return _with_cache_for(sized_for_gpu(found, gpu.budget), gpu)


def estimate_on(deployment: Deployment, gpu: Gpu) -> Estimate:
    """The estimate on machines of this GPU, with the step and the cache that the deployment's options give."""
    return _with_cache_for(estimate(deployment.with_layout(on_machines(deployment.runtime.layout, gpu))), gpu)


def _with_cache_for(found: Estimate, gpu: Gpu) -> Estimate:
    """The estimate with the cache that `free_gpu_memory_fraction`, if it is set, gives on this GPU."""
    engine, cache = found.deployment.engine, found.deployment.engine.kv_cache
    if cache.free_gpu_memory_fraction is None:
        return found
    share = int((gpu.budget - sum(found.weight_bytes.values()) - found.slot_bytes) * cache.free_gpu_memory_fraction)
    tokens = max(1, share // found.token_bytes // cache.tokens_per_block) * cache.tokens_per_block
    return found.with_engine(engine.with_cache_tokens(min(tokens, found.deployment.cache_limit or tokens)))


def can_serve(found: Estimate, gpu: Gpu, length: int) -> bool:
    """Whether it all fits on the GPU, with a cache as configured that takes a request of `length` tokens."""
    return found.total_bytes <= gpu.budget and length <= found.longest_request


def max_cache_tokens(found: Estimate, gpu: Gpu) -> int:
    """The tokens that each rank could cache, if the cache took all the memory that is left."""
    page = found.deployment.engine.kv_cache.tokens_per_block
    return max(0, gpu.budget - found.total_bytes + found.cache_bytes) // found.token_bytes // page * page


def concurrent_requests(found: Estimate, gpu: Gpu, length: int) -> int:
    """How many requests of `length` tokens all the GPUs can cache at once."""
    plan = plan_cache(found.deployment.config, found.deployment.engine)
    requests = max_cache_tokens(found, gpu) // plan.page_size * len(plan.groups) // plan.pages_to_decode(length)
    if plan.sequence_states:  # Each request beyond the batch's slots needs room for its recurrent state too.
        own = found.slot_bytes // (plan.num_slots + plan.num_snapshots)
        room = max_cache_tokens(found, gpu) * found.token_bytes + plan.num_slots * own
        requests = min(requests, room // (plan.pages(length) * plan.page_size * found.token_bytes + own))
    return found.deployment.runtime.partition.size("tokens") * requests


def decode_bound(found: Estimate, gpu: Gpu, length: int) -> int | None:
    """A roofline bound on tokens a second, with `concurrent_requests` decoding: by memory reads or by matmuls."""
    if gpu.bandwidth is None or gpu.flops is None or found.offloaded_bytes:
        return None
    config, runtime = found.deployment.config, found.deployment.runtime
    if not (requests := concurrent_requests(found, gpu, length)):
        return 0
    sharing = requests / (runtime.layout.dp * runtime.layout.fsdp)
    touched = 1 - (1 - config.moe.top_k / config.moe.num_experts) ** sharing
    read = found.weight_bytes["other"] + touched * found.weight_bytes["experts"]
    read += requests / runtime.partition.size("tokens") * _cache_read(found, length)
    flops = 2 * (found.active_parameters - found.parameters["embedding"]) * requests / runtime.layout.num_devices
    return round(requests / max(read / gpu.bandwidth, flops / gpu.flops))


def _cache_read(found: Estimate, length: int) -> int:
    """The cache bytes that one query reads. An indexer reads all its keys, and attention only the chosen rows."""
    config = with_draft_layer(found.deployment.config, found.deployment.engine)
    plan = plan_cache(found.deployment.config, found.deployment.engine)
    read = 2 * found.slot_bytes // (plan.num_slots + plan.num_snapshots)  # A state is written back too.
    for layer, state in config.paged_states.items():
        mixer, fields = config.mixer_of(layer), found.row_bytes[layer]
        index, chosen = fields.get("index_keys", 0), (mixer and mixer.most_seen) or length
        read += index * length + (sum(fields.values()) - index) * min(length, state.window or chosen)
    return read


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
        sizes: Report = {"parameters": sum(whole.parameters.values()), "weight_bytes": sum(whole.weight_bytes.values())}
        sizes |= {"expert_cache": _expert_cache_on(deployment, gpu, num_gpus or 1)}
        return sizes | {"weight_bytes_per_device": None, "request_tokens": length, "fits": False, "layouts": []}
    best = report(ranked[0])
    return best | {"layouts": [best, *(_layout_report(found, gpu, length) for found in ranked[1:])]}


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
        "link": gpu.link,
        "ranks_per_machine": deployment.runtime.layout.ranks_per_machine,
        "num_slots": deployment.slots_per_rank * deployment.runtime.layout.ep,
        "format": str(deployment.format or deployment.runtime.param_dtype.name),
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
        "tokens_per_second_upper_bound": decode_bound(found, gpu, length),
        "expert_cache": _expert_cache_report(found, gpu),
        "steps": {name: _step_report(found, bucket) for name, bucket in largest_steps(deployment).items()},
    }


def _expert_cache_report(found: Estimate, gpu: Gpu) -> Report | None:
    """The estimate's expert cache, or else the one that the engine would give a model that does not fit."""
    if not (is_counted := bool(found.offloaded_bytes)):
        if not needs_expert_cache(found, gpu.budget):
            return None
        try:
            found = with_expert_cache(found, gpu.budget, on_gpu=True)
        except MoEJaxError:  # There is no room even for that.
            return None
    size = min(found.deployment.engine.expert_cache.size or 0, found.offloaded_bytes)
    return {
        "counted": is_counted,
        "bytes_per_device": size,
        "share_of_experts": round(size / found.offloaded_bytes, 3),
        "offloaded_bytes": found.offloaded_bytes * found.deployment.runtime.layout.num_devices,
        "most_bytes_read_per_token": found.token_expert_bytes,
    }


def _expert_cache_on(deployment: Deployment, gpu: Gpu, count: int) -> Report | None:
    """The same for so many GPUs that share the experts, if they can."""
    with contextlib.suppress(MoEJaxError):
        return _expert_cache_report(as_served(deployment.with_layout(Layout(ep=count, attention_dp=True)), gpu), gpu)
    return None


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
    row_bytes, step = config.hidden_size * deployment.value_bytes, deployment.step(tokens, estimate.expert_bits)
    if not deployment.engine.expert_cache.is_on and lending_choice.is_estimated_to_lend(runtime, step):
        exchange, chunks = lending_choice.BALANCED, lending_choice.plan_lending_chunks(runtime, step.load)
        of_a_chunk = lending_choice.traffic(runtime, step)
    else:
        chunks = plan_chunks(tokens, runtime)
        load = step.load._replace(tokens=chunks.tokens)
        exchange = cheapest(runtime, load)
        of_a_chunk = traffic(exchange, partition, load)
    collectives = dict[str, Sent]()

    def add(name: str, times: int, sent: Sent) -> None:
        before = collectives.get(name, Sent(0, 0))
        if times and any(sent):
            collectives[name] = Sent(before.network + times * sent.network, before.nvlink + times * sent.nvlink)

    def over(dim: Dim, whole_bytes: float) -> Sent:
        return gathering(whole_bytes / partition.size(dim), partition.size(dim), partition.ranks_per_machine(dim))

    for name, sent in of_a_chunk:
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
        if count * gpu.budget < weights and not deployment.engine.expert_cache.is_on:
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
