"""The step and KV cache sizes that the commands choose on a GPU of their own: large steps, and the rest as cache.

`fit` plans by the same rule, so its verdict is what `serve` would do.
"""

from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import MAX_CACHE_ROWS, EngineConfig
from moe_jax.sizing.estimate import Deployment, Estimate, estimate
from moe_jax.sizing.gpus import Gpu, on_machines

# Ranks that hold tokens share the experts, so it is their tokens together that keep the tensor cores busy.
_TOKENS_IN_ALL, _TOKENS_ON_A_RANK = 8192, 2048
_CAUTION = 2  # Temporaries are only estimated, so they get this many times their size.
_STEP_SHARE = 0.35  # The most that a larger step may take of the memory that the weights leave.
_CACHE_SHARE = 0.9  # Of what the step leaves. The rest is for fragmentation, and for pages and experts on the move.
_CACHE_UNIT = 1024  # Tokens. A round size stays the same from run to run, and so do the compiled steps.


def as_served(deployment: Deployment, gpu: Gpu) -> Estimate:
    """The estimate on machines of this GPU, with the step and the cache that `serve` would have there."""
    found = estimate(deployment.with_layout(on_machines(deployment.runtime.layout, gpu)))
    return with_chosen_sizes(found, gpu.budget).with_cache_for(gpu)


def with_chosen_sizes(found: Estimate, free: int) -> Estimate:
    """`found` with `max_num_tokens` and the cache's size filled in where unset, for `free` bytes before loading."""
    if "max_num_tokens" not in found.deployment.engine.model_fields_set:
        found = found.with_engine(_largest_step(found, free))
    if not (engine := found.deployment.engine).kv_cache.has_size:
        found = found.with_engine(engine.with_cache_tokens(_cache_tokens(found, free)))
    return found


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
