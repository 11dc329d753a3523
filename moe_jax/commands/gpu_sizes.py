"""Giving a command's options the sizes that `sizing.serving` chooses for its GPUs."""

from typing import Any

import jax

from moe_jax.checkpoint import memory
from moe_jax.checkpoint.load import storage_format
from moe_jax.engine.setup import Setup, prefill_options, prepare
from moe_jax.sharding import hosts
from moe_jax.sizing.estimate import Deployment, estimate, lora_of
from moe_jax.sizing.serving import with_chosen_sizes


def with_gpu_sizes(setup: Setup, options: dict[str, Any]) -> tuple[Setup, dict[str, Any]]:
    """Fill in `max_num_tokens` and `kv_cache.max_tokens` from free GPU memory, where the user gave none.

    Returns the updated setup and options. Prefill instances in this process are sized too. All hosts must call this.
    """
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
    """Choose the sizes that the user left open, by dotted name, for GPUs with `free` bytes each before loading."""
    options, given = setup.load_options, setup.config
    format = storage_format(setup.source, options.get("quantize"), from_shapes=True)
    deployment = Deployment(
        setup.source.config, format, setup.runtime, given, options.get("num_slots"), lora_of(options)
    )
    chosen = with_chosen_sizes(estimate(deployment), free).deployment.engine
    sizes = {"max_num_tokens": chosen.max_num_tokens} if setup.origins["max_num_tokens"] == "library" else {}
    return sizes | ({} if given.kv_cache.has_size else {"kv_cache.max_tokens": chosen.kv_cache.max_tokens})
