"""The sizes of a step and of the caches, where the user gave none. `LLM`, the commands and `fit` share these rules.

The pool has a limit, and starts with part of it. On a GPU the limit is most of what the weights and a large step leave.
On a CPU, or beside a model that the user loaded, the memory has other uses, so the limit is the longest sequence.
An expert cache takes most of what the other weights leave, and then counts among the weights.
"""

from collections.abc import Sequence

import jax

from moe_jax.checkpoint.memory import bytes_on_a_device, check_gpu_room, device_memory
from moe_jax.engine.cache.experts import expert_cache_bytes
from moe_jax.engine.cache.pages import free_bytes, page_bytes, tokens_that_fit
from moe_jax.engine.cache.plan import plan_cache, slot_bytes
from moe_jax.engine.cache.tiers import check_tiers
from moe_jax.engine.config import MAX_CACHE_ROWS, EngineConfig
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.engine.memory import Estimate
from moe_jax.engine.sampling.sampler import table_bytes
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.models.draft import DraftLayer
from moe_jax.moe.offload.disk import STAGING_BYTES

# Ranks that hold tokens share the experts, so it is their tokens together that keep the tensor cores busy.
_TOKENS_IN_ALL, _TOKENS_ON_A_RANK = 8192, 2048
_CAUTION = 2  # Temporaries are only estimated, so they get this many times their size.
_STEP_SHARE = 0.35  # The most that a larger step may take of the memory that the weights leave.
_CACHE_SHARE = 0.9  # Of what the step leaves. The rest is for fragmentation, and for pages and experts on the move.
_CACHE_UNIT = 1024  # Tokens. A round size stays the same from run to run, and so do the compiled steps.
_EXPERTS_SHARE_ON_GPU = 0.8  # Of what the other weights leave. The rest allows large steps, which share their reads.
_EXPERTS_SHARE = 0.95  # Of what is left after everything else.
_PROGRAM_BYTES = 2**29  # On a CPU, compiling and the compiled steps take the same memory as the weights.


def sized_for_gpu(found: Estimate, free: int) -> Estimate:
    """`found` with `max_num_tokens` and the caches' sizes filled in where unset, for `free` bytes before loading."""
    if found.deployment.engine.expert_cache.is_on and not found.offloaded_bytes:
        found = with_expert_cache(found, free, on_gpu=True)
    if "max_num_tokens" not in found.deployment.engine.model_fields_set:
        found = found.with_engine(_largest_step(found, free))
    if not (engine := found.deployment.engine).kv_cache.has_size:
        found = found.with_engine(engine.with_cache_tokens(_cache_tokens(found, free)))
    return found


def needs_expert_cache(found: Estimate, free: int) -> bool:
    """Whether the model gets a cache unasked: it does not fit, with the least KV cache, and a cache would help."""
    deployment, needed = found.deployment, found.total_bytes - found.cache_bytes + _CACHE_UNIT * found.token_bytes
    options = deployment.engine.expert_cache
    is_open = options.enabled is None and options.size is None and not deployment.offload_obstacle()
    return is_open and needed - found.routed_bytes < free < needed


def with_expert_cache(found: Estimate, free: int, *, on_gpu: bool) -> Estimate:
    """`found` with an expert cache of the given size, or else of all that `free` bytes before loading can spare."""
    found.deployment.check_can_offload()
    if (engine := found.deployment.engine).expert_cache.size is not None:
        return found.with_expert_cache(engine.expert_cache.size)
    bare = found.with_expert_cache(0)
    left = free - sum(bare.weight_bytes.values()) - bare.slot_bytes
    others = (first_pool(engine) or engine.kv_cache.max_tokens) * bare.token_bytes + _CAUTION * bare.temporary_bytes
    size = _EXPERTS_SHARE * (left - others - (0 if on_gpu else _PROGRAM_BYTES + STAGING_BYTES))
    size = int(min(size, _EXPERTS_SHARE_ON_GPU * left) if on_gpu else size)
    if size < found.token_expert_bytes // len(found.deployment.config.moe_layer_ids):
        raise MoEJaxError(
            f"There is no room for an expert cache: of {free / 1e9:,.1f} GB that are free, the other weights take "
            f"{(free - left) / 1e9:,.1f} GB, and the KV cache and a step {others / 1e9:,.1f} GB. Free some memory, or "
            "lower kv_cache.max_tokens or max_num_tokens."
        )
    unit = 1 << max(0, size.bit_length() - 6)  # A round size stays the same when the free memory changes a little.
    return found.with_expert_cache(min(size // unit * unit, found.routed_bytes))


def _largest_step(found: Estimate, free: int) -> EngineConfig:
    engine = found.deployment.engine
    tokens = max(_TOKENS_ON_A_RANK, _TOKENS_IN_ALL // found.deployment.runtime.partition.size("tokens"))
    while tokens > engine.max_num_tokens:
        if _step_fits(found.with_engine(larger := engine.model_copy(update={"max_num_tokens": tokens})), engine, free):
            return larger
        tokens //= 2
    return engine


def _step_fits(guess: Estimate, usual: EngineConfig, free: int) -> bool:
    model, engine = guess.deployment.config, guess.deployment.engine
    left = free - sum(guess.weight_bytes.values()) - guess.slot_bytes
    if fraction := engine.kv_cache.free_gpu_memory_fraction:
        room = left * (1 - fraction)
    elif engine.kv_cache.has_size:
        # A sliding window holds a whole step's pages, which a given cache must not take from its longest sequence.
        before, after = (plan_cache(model, one).longest_sequence() for one in (usual, engine))
        if after < min(before, model.max_positions):
            return False
        room = left - guess.cache_bytes
    else:
        room = left * _STEP_SHARE
    return _CAUTION * guess.temporary_bytes <= room


def _cache_tokens(guess: Estimate, free: int) -> int:
    """The cache size to choose, in tokens. It is at least `_CACHE_UNIT`; if that does not fit, loading reports it."""
    model, engine = guess.deployment.config, guess.deployment.engine
    left = free - sum(guess.weight_bytes.values()) - guess.slot_bytes
    cautious = int(_CACHE_SHARE * (left - _CAUTION * guess.temporary_bytes)) // guess.token_bytes
    # A small model could hold far more than a full batch of its longest sequences, and more than a pool can number.
    useful = min(engine.max_batch_size * model.max_positions, MAX_CACHE_ROWS // len(plan_cache(model, engine).groups))
    # The margins never push the size below the default, or below a given max_seq_len, as long as that much fits.
    wanted = max(engine.kv_cache.max_tokens, engine.max_seq_len or 0)
    least = min(wanted + -wanted % _CACHE_UNIT, (left - guess.temporary_bytes) // guess.token_bytes)
    return max(1, max(min(cautious, useful), least) // _CACHE_UNIT) * _CACHE_UNIT


def check_sizes(model: Model, config: EngineConfig, draft: DraftLayer | None) -> None:
    """Raise if the cache and the tables cannot fit on a device. The model's weights may be abstract."""
    cache, plan = config.kv_cache, plan_cache(model.config, config)
    check_tiers(cache, size := page_bytes(model, plan))
    needed, memory = size * plan.num_pages // model.runtime.partition.size("dense"), device_memory()
    fixed = slot_bytes(plan, model.runtime) + table_bytes(config, model.config.vocab_size)
    fixed += sum(map(bytes_on_a_device, jax.tree.leaves(draft)))
    check_gpu_room(model, fixed + (0 if cache.free_gpu_memory_fraction else needed), expert_cache_bytes(model))
    if needed > memory and not cache.free_gpu_memory_fraction:
        raise MoEJaxError(
            f"kv_cache.max_tokens = {cache.max_tokens} takes {needed / 1e9:,.1f} GB on a device, which has "
            f"{memory / 1e9:,.1f} GB. Lower it."
        )


def sized_after_loading(model: Model, config: EngineConfig) -> EngineConfig:
    """Turn a share of the free memory into tokens. If the limit is still open, take the longest sequence that fits."""
    cache, plan = config.kv_cache, plan_cache(model.config, config)
    if fraction := cache.free_gpu_memory_fraction:
        if not (tokens := tokens_that_fit(model, plan, free := _free_beside(model), fraction)):
            raise MoEJaxError(f"free_gpu_memory_fraction = {fraction} of {free:,} bytes holds no page.")
        most = cache.max_tokens if "max_tokens" in cache.model_fields_set else tokens
        return config.with_cache_tokens(min(tokens, most))
    if cache.has_size or (wanted := config.max_seq_len or model.config.max_positions) <= cache.max_tokens:
        return config
    fits = tokens_that_fit(model, plan, _free_beside(model))
    sized = config.with_cache_tokens(max(cache.max_tokens, min(wanted, fits)))
    if config.max_seq_len and (longest := plan_cache(model.config, sized).longest_sequence()) < wanted:
        raise MoEJaxError(f"max_seq_len = {wanted} is more than the free memory can cache, which is {longest} tokens.")
    return sized


def _free_beside(model: Model) -> int:
    """The free memory of a device, less any expert cache, which is still to be allocated."""
    return max(0, free_bytes(model.runtime.partition) - expert_cache_bytes(model))


def first_pool(given: EngineConfig) -> int | None:
    """The tokens that the pool starts with, or None for all of its limit, which a given size and handoffs need."""
    if given.kv_cache.has_size or given.disaggregation:
        return None
    return max(given.kv_cache.max_tokens, given.max_seq_len or 0)


def sized_for_prompts(config: EngineConfig, prompts: Sequence[Prompt], context: int) -> EngineConfig:
    """Shrink the pool to what these prompts can use, in powers of two so that later runs reuse the compilations."""
    cache, longest = config.kv_cache, max(prompt.max_length for prompt in prompts)
    if longest > cache.max_tokens and not (cache.has_size or config.max_seq_len):
        return config  # The pool grows if the replies turn out that long.
    usable = sum((prompt.max_length + cache.tokens_per_block) * prompt.params.n for prompt in prompts)
    least = config.max_seq_len or 0
    tokens = min(max(cache.max_tokens, least), _power_of_two(max(usable, least, _CACHE_UNIT)))
    # Page tables are as wide as the longest allowed sequence, which with a GPU's large cache is very long.
    width = _power_of_two(max(8192, longest))
    if width < min(tokens, context) and not (config.max_seq_len or config.disaggregation):
        config = config.model_copy(update={"max_seq_len": width})
    return config.with_cache_tokens(tokens)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
