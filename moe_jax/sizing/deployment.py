"""`Deployment`: a model and the way that it is run, with no weights and no devices."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_jax.checkpoint.adapters import open_adapter
from moe_jax.checkpoint.load import make_runtime, storage_format
from moe_jax.checkpoint.options import LoadOptions
from moe_jax.checkpoint.source import SourceName, open_source
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig, KVCacheConfig, resolve
from moe_jax.engine.setup import suited_to
from moe_jax.errors import check_count
from moe_jax.models.config import ModelConfig
from moe_jax.moe.runtime import Runtime
from moe_jax.sharding.layout import Layout, as_layout
from moe_jax.sizing.gpus import check_gpu_count

SERVING_LOAD = EngineConfig(max_batch_size=32, max_num_tokens=2048, kv_cache=KVCacheConfig(max_tokens=65_536))


class Deployment(NamedTuple):
    """A model's config and the options that it is run with: all that sizing needs.

    Attributes:
        lora: `add_lora`'s arguments, if an adapter is loaded.
        cache_limit: The user's own `kv_cache.max_tokens`, which caps a cache that is sized from free memory.
    """

    config: ModelConfig
    format: str | None
    runtime: Runtime
    engine: EngineConfig
    num_slots: int | None
    lora: dict[str, Any] | None = None
    cache_limit: int | None = None

    def with_layout(self, layout: Layout) -> "Deployment":
        return self._replace(runtime=dataclasses.replace(self.runtime, layout=layout))

    @property
    def slots_per_rank(self) -> int:
        return -(-(self.num_slots or self.config.moe.num_experts) // self.runtime.layout.ep)

    @property
    def value_bytes(self) -> int:
        assert self.runtime.dtype is not None
        return self.runtime.dtype.itemsize


def plan_deployment(model: SourceName, options: Mapping[str, Any], load: EngineConfig = SERVING_LOAD) -> Deployment:
    """The `Deployment` for `LLM`'s options, with `load` for the sizes that they leave out."""
    check_gpu_count(as_layout(options.get("layout")).num_devices)
    source = open_source(model, options.get("num_layers"), options.get("revision"))
    runtime = make_runtime(source, LoadOptions.among(options))
    given, origins = resolve(options, source.family.defaults)
    engine = suited_to(given.over(load), source.config)
    format = storage_format(source, options.get("quantize"), from_shapes=True)
    num_slots = engine.load_balancer.num_slots if engine.load_balancer else options.get("num_slots")
    # A search over layouts would take these faults for layouts that do not fit, and only after trying them all.
    plan_cache(source.config, engine)
    if num_slots is not None and "layout" not in options:
        check_count("num_slots", num_slots, minimum=source.config.moe.num_experts)
    cache_limit = engine.kv_cache.max_tokens if origins["kv_cache.max_tokens"] == "user" else None
    return Deployment(source.config, format, runtime, engine, num_slots, lora_of(options), cache_limit)


def lora_of(options: Mapping[str, Any]) -> dict[str, Any] | None:
    return open_adapter(options["adapter"]).lora() if options.get("adapter") else None
