"""Choosing the data-parallel (DP) rank on which a waiting request starts. Nothing here changes the scheduler."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moe_jax.engine.batch import Batch
from moe_jax.engine.cache.manager import CacheManager
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.request import Request, Status


class Choice(NamedTuple):
    """The rank chosen for a request, and how much of the request is already computed.

    Attributes:
        hit: How many of the request's tokens are in that rank's prefix cache.
        start: The first token to compute. It is later than `hit` if a prefill instance has computed more.
        waits: The request should start on this rank, but in a later step.
    """

    rank: int
    hit: int
    start: int
    waits: bool


def choose_rank(
    request: Request, batch: Batch, managers: Sequence[CacheManager], config: EngineConfig
) -> Choice | None:
    """Choose the rank with the longest prefix cache hit, unless it is overloaded. None if no rank has room."""
    sequence, pending = request.sequence, batch.by_rank(batch.pending)
    loads, backlogs = np.count_nonzero(batch.by_rank(batch.serial), 1).tolist(), pending.sum(1).tolist()
    ranks = [rank for rank, load in enumerate(loads) if load < batch.slots]
    if request.status is Status.SUSPENDED:
        home = request.slot // batch.slots
        if managers[home].match(sequence, request.reusable) >= request.computed:  # Resume where its KV is.
            ranks = [home] if home in ranks else []
    crowded = min(loads) + max(4, config.max_batch_size // 4)
    options = []
    for rank in ranks:
        manager, hit = managers[rank], managers[rank].match(sequence, request.reusable)
        start = max(hit, request.handoff.length if request.handoff else 0)
        more_is_coming = start == hit and _next_page_is_being_written(request, hit, batch, rank, manager)
        # A spare page for each running request keeps a newcomer from being preempted at once.
        fits = manager.cost(sequence, hit, start) + loads[rank] * len(manager.plan.groups) <= manager.available
        is_busy = backlogs[rank] >= config.max_num_tokens
        if more_is_coming or (fits and (hit > 0 or not is_busy)):
            preference = loads[rank] > crowded, -(hit + more_is_coming), loads[rank], backlogs[rank]
            options.append((preference, Choice(rank, hit, start, waits=more_is_coming or is_busy)))
    return min(options)[1] if options else None


def _next_page_is_being_written(request: Request, hit: int, batch: Batch, rank: int, manager: CacheManager) -> bool:
    """Whether a running request is about to compute this request's next page, which it could then reuse."""
    plan = manager.plan
    if plan.sequence_states:
        if not plan.num_snapshots:
            return False
        hit = manager.match_pages(request.sequence, request.reusable)  # A snapshot may come after the last of them.
    block = hit // plan.page_size
    end = (block + 1) * plan.page_size
    if end > request.reusable:
        return False
    own = slice(rank * batch.slots, (rank + 1) * batch.slots)
    key = request.sequence.key(block, plan)
    for other in batch.requests[own][(batch.next_advance[own] <= end) & (batch.length[own] >= end)]:
        has_key = len(other.tokens) >= end + plan.lookahead
        if other.sequence.published <= block and has_key and other.sequence.key(block, plan) == key:
            return True
    return False
