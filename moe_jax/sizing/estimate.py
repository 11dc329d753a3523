"""What a deployment would get from a GPU that need not be present: its cache, its requests, and its top speed."""

from collections.abc import Mapping
from typing import Any

from moe_jax.checkpoint.load import LoadOptions, make_runtime, open_adapter, storage_format
from moe_jax.checkpoint.reading.source import SourceName, open_source
from moe_jax.engine.cache.plan import plan_cache, with_draft_layer
from moe_jax.engine.config import EngineConfig, KVCacheConfig, resolve
from moe_jax.engine.memory import Deployment, Estimate, estimate
from moe_jax.engine.setup import suited_to
from moe_jax.engine.sizes import sized_for_gpu
from moe_jax.errors import check_count
from moe_jax.models.config import LatentAttentionConfig
from moe_jax.models.mixers.state import SequenceState
from moe_jax.sharding.layout import as_layout
from moe_jax.sizing.gpus import Gpu, check_gpu_count, on_machines

SERVING_LOAD = EngineConfig(max_batch_size=32, max_num_tokens=2048, kv_cache=KVCacheConfig(max_tokens=65_536))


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
    lora = open_adapter(loading.adapter).lora() if loading.adapter else None
    return Deployment(source.config, format, runtime, engine, num_slots, lora, cache_limit)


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


def decode_bound(found: Estimate, gpu: Gpu, length: int) -> float:
    """A roofline bound on tokens a second, with `concurrent_requests` decoding: by memory reads or by matmuls."""
    config, runtime = found.deployment.config, found.deployment.runtime
    if not (requests := concurrent_requests(found, gpu, length)):
        return 0.0
    sharing = requests / (runtime.layout.dp * runtime.layout.fsdp)
    touched = 1 - (1 - config.moe.top_k / config.moe.num_experts) ** sharing
    read = found.weight_bytes["other"] + touched * found.weight_bytes["experts"]
    read += requests / runtime.partition.size("tokens") * _cache_read(found, length)
    flops = 2 * (found.active_parameters - found.parameters["embedding"]) * requests / runtime.layout.num_devices
    return requests / max(read / gpu.bandwidth, flops / gpu.flops)


def _cache_read(found: Estimate, length: int) -> int:
    """The cache bytes that one query reads. An indexer reads all its keys, and attention only the chosen rows."""
    config = with_draft_layer(found.deployment.config, found.deployment.engine)
    plan = plan_cache(found.deployment.config, found.deployment.engine)
    read = 2 * found.slot_bytes // (plan.num_slots + plan.num_snapshots)  # A state is written back too.
    for layer, (state, fields) in enumerate(zip(config.states, found.row_bytes, strict=True)):
        if isinstance(state, SequenceState):
            continue
        mixer, index = config.mixer_of(layer), fields.get("index_keys", 0)
        chosen = mixer.top_k if isinstance(mixer, LatentAttentionConfig) and mixer.top_k else length
        read += index * length + (sum(fields.values()) - index) * min(length, state.window or chosen)
    return read
