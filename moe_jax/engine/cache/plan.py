"""How a model's layers share one pool of pages."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moe_jax.engine.config import EngineConfig, KVCacheConfig
from moe_jax.errors import MoEJaxError
from moe_jax.kernels.paged_attention.batch import FP8
from moe_jax.models.config import ModelConfig
from moe_jax.models.mixers.state import PagedState, SequenceState
from moe_jax.moe.runtime import Runtime


class Group(NamedTuple):
    """Layers that share a page table, as in vLLM's KV cache groups. Pages wholly behind `window` are freed."""

    layers: tuple[int, ...]
    window: int | None
    has_windowed_layer: bool


class Stack(NamedTuple):
    """Consecutive buffers of the same format. Their rows are copied off the devices as one array per field."""

    format: PagedState
    buffers: range


@dataclasses.dataclass(frozen=True)
class CachePlan:
    """The layout of a model's KV cache: its groups of layers, its buffers and their sizes.

    Every group has the same number of layers of each format, so any page of the pool can serve any group. Buffer `j`
    holds the `j`th layer of every group.
    """

    groups: tuple[Group, ...]
    page_size: int
    num_pages: int  # On each rank.
    chunk: int  # The most tokens that a sequence adds in a step.
    stacks: tuple[Stack, ...] = ()  # In the order in which the model first uses their formats.
    own_formats: tuple[tuple[int, PagedState], ...] = ()  # By layer: the rows that it reads its pages as.
    sequence_states: tuple[tuple[int, SequenceState], ...] = ()  # By layer, for those that have one.
    num_slots: int = 0  # Rows of those states on each rank: one for each running sequence.
    num_snapshots: int = 0  # Further rows, for snapshots of those states.
    lookahead: int = 0  # How many later tokens a cached row depends on: 1 with an MTP draft layer, otherwise 0.

    @property
    def num_buffers(self) -> int:
        """The number of paged buffers, which is the number of layers in a group."""
        return len(self.groups[0].layers)

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page(self, group: Group, position: int) -> int:
        """The earliest page that a query at `position`, or any later one, reads."""
        return 0 if group.window is None else max(0, position + 1 - group.window) // self.page_size

    def pages_to_decode(self, length: int) -> int:
        return sum(self.pages(length) - self.first_page(group, length - 1) for group in self.groups)

    def longest_sequence(self) -> float:
        """The length of the longest sequence that fits, with chunked prefill, when it has the pool to itself."""
        windows = [self.pages(group.window - 1 + self.chunk) + 1 for group in self.groups if group.window]
        left, growing = self.num_pages - sum(windows), len(self.groups) - len(windows)
        beyond = left // growing if growing else math.inf if left >= 0 else 0
        return max(self.num_pages // len(self.groups), beyond) * self.page_size


def slot_bytes(plan: CachePlan, runtime: Runtime) -> int:
    """Return the bytes that the sequences' states and their snapshots take on one device."""
    return (plan.num_slots + plan.num_snapshots) * sum(state.device_bytes(runtime) for _, state in plan.sequence_states)


def stored_format(state: PagedState, cache: KVCacheConfig) -> PagedState:
    """Return the format in which a layer's rows are stored, with no window. A `dtype` of None is the compute type."""
    dtype = FP8 if state.dtype is None and cache.dtype == "fp8" else state.dtype
    return dataclasses.replace(state, dtype=dtype, window=None, own_row=None)


def _own_format(state: PagedState, cache: KVCacheConfig) -> PagedState:
    format, own = stored_format(state, cache), state.own_row
    return dataclasses.replace(format, keys=own, values=own) if own else format


def _deal(layers: Sequence[int], kinds: Mapping[int, int], count: int) -> list[tuple[int, ...]]:
    """Split `layers` into `count` groups with equally many layers of each kind, each sorted by kind."""
    groups: list[tuple[int, ...]] = [()] * count
    for kind in sorted(set(kinds.values())):
        own = [layer for layer in layers if kinds[layer] == kind]
        size = len(own) // count
        groups = [(*group, *own[g * size : (g + 1) * size]) for g, group in enumerate(groups)]
    return groups


def _group_layers(windows: Mapping[int, int | None], kinds: Mapping[int, int], *, by_window: bool) -> tuple[Group, ...]:
    """Group the layers by sliding window. `kinds` maps each layer to the number of its format.

    Groups can share a pool only if they have the same mix of formats. If they would not, or without `by_window`, all
    layers form one group, which frees no pages behind a window.
    """
    classes: dict[int | None, list[int]] = {}
    for layer, window in windows.items():
        classes.setdefault(window, []).append(layer)
    whole = collections.Counter(kinds.values())
    mixes = [collections.Counter(kinds[layer] for layer in layers) for layers in classes.values()]
    alike = all(mix[kind] * len(kinds) == whole[kind] * mix.total() for mix in mixes for kind in whole)
    if not by_window or not alike:
        (everything,) = _deal(list(kinds), kinds, 1)
        return (Group(everything, None, any(windows.values())),)
    size = math.gcd(*map(len, classes.values()))
    return tuple(
        Group(group, window, window is not None)
        for window, layers in classes.items()
        for group in _deal(layers, kinds, len(layers) // size)
    )


def with_draft_layer(model: ModelConfig, engine: EngineConfig) -> ModelConfig:
    """Return the model's config with the MTP draft layer, if the engine uses one, counted as one more layer."""
    return model.with_draft_layer() if engine.uses_draft_layer else model


def with_whole_pools(model: ModelConfig, engine: EngineConfig) -> EngineConfig:
    """Return the options with pages that hold whole pools, if the model keeps one row for a pool of tokens."""
    states = with_draft_layer(model, engine).paged_states.values()
    pool = math.lcm(*(row.tokens for state in states for row in state.fields.values()))
    if not (spare := -engine.kv_cache.tokens_per_block % pool):
        return engine
    cache = engine.kv_cache.model_copy(update={"tokens_per_block": engine.kv_cache.tokens_per_block + spare})
    return engine.model_copy(update={"kv_cache": cache})


def plan_cache(model: ModelConfig, engine: EngineConfig) -> CachePlan:
    cache, whole = engine.kv_cache, with_draft_layer(model, engine)
    # A draft layer runs over a step's drafts, and then as far again to make the next ones.
    fixed = whole.sequence_states(2 * engine.max_drafts) | model.sequence_states(engine.max_drafts)
    if not (paged := whole.paged_states):
        raise MoEJaxError("The engine needs at least one layer with pages, and this model has none. Keep more layers.")
    numbers: dict[PagedState, int] = {}
    kinds = {layer: numbers.setdefault(stored_format(state, cache), len(numbers)) for layer, state in paged.items()}
    windows = {layer: state.window for layer, state in paged.items()}
    groups = _group_layers(windows, kinds, by_window=cache.manager == "v2")
    in_buffers = [kinds[layer] for layer in groups[0].layers]
    stacks = tuple(
        Stack(format, range(bisect.bisect_left(in_buffers, kind), bisect.bisect_right(in_buffers, kind)))
        for format, kind in numbers.items()
    )
    pages = -(-cache.max_tokens // cache.tokens_per_block) * len(groups)
    if pages * cache.tokens_per_block >= 2**31:
        raise MoEJaxError(f"kv_cache.max_tokens = {cache.max_tokens} is above the limit of {2**31 // len(groups) - 1}.")
    return CachePlan(
        groups,
        page_size=cache.tokens_per_block,
        num_pages=pages,
        chunk=engine.max_num_tokens,
        stacks=stacks,
        own_formats=tuple((layer, _own_format(state, cache)) for layer, state in paged.items()),
        sequence_states=tuple(fixed.items()),
        num_slots=engine.slots,
        num_snapshots=cache.state_snapshots if fixed and cache.enable_block_reuse else 0,
        lookahead=int(engine.uses_draft_layer),
    )


def seq_len_limit(model: ModelConfig, engine: EngineConfig, *, is_sized: bool = True) -> tuple[int, str]:
    """Return the longest sequence allowed, and the name of what limits it. The pool counts only if `is_sized`."""
    pool = plan_cache(model, engine).longest_sequence() if is_sized else math.inf
    limit = int(min(pool, model.max_positions))
    cause = "kv_cache.max_tokens" if pool < model.max_positions else "the model's context length"
    if engine.max_seq_len is None:
        return limit, cause
    if engine.max_seq_len > limit:
        raise MoEJaxError(f"max_seq_len = {engine.max_seq_len} is more than {cause}, which is {limit}.")
    return engine.max_seq_len, "max_seq_len"
