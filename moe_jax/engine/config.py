"""The engine's options, and their three sources: the library, the model's family, and the user."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from moe_jax.balance.files import BalancerConfig, read_balancer
from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path
from moe_jax.options import Count, Natural, Options, Real, flatten

MAX_STEP_SIZE = 2**20
MAX_DRAFTS = 32
MAX_CACHE_ROWS = 2**30  # The most rows (tokens times groups) in a pool that is sized from free memory.


def in_bytes(size: object) -> Any:
    """Parse a size such as `64GiB`. pydantic alone reads only the text's start, and takes `1,5GB` for one byte."""
    if not isinstance(size, str):
        return size
    if not re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*[a-zA-Z]*\s*", size):
        raise ValueError("write a number with no separators, and a unit, as in 1.5GiB")
    return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size))


def _as_folder(name: Any) -> Any:
    return None if name is None else str(as_path(str(name) if type(name) is int else name))


Bytes = Annotated[Natural, pydantic.BeforeValidator(in_bytes)]
StepSize = Annotated[Count, Field(le=MAX_STEP_SIZE)]


class KVCacheConfig(Options):
    """Options of the paged KV cache. Sizes are per data-parallel (DP) rank. A page is vLLM's KV cache block.

    Attributes:
        manager: `v1` has device pages only, and recomputes a preempted request. `v2` also frees the pages behind a
            sliding window, has host and disk tiers, and suspends requests. `auto` takes the model's preference.
        dtype: `auto` stores pages in the compute type, and `fp8` as float8_e4m3fn, with any scales that the
            checkpoint has for them.
        tokens_per_block: Tokens in one page.
        max_tokens: The pool has the bytes of this many tokens in every layer. If neither this nor the fraction is
            given, the default is only where the pool starts, and the engine sizes it from the free memory.
        free_gpu_memory_fraction: Size the pool as this share of the memory that the weights leave free. If
            `max_tokens` is given too, the smaller wins.
        enable_block_reuse: Prefix caching: keep finished requests' pages, for later prompts that start the same way.
        state_snapshots: For a model with linear attention, how many snapshots of sequences' states are kept. A prefix
            can be reused only up to a length that has a snapshot.
        host_cache_size: Bytes of host memory for evicted pages, or a size such as "64GiB". Only `v2` uses it.
        disk_cache_size: Bytes of disk for the pages that the host tier evicts. Only `v2` uses it.
        disk_cache_path: A folder on that disk. By default, the package's cache folder.
    """

    manager: Literal["auto", "v1", "v2"] = "v1"
    dtype: Literal["auto", "fp8"] = "auto"
    tokens_per_block: StepSize = 32
    max_tokens: Count = 8192
    free_gpu_memory_fraction: Annotated[Real, Field(gt=0, lt=1)] | None = None
    enable_block_reuse: bool = True
    state_snapshots: Annotated[Natural, Field(le=MAX_STEP_SIZE)] = 16
    host_cache_size: Bytes = 2**30
    disk_cache_size: Bytes = 0
    disk_cache_path: Annotated[str | None, pydantic.BeforeValidator(_as_folder)] = None

    @property
    def has_size(self) -> bool:
        """Whether the user gave `max_tokens` or `free_gpu_memory_fraction`."""
        return "max_tokens" in self.model_fields_set or self.free_gpu_memory_fraction is not None


class ExpertCacheConfig(Options):
    """Options of the cache of experts, with which a model runs in less memory than its weights take.

    Attributes:
        enabled: True always uses the cache, and False refuses a model that does not fit. By default it is used if the
            model does not fit, or if it is given a `size`.
        size: Bytes of experts on each device, or a size such as "2GiB". By default, what the memory allows.
        tier: Where the other experts lie: `host` for the host's pinned memory, or `disk`. `auto` takes `host` on GPUs
            whose host has room.
        path: A folder for converted copies of experts. By default, `experts` in the package's cache folder.
    """

    enabled: bool | None = None
    size: Bytes | None = None
    tier: Literal["auto", "host", "disk"] = "auto"
    path: Annotated[str | None, pydantic.BeforeValidator(_as_folder)] = None

    @property
    def is_on(self) -> bool:
        return self.size is not None if self.enabled is None else self.enabled


def as_expert_cache(value: Any) -> Any:
    """True, False and None stand for `enabled`."""
    return {"enabled": value} if isinstance(value, bool | None) else value


class DisaggregationConfig(Options):
    """Options of disaggregated serving, in which prefill instances compute prompts for a decode instance.

    Attributes:
        prefill: For each prefill instance, the options in which it differs from the decode instance.
        addresses: The prefill instances' HOST:PORT, if they are other processes. Otherwise they use this one's spare
            devices.
        timeout_seconds: After this long, a prompt goes to another prefill instance, or to the decode instance.
        max_tokens_in_buffer: For each instance, the most prompt tokens that may be in transit, or back and waiting.
    """

    prefill: list[dict[str, Any]] = Field([], max_length=1024)
    addresses: list[str] = Field([])
    timeout_seconds: Annotated[Real, Field(gt=0, le=10**6)] = 300.0
    max_tokens_in_buffer: Count = 32_768


class SpeculativeConfig(Options):
    """Options of speculative decoding.

    Attributes:
        method: `ngram` drafts by prompt lookup. `mtp` uses the model's multi-token prediction (draft) layer.
        num_speculative_tokens: The most draft tokens that a step verifies for one request.
        prompt_lookup_min: For `ngram`, the fewest tokens that count as a match.
        prompt_lookup_max: For `ngram`, a longer match length that is tried first.
    """

    method: Literal["ngram", "mtp"]
    num_speculative_tokens: Annotated[Count, Field(le=MAX_DRAFTS)] = 4
    prompt_lookup_min: Annotated[Count, Field(le=MAX_DRAFTS)] = 2
    prompt_lookup_max: Annotated[Count, Field(le=MAX_DRAFTS)] = 4


class EngineConfig(Options):
    """The engine's options.

    Attributes:
        kv_cache: A mapping with the cache's `manager`, `dtype`, `max_tokens` on each rank, and more.
        expert_cache: A mapping with the `size` of a cache of experts on each device, and more. By default only a model
            that does not fit gets one, and False refuses such a model.
        max_batch_size: Sequences running at once on each DP rank (vLLM's `max_num_seqs`).
        max_num_tokens: Tokens in one step on each DP rank. Longer prompts are prefilled in chunks. On a GPU the
            default is raised, as far as memory allows.
        max_seq_len: The longest prompt and completion together. By default, what the model and the memory allow.
        autotune: Tune the experts' kernels for every step size when the engine starts. Choices that were tuned earlier
            are used either way.
        load_balancer: The name of a balancer file, as TensorRT-LLM's, or a mapping with `num_slots` and
            `layer_updates_per_iter`.
        disaggregation: A mapping with a list of `prefill` instances' options, or with their `addresses`.
        speculative: A mapping with a `method`, `ngram` or `mtp`, and `num_speculative_tokens`.
    """

    kv_cache: KVCacheConfig = KVCacheConfig()
    expert_cache: Annotated[ExpertCacheConfig, pydantic.BeforeValidator(as_expert_cache)] = ExpertCacheConfig()
    max_batch_size: StepSize = 64
    max_num_tokens: StepSize = 512
    max_seq_len: Count | None = None
    autotune: bool = False
    load_balancer: Annotated[BalancerConfig | None, pydantic.BeforeValidator(read_balancer)] = None
    disaggregation: DisaggregationConfig | None = None
    speculative: SpeculativeConfig | None = None

    def with_cache_tokens(self, tokens: int) -> "EngineConfig":
        return EngineConfig(kv_cache=KVCacheConfig(max_tokens=tokens)).over(self)

    def with_expert_cache(self, size: int) -> "EngineConfig":
        return EngineConfig(expert_cache=ExpertCacheConfig(size=size)).over(self)

    @property
    def slots(self) -> int:
        """How many requests can run at once on a rank. Each takes at least one token of a step's budget."""
        return min(self.max_batch_size, self.max_num_tokens)

    @property
    def max_drafts(self) -> int:
        return self.speculative.num_speculative_tokens if self.speculative else 0

    @property
    def uses_draft_layer(self) -> bool:
        return self.speculative is not None and self.speculative.method == "mtp"


def resolve(options: Mapping[str, Any], model_defaults: Mapping[str, Any]) -> tuple[EngineConfig, dict[str, str]]:
    """Merge the user's engine options over the model's defaults. Also returns each dotted name's origin."""
    user = EngineConfig.among(options)
    cache = user.kv_cache.model_dump(exclude_unset=True)
    if cache.get("manager") == "auto":
        del cache["manager"]
    user, model = user.model_copy(update={"kv_cache": KVCacheConfig(**cache)}), EngineConfig(**model_defaults)
    origins = dict.fromkeys(flatten(user.over(model).model_dump()), "library")
    for origin, given in (("model", model), ("user", user)):
        origins |= {name: origin for name in flatten(given.model_dump(exclude_unset=True)) if name in origins}
    if cache.get("disk_cache_path") and not cache.get("disk_cache_size"):
        raise MoEJaxError("kv_cache.disk_cache_path needs a disk_cache_size, in bytes.")
    if tier := next((name for name in ("host_cache_size", "disk_cache_size") if cache.get(name)), None):
        if cache.get("manager") == "v1":
            raise MoEJaxError(f"kv_cache.{tier} needs manager 'v2', since 'v1' has no tiers.")
        if "manager" not in cache:
            model, origins["kv_cache.manager"] = EngineConfig(kv_cache=KVCacheConfig(manager="v2")).over(model), tier
    return user.over(model), origins
