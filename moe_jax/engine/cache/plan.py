"""How a model's layers share one pool of pages."""

import dataclasses
import itertools
import math
from typing import NamedTuple

from moe_jax.engine.config import EngineConfig
from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig


class Group(NamedTuple):
    """Layers with one page table. Pages wholly behind `window` are given back."""

    layers: tuple[int, ...]
    window: int | None
    has_windowed_layer: bool


@dataclasses.dataclass(frozen=True)
class CachePlan:
    """Every group has the same number of layers, so a page of the pool can serve any group.

    The device has a buffer for each layer of one group: buffer `j` holds the `j`th layer of them all.
    """

    groups: tuple[Group, ...]
    page_size: int
    num_pages: int  # On each rank.
    chunk: int  # The most tokens that a sequence adds in a step.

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


def plan_cache(model: ModelConfig, engine: EngineConfig) -> CachePlan:
    cache, kinds = engine.kv_cache, dict[int | None, list[int]]()
    for layer in range(model.num_layers):
        kinds.setdefault(model.window_of(layer) if cache.manager == "v2" else None, []).append(layer)
    size = math.gcd(*map(len, kinds.values()))
    groups = tuple(
        Group(layers, window, any(map(model.window_of, layers)))
        for window, kind in kinds.items()
        for layers in itertools.batched(kind, size)
    )
    pages = -(-cache.max_tokens // cache.tokens_per_block) * len(groups)
    if pages * cache.tokens_per_block >= 2**31:
        raise MoEJaxError(f"kv_cache.max_tokens = {cache.max_tokens} is above the limit of {2**31 // len(groups) - 1}.")
    return CachePlan(groups, cache.tokens_per_block, pages, engine.max_num_tokens)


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
