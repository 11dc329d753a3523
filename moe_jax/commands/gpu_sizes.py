"""The commands' defaults on a GPU, which they have to themselves: large prefill steps, and the rest for the cache."""

from typing import Any

import jax

from moe_jax.checkpoint import memory
from moe_jax.checkpoint.load import storage_format
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.setup import Setup, prefill_options, prepare
from moe_jax.sharding import hosts
from moe_jax.sizing.deployment import Deployment, lora_of
from moe_jax.sizing.estimate import Estimate, estimate

# Ranks that hold tokens share the experts, so it is their tokens together that keep the tensor cores busy.
_TOKENS_IN_ALL, _TOKENS_ON_A_RANK = 8192, 2048
_CAUTION = 2  # Temporaries are only estimated, so they get this many times their size.
_STEP_SHARE = 0.35  # The most that a larger step may take of the memory that the weights leave.
_CACHE_SHARE = 0.9  # Of what the step leaves. The rest is for fragmentation, and for pages and experts on the move.
_CACHE_UNIT = 1024  # Tokens. A round size stays the same from run to run, and so do the compiled steps.


def with_gpu_sizes(setup: Setup, options: dict[str, Any]) -> tuple[Setup, dict[str, Any]]:
    """Both, with the sizes that nobody gave, for prefill instances in this process too. All hosts must call this."""
    own = memory.gpu_memory(jax.local_devices())
    free_by_host = hosts.gather(None if own is None else own.free)
    if None in free_by_host:
        return setup, options
    free, split = min(free_by_host), setup.config.disaggregation
    sizes = _sizes(setup, free)
    sized, origins = _with_sizes(options, sizes), setup.origins | dict.fromkeys(sizes, "GPU")
    if split and split.prefill and not split.addresses:  # Each gets its own, or it would inherit the decode instance's.
        each = [_sizes(prepare(setup.name, whole), free) for whole in prefill_options(options, setup.config)]
        prefill = [_with_sizes(given, added) for given, added in zip(split.prefill, each, strict=True)]
        sized["disaggregation"] = options["disaggregation"] | {"prefill": prefill}
        if any(each):
            origins["disaggregation.prefill"] = "--config and GPU"
    if sized == options:
        return setup, options
    return prepare(setup.name, sized)._replace(origins=origins), sized


def _with_sizes(options: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    sized = dict(options)
    if "max_num_tokens" in sizes:
        sized["max_num_tokens"] = sizes["max_num_tokens"]
    if "kv_cache.max_tokens" in sizes:
        sized["kv_cache"] = (options.get("kv_cache") or {}) | {"max_tokens": sizes["kv_cache.max_tokens"]}
    return sized


def _sizes(setup: Setup, free: int) -> dict[str, int]:
    """By dotted name, for GPUs that have `free` bytes each before the weights are read."""
    sizes, config = {}, setup.config
    if setup.origins["max_num_tokens"] == "library":
        config = _with_largest_step(setup, free)
        sizes["max_num_tokens"] = config.max_num_tokens
    if not config.kv_cache.has_size:
        sizes["kv_cache.max_tokens"] = _cache_tokens(setup, config, free)
    return sizes


def _with_largest_step(setup: Setup, free: int) -> EngineConfig:
    tokens = max(_TOKENS_ON_A_RANK, _TOKENS_IN_ALL // setup.runtime.partition.size("tokens"))
    while tokens > setup.config.max_num_tokens:
        config = setup.config.model_copy(update={"max_num_tokens": tokens})
        if _step_fits(setup, config, free):
            return config
        tokens //= 2
    return setup.config


def _step_fits(setup: Setup, config: EngineConfig, free: int) -> bool:
    guess, cache, model = _estimate(setup, config), config.kv_cache, setup.source.config
    left = free - sum(guess.weight_bytes.values()) - guess.slot_bytes
    if cache.free_gpu_memory_fraction:
        room = left * (1 - cache.free_gpu_memory_fraction)
    elif cache.has_size:
        # A sliding window holds a whole step's pages, which a given cache must not take from its longest sequence.
        before, after = (plan_cache(model, one).longest_sequence() for one in (setup.config, config))
        if after < min(before, model.max_positions):
            return False
        room = left - guess.cache_bytes
    else:
        room = left * _STEP_SHARE
    return _CAUTION * guess.temporary_bytes <= room


def _cache_tokens(setup: Setup, config: EngineConfig, free: int) -> int:
    """If not even the least fits, loading says what to do."""
    guess, model = _estimate(setup, config), setup.source.config
    plan = plan_cache(model, config)
    left, token_bytes = free - sum(guess.weight_bytes.values()) - guess.slot_bytes, guess.token_bytes
    cautious = int(_CACHE_SHARE * (left - _CAUTION * guess.temporary_bytes)) // token_bytes
    # A small model could hold far more than a full batch of its longest sequences, and more than a pool can number.
    useful = min(config.max_batch_size * model.max_positions, 2**30 // len(plan.groups))
    # Caution does not take it below the library's default, wherever that fits.
    least = min(config.kv_cache.max_tokens, (left - guess.temporary_bytes) // token_bytes)
    tokens = max(min(cautious, useful), least)
    return max(1, tokens // _CACHE_UNIT) * _CACHE_UNIT


def _estimate(setup: Setup, config: EngineConfig) -> Estimate:
    options = setup.load_options
    format = storage_format(setup.source, options.get("quantize"), from_shapes=True)
    slots, lora = options.get("num_slots"), lora_of(options)
    return estimate(Deployment(setup.source.config, format, setup.runtime, config, slots, lora))
