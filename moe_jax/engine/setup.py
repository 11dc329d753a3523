"""From `LLM`'s options to an engine. All that can be checked is checked before any weights are read."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from moe_jax.checkpoint.load import LOAD_OPTIONS, Loader, LoadOptions, make_runtime, open_adapter
from moe_jax.checkpoint.memory import bytes_on_a_device, check_gpu_room, device_memory
from moe_jax.checkpoint.reading.draft import DraftLoader, check_has_draft_layer
from moe_jax.checkpoint.reading.source import Source, SourceName, open_source
from moe_jax.checkpoint.reading.tensors import fingerprint, is_sampled, sampled_digest_of, sampled_fingerprint
from moe_jax.checkpoint.skeleton import check_seed
from moe_jax.checkpoint.writing.peft import PeftAdapter
from moe_jax.engine.cache.pages import free_bytes, page_bytes, tokens_that_fit
from moe_jax.engine.cache.plan import plan_cache, slot_bytes
from moe_jax.engine.cache.spilling import check_tiers
from moe_jax.engine.config import EngineConfig, resolve
from moe_jax.engine.engine import Engine
from moe_jax.engine.frontend.prompts import Prompt, PromptReader
from moe_jax.engine.loop import Loop
from moe_jax.engine.request import RequestMaker
from moe_jax.engine.runner.step import Bucket
from moe_jax.engine.sampling.settings import table_bytes
from moe_jax.engine.stats import Clock
from moe_jax.engine.warm_up import Reach, compiling, reach_of
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models import families
from moe_jax.models.config import ModelConfig, check_layout
from moe_jax.models.decoder import Model
from moe_jax.models.mixers.state import SequenceState
from moe_jax.moe.runtime import Runtime
from moe_jax.options import flatten
from moe_jax.progress import track
from moe_jax.sharding import hosts
from moe_jax.sharding.hosts import compile_alike
from moe_jax.sharding.layout import as_option
from moe_jax.tune import autotune

logger = logging.getLogger(__name__)

OPTIONS = (*LOAD_OPTIONS, *EngineConfig.model_fields)
# Options that decide what is in the KV cache, which prefill and decode instances must share.
_MODEL_OPTIONS = ("dtype", "param_dtype", "quantize", "random_weights", "num_layers", "adapter")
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
    if options.get("seed") is not None:
        check_seed(options["seed"])


class Setup(NamedTuple):
    """One instance's options, checked. `origins` says where each of `config`'s values came from."""

    name: SourceName
    source: Source
    load_options: dict[str, Any]
    runtime: Runtime
    config: EngineConfig
    origins: dict[str, str]

    @property
    def loading(self) -> LoadOptions:
        """The `LoadOptions`: the values given in `load_options`, and the defaults of the rest."""
        return LoadOptions(**self.load_options)

    def reader(self) -> PromptReader:
        if not self.loading.random_weights:
            self.source.weights_folder()  # A preset has no tokenizer either, but its user must hear of the weights.
        return PromptReader.open(self.source.folder, self.source.config, self.config)

    def description(self) -> dict[str, str]:
        """Return the values that instances must share to be the same model. Paths may differ, so are left out."""
        options = vars(self.loading) | {"dtype": self.runtime.dtype, "param_dtype": self.runtime.param_dtype}
        values = flatten(dataclasses.asdict(self.source.config)) | {name: options.get(name) for name in _MODEL_OPTIONS}
        adapter = self.loading.adapter
        values["adapter"] = None if adapter is None else open_adapter(adapter).digest()
        values["weights' digest"] = (options["seed"] or None) if options["random_weights"] else fingerprint(self.source)
        values["kv_cache.dtype"] = self.config.kv_cache.dtype
        values["use of the draft layer"] = self.config.uses_draft_layer
        return {name: str(value) for name, value in values.items()}

    def identity(self) -> dict[str, str]:
        """Return a short form of `description`, to store with results. Resuming compares it, so keep it stable."""
        description = self.description()
        config = dataclasses.replace(self.source.config, vision=None, router_jitter=0.0, attention_dropout=0.0)
        shown = {name: description[name] for name in ("weights' digest", *_MODEL_OPTIONS) if name != "random_weights"}
        fields = json.dumps(
            _given_fields(config) | {"max_positions": None, "num_layers": None}, default=str, sort_keys=True
        )
        digest = hashlib.sha256(fields.encode()).hexdigest()[:12]
        if self.runtime.activations:
            shown["activations"] = self.runtime.activations
        if self.config.kv_cache.dtype != "auto":
            shown["kv_cache.dtype"] = self.config.kv_cache.dtype
        del shown["num_layers"]  # Put it first, so that a mismatch names it and not the weights' digest.
        return {"num_layers": str(config.num_layers)} | shown | {"config's digest": digest}

    def renew_digests(self, stored: Sequence[dict[str, Any]], weights_key: str = "weights' digest") -> None:
        """In identities stored by 0.2.0, replace each sampled digest that matches this model by the full digest."""
        if not (old := [one for one in stored if is_sampled(one.get(weights_key)) or is_sampled(one.get("adapter"))]):
            return
        renewed, adapter = {}, self.loading.adapter and open_adapter(self.loading.adapter)
        if not self.loading.random_weights and any(is_sampled(one.get(weights_key)) for one in old):
            renewed[sampled_fingerprint(self.source)] = fingerprint(self.source)
        if isinstance(adapter, PeftAdapter):
            renewed[adapter.digest(sampled_digest_of)] = adapter.digest()
        for one in old:
            one.update({key: renewed[one[key]] for key in (weights_key, "adapter") if str(one.get(key)) in renewed})

    def start(self, clock: Clock, job: "Job | None" = None) -> Loop:
        """Load the model and start an engine. A `job`'s programs are compiled too, if possible while loading."""
        options, config = self.loading, self.config
        if several_hosts := jax.process_count() > 1:
            compile_alike()
            hosts.require_same(_describe_run(self.runtime, config))
            hosts.require_same(self.description())
        loader = Loader(self.source, self.runtime, options)
        draft = DraftLoader(self.source, loader.model) if config.uses_draft_layer else None
        _check_sizes(loader.model, config, draft)
        is_sized = config.kv_cache.has_size and not config.kv_cache.free_gpu_memory_fraction
        # No early compiling on several hosts, whose collectives must keep one order, or if loading changes the steps.
        waits = several_hosts or options.adapter or config.autotune or not is_sized
        early = [] if job is None or waits else self._reach(job, config).buckets
        with compiling(loader.model, config, early, options.progress) as hand_over:
            loop = _start_loop(loader.read(options.progress, options.seed or 0), config, clock, draft)
            with clock.compiling():
                hand_over(loop.engine.runner.programs)
        if job is not None:
            warm_up(
                loop, options.progress, self._reach(job, loop.engine.config if config.kv_cache.has_size else config)
            )
        return loop

    def _reach(self, job: "Job", config: EngineConfig) -> Reach:
        assert job.prompts is not None
        maker, ranks = RequestMaker(job.reader, config, entropy=0), self.runtime.partition.size("tokens")
        return reach_of(job.prompts, maker, plan_cache(self.source.config, config), ranks)


def _given_fields(config: Any) -> Any:
    """Return a config's fields without those at their defaults, so that adding a field changes no digest."""
    if isinstance(config, tuple):
        return tuple(map(_given_fields, config))
    if not dataclasses.is_dataclass(config):
        return config
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return {field.name: _given_fields(value) for field, value in values if value != field.default}


class Job(NamedTuple):
    """What a command gives `LLM` in place of a model's name, having already read its tokenizer and its prompts."""

    name: SourceName
    reader: PromptReader
    prompts: Sequence[Prompt] | None  # None if they are still to come.


def prepare(name: SourceName, options: Mapping[str, Any]) -> Setup:
    check_option_names(options)
    load_options = {key: options[key] for key in LOAD_OPTIONS if key in options}
    source = open_source(name, options.get("num_layers"), options.get("revision"))
    runtime = make_runtime(source, LoadOptions(**load_options))
    check_layout(source.config, runtime.layout)
    config, origins = resolve(options, source.family.defaults)
    config = suited_to(config, source.config)
    if config.uses_draft_layer:
        check_has_draft_layer(source)
    if balancer := config.load_balancer:
        if load_options.setdefault("num_slots", balancer.num_slots) != balancer.num_slots:
            raise MoEJaxError(f"num_slots is {options['num_slots']}, but the load_balancer's is {balancer.num_slots}.")
        balancer.assignments(source.config.moe_layer_ids, source.config.moe.num_experts, runtime.layout.ep)
    return Setup(name, source, load_options, runtime, config, origins)


def suited_to(config: EngineConfig, model: ModelConfig) -> EngineConfig:
    """Check the options against the model. Returns them, without speculative decoding if the model cannot do it."""
    if config.load_balancer and not model.moe_layer_ids:
        raise MoEJaxError("load_balancer moves experts, and this model has no MoE layer. Leave it out.")
    if config.speculative and any(isinstance(state, SequenceState) for state in model.states):
        logger.warning(
            "Speculative decoding is switched off: this model's linear attention cannot take back a wrong draft."
        )
        return config.model_copy(update={"speculative": None})
    return config


def prefill_options(options: Mapping[str, Any], config: EngineConfig) -> list[dict[str, Any]]:
    """Return each prefill instance's options: its own, over the decode instance's without the load balancing."""
    if (split := config.disaggregation) is None:
        return []
    if not split.prefill and not split.addresses:
        raise MoEJaxError("disaggregation needs a list of prefill instances, or of their addresses.")
    for own in split.prefill:
        check_option_names(own)
        if shared := [
            name for name in (*_MODEL_OPTIONS, "seed", "revision", "disaggregation", "speculative") if name in own
        ]:
            raise MoEJaxError(f"A prefill instance cannot have its own {shared[0]}. Give it once, for all instances.")
    inherited = {
        name: value for name, value in options.items() if name not in ("load_balancer", "num_slots", "disaggregation")
    }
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
    if fixed := sorted(options.keys() & set(LOAD_OPTIONS) - {"progress", "seed"}):
        raise MoEJaxError(f"{fixed[0]} cannot be changed for a model that is loaded. Pass it to load() instead.")
    config, _ = resolve(options, families.get(model.model_type).defaults if model.model_type else {})
    config = suited_to(config, model.config)
    if config.disaggregation:
        raise MoEJaxError(
            "disaggregation loads the model for each instance, so LLM needs its name, not a loaded model."
        )
    hosts.require_same(_describe_run(model.runtime, config))
    draft = None
    if config.uses_draft_layer:
        if model.folder is None:
            raise MoEJaxError("The speculative method 'mtp' reads a checkpoint, so LLM needs this model's name.")
        draft = DraftLoader(open_source(model.folder, model.config.num_layers), model)
    _check_sizes(model, config, draft)
    return _start_loop(model, config, clock, draft)


def warm_up(loop: Loop, progress: bool, reach: Reach | None = None) -> None:
    """Compile the programs in `reach`, or by default every program that the engine can need."""
    buckets, evicts, scores = reach or Reach(loop.engine.runner.buckets, evicts=True, scores=True)
    loop.call(lambda engine: engine.notice_weights(thorough=True))
    for bucket in track(buckets, "Compiling", progress):
        loop.call(functools.partial(_warm_up_step, bucket, scores))
    loop.call(lambda engine: engine.warm_up_moves(evicts=evicts))


def _warm_up_step(bucket: Bucket, scores: bool, engine: Engine) -> None:
    engine.runner.warm_up(bucket, scores=scores)


def _check_sizes(model: Model, config: EngineConfig, draft: DraftLoader | None) -> None:
    """Raise if the cache and the tables cannot fit on a device. The model's weights may be abstract."""
    cache, plan = config.kv_cache, plan_cache(model.config, config)
    check_tiers(cache, size := page_bytes(model, plan))
    needed, memory = size * plan.num_pages // model.runtime.partition.size("dense"), device_memory()
    fixed = slot_bytes(plan, model.runtime) + table_bytes(config, model.config.vocab_size)
    fixed += sum(map(bytes_on_a_device, jax.tree.leaves(draft and draft.layer)))
    check_gpu_room(model, fixed + (0 if cache.free_gpu_memory_fraction else needed))
    if needed > memory and not cache.free_gpu_memory_fraction:
        raise MoEJaxError(
            f"kv_cache.max_tokens = {cache.max_tokens} takes {needed / 1e9:,.1f} GB on a device, which has "
            f"{memory / 1e9:,.1f} GB. Lower it."
        )


def _with_sized_cache(model: Model, config: EngineConfig) -> EngineConfig:
    """Set the largest pool that the engine may make: by default, enough for the longest sequence if memory allows."""
    cache, plan = config.kv_cache, plan_cache(model.config, config)
    if fraction := cache.free_gpu_memory_fraction:
        if not (tokens := tokens_that_fit(model, plan, free := free_bytes(model.runtime.partition), fraction)):
            raise MoEJaxError(f"free_gpu_memory_fraction = {fraction} of {free:,} bytes holds no page.")
        return config.with_cache_tokens(
            min(tokens, cache.max_tokens) if "max_tokens" in cache.model_fields_set else tokens
        )
    if cache.has_size or (wanted := config.max_seq_len or model.config.max_positions) <= cache.max_tokens:
        return config
    fits = tokens_that_fit(model, plan, free_bytes(model.runtime.partition))
    sized = config.with_cache_tokens(max(cache.max_tokens, min(wanted, fits)))
    if config.max_seq_len and (longest := plan_cache(model.config, sized).longest_sequence()) < wanted:
        raise MoEJaxError(f"max_seq_len = {wanted} is more than the free memory can cache, which is {longest} tokens.")
    return sized


def _start_loop(model: Model, config: EngineConfig, clock: Clock, draft: DraftLoader | None) -> Loop:
    draft_layer = draft.read() if draft else None
    # A pool of no given size starts small and grows. But handoffs need a fixed pool, and max_seq_len a full one.
    grows = not (config.kv_cache.has_size or config.disaggregation or config.max_seq_len)
    sized, first_tokens = _with_sized_cache(model, config), config.kv_cache.max_tokens if grows else None
    loop = Loop(lambda: Engine(model, sized, clock, draft_layer, first_tokens))
    if config.autotune:
        autotune(model, [bucket.tokens for bucket in loop.engine.runner.buckets])
    return loop


def _describe_run(runtime: Runtime, config: EngineConfig) -> dict[str, str]:
    values = vars(runtime) | flatten(config.model_dump()) | {"JAX's version": jax.__version__}
    values["layout"] = as_option(runtime.layout)
    values["the kernels' backend"] = runtime.kernels.backend
    values.pop("kv_cache.disk_cache_path")
    return {name: str(getattr(value, "__qualname__", value)) for name, value in values.items()}
