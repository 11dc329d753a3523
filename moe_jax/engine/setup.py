"""From `LLM`'s options to an engine. All that can be checked is checked before any weights are read."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from moe_jax.checkpoint import memory
from moe_jax.checkpoint.load import (
    DraftLoader,
    Loader,
    LoadOptions,
    adapter_settings,
    calibration_samples,
    make_runtime,
    open_adapter,
    storage_format,
)
from moe_jax.checkpoint.offloading import plan_of
from moe_jax.checkpoint.reading.peft import PeftAdapter
from moe_jax.checkpoint.reading.source import Source, SourceName, open_source
from moe_jax.checkpoint.reading.tensors import fingerprint, is_sampled, sampled_digest_of, sampled_fingerprint
from moe_jax.engine import sizes
from moe_jax.engine.cache.experts import OffloadingLoader
from moe_jax.engine.cache.plan import with_whole_pools
from moe_jax.engine.compilation_cache import keeping_all
from moe_jax.engine.compiling import compiling
from moe_jax.engine.config import EngineConfig, resolve
from moe_jax.engine.disaggregation.dispatch import Instance
from moe_jax.engine.engine import Engine
from moe_jax.engine.frontend.prompts import Prompt, PromptReader
from moe_jax.engine.loop import Loop
from moe_jax.engine.memory import Deployment, estimate
from moe_jax.engine.runner.programs import Key, Programs
from moe_jax.engine.runner.step import buckets_of
from moe_jax.engine.stats import Clock
from moe_jax.engine.warm_up import Reach, reach_of, warm_up
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models import families
from moe_jax.models.config import ModelConfig, check_layout
from moe_jax.models.decoder import Model
from moe_jax.moe.runtime import Runtime
from moe_jax.options import flatten
from moe_jax.sharding import hosts
from moe_jax.sharding.layout import as_option
from moe_jax.tune import autotune

logger = logging.getLogger(__name__)

OPTIONS = (*LoadOptions.model_fields, *EngineConfig.model_fields)
# Options that decide what is in the KV cache, which prefill and decode instances must share.
_MODEL_OPTIONS = ("dtype", "param_dtype", "quantize", "random_weights", "num_layers", "adapter")
_SHARED_OPTIONS = (*_MODEL_OPTIONS, "seed", "revision", "disaggregation", "speculative")
_VLLM_OPTIONS = {
    "tensor_parallel_size": "Give a layout, such as layout='tep8', or 'dep8' for data-parallel attention.",
    "data_parallel_size": "Give a layout, such as layout='dep8' or 'dp2-tep4'.",
    "enable_expert_parallel": "Give a layout with 'ep' in it, such as layout='dep8' or 'tep8'.",
    "pipeline_parallel_size": "There is no pipeline parallelism. Give a layout over all the GPUs, such as 'dep16'.",
    "gpu_memory_utilization": "Give kv_cache={'free_gpu_memory_fraction': 0.8}, a share of what the weights leave. "
    "XLA_CLIENT_MEM_FRACTION sets JAX's share of a GPU.",
    "max_model_len": "Give max_seq_len.",
    "max_num_seqs": "Give max_batch_size.",
    "max_num_batched_tokens": "Give max_num_tokens.",
    "quantization": "Give quantize, or leave it out for a checkpoint that is quantised already.",
    "kv_cache_dtype": "Give kv_cache={'dtype': 'fp8'}.",
    "block_size": "Give kv_cache={'tokens_per_block': 16}.",
    "enable_prefix_caching": "It is on, unless you give kv_cache={'enable_block_reuse': False}.",
    "speculative_config": "Give speculative.",
    "enable_lora": "Give adapter=FOLDER.",
    "trust_remote_code": "Leave it out: a checkpoint's code is never run.",
    "enforce_eager": "Leave it out: every step is compiled.",
}


def check_option_names(options: Mapping[str, Any]) -> None:
    for name in options:
        if hint := _VLLM_OPTIONS.get(str(name).replace("-", "_")):
            raise MoEJaxError(f"Unknown option {name!r}, which is vLLM's. {hint}")
        check_choice("option", name, OPTIONS)


class Setup(NamedTuple):
    """One instance's options, checked against its model. No weights have been read.

    Attributes:
        origins: Where each of `config`'s values came from, by its dotted name.
        prefill: The prefill instances that share this process.
    """

    source: Source
    loading: LoadOptions
    runtime: Runtime
    config: EngineConfig
    origins: dict[str, str]
    prefill: tuple["Setup", ...] = ()

    @property
    def num_devices(self) -> int:
        """The devices of this instance and of its prefill instances."""
        return sum(one.runtime.layout.num_devices for one in (self, *self.prefill))

    def reader(self, chat_template_kwargs: Mapping[str, Any] | None = None) -> PromptReader:
        """Load the tokenizer. `chat_template_kwargs` are the defaults for every chat."""
        if not self.loading.random_weights:
            self.source.weights_folder()  # A preset has no tokenizer either, but its user must hear of the weights.
        return PromptReader.open(self.source.folder, self.source.config, self.config, chat_template_kwargs)

    def description(self) -> dict[str, str]:
        """Return the values that instances must share to be the same model. Paths may differ, so are left out."""
        options = dict(self.loading) | {"dtype": self.runtime.dtype, "param_dtype": self.runtime.param_dtype}
        values = flatten(dataclasses.asdict(self.source.config)) | {name: options.get(name) for name in _MODEL_OPTIONS}
        adapter = self.loading.adapter
        values["adapter"] = None if adapter is None else open_adapter(adapter).digest()
        values["weights' digest"] = (options["seed"] or None) if options["random_weights"] else fingerprint(self.source)
        if samples := calibration_samples(self.source, self.loading):
            digest = hashlib.sha256(np.stack(samples).tobytes()).hexdigest()[:12]
            values["quantize"] = f"{self.loading.quantize} with the calibration {digest}"
        values["kv_cache.dtype"] = self.config.kv_cache.dtype
        values["use of the draft layer"] = self.config.uses_draft_layer
        if self.source.config.sequence_states():  # Their arrays are handed over whole, with their room for drafts.
            values["speculative.num_speculative_tokens"] = self.config.max_drafts
        return {name: str(value) for name, value in values.items()}

    def identity(self) -> dict[str, str]:
        """Return a short form of `description`, to store with results. Resuming compares it, so keep it stable."""
        description = self.description()
        config = dataclasses.replace(self.source.config, vision=None, router_jitter=0.0, attention_dropout=0.0)
        shown = {name: description[name] for name in ("weights' digest", *_MODEL_OPTIONS) if name != "random_weights"}
        fields = _given_fields(config) | {"max_positions": None, "num_layers": None}
        digest = hashlib.sha256(json.dumps(fields, default=str, sort_keys=True).encode()).hexdigest()[:12]
        if self.runtime.activations:
            shown["activations"] = self.runtime.activations
        if self.config.kv_cache.dtype != "auto":
            shown["kv_cache.dtype"] = self.config.kv_cache.dtype
        del shown["num_layers"]  # Put it first, so that a mismatch names it and not the weights' digest.
        return {"num_layers": str(config.num_layers)} | shown | {"config's digest": digest}

    def renew_digests(self, stored: Sequence[dict[str, Any]], weights_key: str = "weights' digest") -> None:
        """In stored identities, replace each digest of sampled bytes that matches this model by its full digest."""
        if not (old := [one for one in stored if is_sampled(one.get(weights_key)) or is_sampled(one.get("adapter"))]):
            return
        renewed, adapter = {}, self.loading.adapter and open_adapter(self.loading.adapter)
        if not self.loading.random_weights and any(is_sampled(one.get(weights_key)) for one in old):
            renewed[sampled_fingerprint(self.source)] = fingerprint(self.source)
        if isinstance(adapter, PeftAdapter):
            renewed[adapter.digest(sampled_digest_of)] = adapter.digest()
        for one in old:
            one.update({key: renewed[one[key]] for key in (weights_key, "adapter") if str(one.get(key)) in renewed})

    def with_gpu_sizes(self) -> "Setup":
        """On GPUs, choose the step's and the cache's sizes where none were given. All hosts must call this."""
        has_devices = not self.prefill and self.runtime.layout.num_devices <= jax.device_count()
        own = memory.gpu_memory(self.runtime.partition.local_devices if has_devices else jax.local_devices())
        free_by_host = hosts.gather(None if own is None else own.free)
        if own is None or None in free_by_host:
            return self
        # A model that only needs more of the card is told so, since a cache would make it many times slower.
        return self._sized_for(min(free_by_host), own.most_free if jax.process_count() == 1 else None)

    def deployment(self) -> Deployment:
        loading = self.loading
        format = storage_format(self.source, loading.quantize, from_shapes=True)
        lora = adapter_settings(loading.adapter, self.source, self.runtime)
        return Deployment(self.source.config, format, self.runtime, self.config, loading.num_slots, lora)

    def _sized_for(self, free: int, most_free: int | None = None) -> "Setup":
        found, origins = estimate(self.deployment()), dict(self.origins)
        if most_free and sizes.needs_expert_cache(found, most_free):
            found = sizes.with_expert_cache(found, free, on_gpu=True)
        if found.deployment.engine.expert_cache.is_on and self.config.expert_cache.size is None:
            origins["expert_cache.size"] = "GPU"
        if origins["max_num_tokens"] == "library":
            origins["max_num_tokens"] = "GPU"
        if not self.config.kv_cache.has_size:
            origins["kv_cache.max_tokens"] = "GPU"
        prefill = tuple(one._sized_for(free) for one in self.prefill)
        config = sizes.sized_for_gpu(found, free).deployment.engine
        return self._replace(config=config, origins=origins, prefill=prefill)

    def for_prompts(self, prompts: Sequence[Prompt]) -> "Setup":
        """This setup with only the cache that these prompts can use, unless the user sized the cache."""
        if self.config.kv_cache.has_size and self.origins["kv_cache.max_tokens"] != "GPU":
            return self
        config = sizes.sized_for_prompts(self.config, prompts, self.source.config.max_positions)
        return self._replace(config=config, prefill=tuple(one.for_prompts(prompts) for one in self.prefill))

    def start(
        self,
        clock: Clock,
        first_tokens: int | None,
        reader: PromptReader,
        prompts: Sequence[Prompt] = (),
        *,
        serves: bool = False,
        decodes: bool = True,
        instances: Sequence[Instance] = (),
    ) -> Loop:
        """Load the model and start an `Engine`, warmed up for any `prompts`, or for everything if it `serves`."""
        loading, config = self.loading, self.config
        if config.expert_cache.is_on and (not decodes or jax.process_count() > 1):
            where = "on several hosts" if decodes else "in a prefill instance"
            raise MoEJaxError(f"expert_cache cannot be used {where}, so the model must fit in memory.")

        def reach(model: Model, config: EngineConfig) -> Reach:
            if serves:
                return Reach(buckets_of(model, config, decodes=decodes), evicts=True, scores=decodes)
            return reach_of(prompts, reader, model, config) if prompts else Reach([], evicts=False)

        with keeping_all:
            if jax.process_count() > 1:
                hosts.compile_alike()
                hosts.require_same(_describe_run(self.runtime, config))
                hosts.require_same(self.description())
            loader = Loader(self.source, self.runtime, loading)
            draft = DraftLoader(self.source, loader.model) if config.uses_draft_layer else None
            config = self._sized_for_cpu(loader.model, may_offload=decodes)
            weights = self._offloading(loader, config) if config.expert_cache.is_on else loader
            if loading.random_weights:
                memory.check_room(weights.model)
            sizes.check_sizes(weights.model, config, draft.layer if draft else None)
            first_config = config.with_cache_tokens(first_tokens) if first_tokens else config
            early = self._read_while_compiling(weights, draft, first_config, reach(weights.model, first_config), clock)
            loop = _start_loop(weights.model, config, clock, draft, first_tokens, decodes=decodes, instances=instances)
            if (programs := loop.engine.runner.programs).config.kv_cache.max_tokens == first_config.kv_cache.max_tokens:
                programs.compiled |= early
            if serves:
                warm_up(loop, loading.progress)
            elif prompts:
                warm_up(loop, loading.progress, reach(loop.engine.model, programs.config))
        return loop

    def _sized_for_cpu(self, model: Model, *, may_offload: bool) -> EngineConfig:
        """On a CPU, the config with an expert cache's size if it is to have one. Refuses weights that do not fit."""
        config, devices = self.config, self.runtime.layout.num_devices
        if jax.process_count() > 1 or not self.runtime.kernels.on_cpu:
            return config
        free, needed = memory.free_host_memory(), memory.total_bytes(model)
        # Most models are spared the estimate. Made-up weights do not fill the disk unasked.
        if not config.expert_cache.is_on and (2 * needed < free or self.loading.random_weights):
            return config
        found = estimate(self.deployment())
        if config.expert_cache.is_on or (may_offload and sizes.needs_expert_cache(found, free // devices)):
            found = sizes.with_expert_cache(found, free // devices, on_gpu=False)
            needed = sum(found.weight_bytes.values()) * devices
        if needed > free:
            raise MoEJaxError(
                f"The weights take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free. "
                + _why_not_offloaded(found.deployment)
            )
        return found.deployment.engine

    def _offloading(self, loader: Loader, config: EngineConfig) -> OffloadingLoader:
        offloading = OffloadingLoader(loader, config.expert_cache, self._weight_settings, self.loading.progress)
        if self.origins["expert_cache.size"] == "user" or config.expert_cache.enabled:
            logger.info("Expert cache: %s", offloading.summary())
        else:
            logger.warning("The model does not fit in memory, so it gets an expert cache: %s", offloading.summary())
        return offloading

    def _weight_settings(self) -> dict[str, str]:
        """All that decides the weights' values, apart from the checkpoint's files."""
        loading, samples = self.loading, calibration_samples(self.source, self.loading)
        values = {
            "config": (self.source.config, self.source.fields),
            "types": (self.runtime.dtype, self.runtime.param_dtype),
            "quantize": loading.quantize,
            "calibration": samples and hashlib.sha256(np.stack(samples).tobytes()).hexdigest(),
            "seed": (loading.seed or 0) if loading.random_weights else None,
        }
        return {name: repr(value) for name, value in values.items()}

    def _read_while_compiling(
        self,
        loader: Loader | OffloadingLoader,
        draft: DraftLoader | None,
        config: EngineConfig,
        reach: Reach,
        clock: Clock,
    ) -> dict[Key, jax.stages.Compiled]:
        """Read the model's weights. Returns the programs in `reach`, unless they depend on what happens later."""
        loading, is_sized = self.loading, config.kv_cache.has_size and not config.kv_cache.free_gpu_memory_fraction
        if loading.adapter or config.autotune or not is_sized or not reach.buckets:
            loader.read()
            return {}
        # Reading fills the model in, so the programs are traced from a copy of its shapes.
        model, draft_layer = jax.tree.map(lambda leaf: leaf, (loader.model, draft.layer if draft else None))
        programs = Programs(model, config, clock, draft_layer)
        keys = programs.missing(reach.buckets, scores=reach.scores)
        with compiling(keys, programs.lower, clock, loading.progress) as wait:
            if jax.process_count() > 1 and loading.random_weights:
                wait()  # Making weights compiles programs too, and hosts must compile in one order.
            loader.read()
            return wait()


def _why_not_offloaded(deployment: Deployment) -> str:
    """Advice for a model whose weights do not fit."""
    options = deployment.engine.expert_cache
    otherwise = "quantize, or keep fewer layers with num_layers (--num-layers)."
    if options.is_on:
        return "That counts the expert cache. Give it a smaller size, or none for it to size itself."
    if options.enabled is False:
        return f"Leave out expert_cache=False (--no-expert-cache) to read the experts from disk, {otherwise}"
    if obstacle := deployment.offload_obstacle():
        return f"An expert cache cannot be used with {obstacle}. Free some memory, {otherwise}"
    return f"Free some, {otherwise}"


def _given_fields(config: object) -> Any:
    """Return a config's fields without those at their defaults, so that adding a field changes no digest."""
    if isinstance(config, tuple):
        return tuple(map(_given_fields, config))
    if not dataclasses.is_dataclass(config):
        return config
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return {field.name: _given_fields(value) for field, value in values if value != field.default}


def prepare(name: SourceName, options: Mapping[str, Any]) -> Setup:
    """Check `LLM`'s options against a model's config."""
    check_option_names(options)
    loading = LoadOptions.among(options)
    source = open_source(name, loading.num_layers, loading.revision)
    setup = _prepare_instance(source, options)
    each, split = prefill_options(options, setup.config), setup.config.disaggregation
    if split is None or split.addresses:
        return setup
    return setup._replace(prefill=tuple(_prepare_instance(source, own) for own in each))


def _prepare_instance(source: Source, options: Mapping[str, Any]) -> Setup:
    loading = LoadOptions.among(options)
    runtime = make_runtime(source, loading)
    check_layout(source.config, runtime.layout)
    asked, origins = resolve(options, source.family.defaults)
    config = suited_to(asked, source.config)
    if config.kv_cache.tokens_per_block != asked.kv_cache.tokens_per_block:
        origins["kv_cache.tokens_per_block"] = "model"
    if config.uses_draft_layer:
        source.check_has_draft_layer()
    if balancer := config.load_balancer:
        if loading.num_slots not in (None, balancer.num_slots):
            raise MoEJaxError(f"num_slots is {loading.num_slots}, but the load_balancer's is {balancer.num_slots}.")
        loading = loading.model_copy(update={"num_slots": balancer.num_slots})
        balancer.assignments(source.config.moe_layer_ids, source.config.moe.num_experts, runtime.layout.ep)
    setup = Setup(source, loading, runtime, config, origins)
    if config.expert_cache.is_on:
        setup.deployment().check_can_offload()
    return setup


def suited_to(config: EngineConfig, model: ModelConfig) -> EngineConfig:
    """Check the options against the model. Returns them, with any change that the model needs."""
    if config.load_balancer and not model.moe_layer_ids:
        raise MoEJaxError("load_balancer moves experts, and this model has no MoE layer. Leave it out.")
    return with_whole_pools(model, config)


def prefill_options(options: Mapping[str, Any], config: EngineConfig) -> list[dict[str, Any]]:
    """Return each prefill instance's options: its own, over the decode instance's without the load balancing."""
    if (split := config.disaggregation) is None:
        return []
    if not split.prefill and not split.addresses:
        raise MoEJaxError("disaggregation needs a list of prefill instances, or of their addresses.")
    for own in split.prefill:
        check_option_names(own)
        if shared := [name for name in _SHARED_OPTIONS if name in own]:
            raise MoEJaxError(f"A prefill instance cannot have its own {shared[0]}. Give it once, for all instances.")
    decode_only = ("load_balancer", "num_slots", "disaggregation")
    inherited = {name: value for name, value in options.items() if name not in decode_only}
    return [inherited | own | {"kv_cache": _inherited_cache(options, own)} for own in split.prefill]


def _inherited_cache(decode: Mapping[str, Any], prefill: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a prefill instance's `kv_cache` over the decode instance's, dropping inherited keys that conflict."""
    given: list[Any] = [{"kv_cache": options.get("kv_cache") or {}} for options in (decode, prefill)]
    inherited, own = (EngineConfig(**one).kv_cache.model_dump(exclude_unset=True) for one in given)
    if (theirs := own.get("dtype")) and theirs != (ours := inherited.get("dtype", "auto")):
        raise MoEJaxError(
            f"A prefill instance's kv_cache.dtype is {theirs}, and the decode instance's is {ours}. Pages are handed "
            "over as they are stored, so give it once, for all instances."
        )
    tiers = {"host_cache_size", "disk_cache_size", "disk_cache_path"}
    dropped = tiers if own.get("manager") == "v1" else {"manager"} if any(map(own.get, tiers)) else set()
    if own.get("disk_cache_size") == 0:
        dropped |= {"disk_cache_path"}
    return {name: value for name, value in inherited.items() if name not in dropped} | own


def adopt(model: Model, options: Mapping[str, Any], clock: Clock) -> Loop:
    """Start an engine for a model that is already loaded."""
    check_option_names(options)
    if fixed := sorted(options.keys() & LoadOptions.model_fields.keys() - {"progress", "seed"}):
        raise MoEJaxError(f"{fixed[0]} cannot be changed for a model that is loaded. Pass it to load() instead.")
    config, _ = resolve(options, families.get(model.model_type).defaults if model.model_type else {})
    config = suited_to(config, model.config)
    if config.expert_cache.is_on or plan_of(model):
        raise MoEJaxError("A model with an expert_cache is loaded by its own engine, so LLM needs the model's name.")
    if config.disaggregation:
        raise MoEJaxError("disaggregation loads the model for each instance, so LLM needs the model's name.")
    with keeping_all:
        hosts.compile_alike()
        hosts.require_same(_describe_run(model.runtime, config))
        draft = None
        if config.uses_draft_layer:
            if model.folder is None:
                raise MoEJaxError("The speculative method 'mtp' reads a checkpoint, so LLM needs this model's name.")
            draft = DraftLoader(open_source(model.folder, model.config.num_layers), model)
        sizes.check_sizes(model, config, draft.layer if draft else None)
        return _start_loop(model, config, clock, draft, sizes.first_pool(config))


def _start_loop(
    model: Model, config: EngineConfig, clock: Clock, draft: DraftLoader | None, first_tokens: int | None, **role: Any
) -> Loop:
    draft_layer = draft.read() if draft else None
    sized = sizes.sized_after_loading(model, config)
    loop = Loop(lambda: Engine(model, sized, clock, draft_layer, first_tokens, **role))
    if config.autotune:
        autotune(model, [bucket.tokens for bucket in loop.engine.runner.buckets])
    return loop


def _describe_run(runtime: Runtime, config: EngineConfig) -> dict[str, str]:
    values = vars(runtime) | flatten(config.model_dump()) | {"JAX's version": jax.__version__}
    values["layout"] = as_option(runtime.layout)
    values["the kernels' backend"] = runtime.kernels.backend
    del values["kv_cache.disk_cache_path"], values["expert_cache.path"]
    return {name: str(getattr(value, "__qualname__", value)) for name, value in values.items()}
