"""How a model's layers share one pool of pages."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from moe_jax.engine.config import EngineConfig, KVCacheConfig
from moe_jax.errors import MoEJaxError
from moe_jax.kernels.paged_attention.storage import FP8
from moe_jax.models.config import ModelConfig
from moe_jax.models.state import PagedState


class Group(NamedTuple):
    """Layers with one page table. Pages wholly behind `window` are given back."""

    layers: tuple[int, ...]
    window: int | None
    has_windowed_layer: bool


class Stack(NamedTuple):
    """Neighbouring buffers of one format. Their rows leave the devices as one array for each field."""

    format: PagedState
    buffers: range


@dataclasses.dataclass(frozen=True)
class CachePlan:
    """Every group has the same number of layers of each format, so a page of the pool can serve any group.

    The device has a buffer for each layer of one group: buffer `j` holds the `j`th layer of them all.
    """

    groups: tuple[Group, ...]
    page_size: int
    num_pages: int  # On each rank.
    chunk: int  # The most tokens that a sequence adds in a step.
    stacks: tuple[Stack, ...] = ()  # In the order in which the model first uses their formats.

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page(self, group: Group, position: int) -> int:
        """The earliest page that a query at `position`, or any later one, reads."""
        return 0 if group.window is None else max(0, position + 1 - group.window) // self.page_size

    def pages_to_decode(self, length: int) -> int:
        return sum(self.pages(length) - self.first_page(group, length - 1) for group in self.groups)

    def longest_sequence(self) -> float:
        """One that can be read in chunks with the pool to itself."""
        windows = [self.pages(group.window - 1 + self.chunk) + 1 for group in self.groups if group.window]
        left, growing = self.num_pages - sum(windows), len(self.groups) - len(windows)
        beyond = left // growing if growing else math.inf if left >= 0 else 0
        return max(self.num_pages // len(self.groups), beyond) * self.page_size


def stored_format(state: PagedState, cache: KVCacheConfig) -> PagedState:
    """How a layer's rows are stored, whatever its window. A `dtype` of None now means the compute type."""
    dtype = FP8 if state.dtype is None and cache.dtype == "fp8" else state.dtype
    return dataclasses.replace(state, dtype=dtype, window=None)


def _deal(layers: Sequence[int], kinds: Sequence[int], count: int) -> list[tuple[int, ...]]:
    """`count` groups that share out each kind of layer equally, each sorted by kind."""
    groups: list[tuple[int, ...]] = [()] * count
    for kind in sorted(set(kinds)):
        own = [layer for layer in layers if kinds[layer] == kind]
        size = len(own) // count
        groups = [(*group, *own[g * size : (g + 1) * size]) for g, group in enumerate(groups)]
    return groups


def _group_layers(windows: Sequence[int | None], kinds: Sequence[int], *, by_window: bool) -> tuple[Group, ...]:
    """`kinds` numbers each layer's format.

    Groups can trade pages only if they are alike. So where the layers of one window have another mix of formats than
    the rest, all form one group, which gives nothing back.
    """
    classes: dict[int | None, list[int]] = {}
    for layer, window in enumerate(windows):
        classes.setdefault(window, []).append(layer)
    whole = collections.Counter(kinds)
    mixes = [collections.Counter(kinds[layer] for layer in layers) for layers in classes.values()]
    alike = all(mix[kind] * len(kinds) == whole[kind] * mix.total() for mix in mixes for kind in whole)
    if not by_window or not alike:
        (everything,) = _deal(range(len(kinds)), kinds, 1)
        return (Group(everything, None, any(windows)),)
    size = math.gcd(*map(len, classes.values()))
    return tuple(
        Group(group, window, window is not None)
        for window, layers in classes.items()
        for group in _deal(layers, kinds, len(layers) // size)
    )


def plan_cache(model: ModelConfig, engine: EngineConfig) -> CachePlan:
    cache, states = engine.kv_cache, model.states
    numbers: dict[PagedState, int] = {}
    kinds = [numbers.setdefault(stored_format(state, cache), len(numbers)) for state in states]
    groups = _group_layers([state.window for state in states], kinds, by_window=cache.manager == "v2")
    in_buffers = [kinds[layer] for layer in groups[0].layers]
    stacks = tuple(
        Stack(format, range(bisect.bisect_left(in_buffers, kind), bisect.bisect_right(in_buffers, kind)))
        for format, kind in numbers.items()
    )
    pages = -(-cache.max_tokens // cache.tokens_per_block) * len(groups)
    if pages * cache.tokens_per_block >= 2**31:
        raise MoEJaxError(f"kv_cache.max_tokens = {cache.max_tokens} is above the limit of {2**31 // len(groups) - 1}.")
    return CachePlan(groups, cache.tokens_per_block, pages, engine.max_num_tokens, stacks)


def seq_len_limit(model: ModelConfig, engine: EngineConfig) -> tuple[int, str]:
    """The longest sequence, and the name of what limits it."""
    pool = plan_cache(model, engine).longest_sequence()
    limit, cause = (
        (int(pool), "kv_cache.max_tokens")
        if pool < model.max_positions
        else (model.max_positions, "the model's context length")
    )
    if engine.max_seq_len is None:
        return limit, cause
    if engine.max_seq_len > limit:
        raise MoEJaxError(f"max_seq_len = {engine.max_seq_len} is more than {cause}, which is {limit}.")
    return engine.max_seq_len, "max_seq_len"
