"""The scheduler, against a cache that is a dictionary."""

import numpy as np
import pytest

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.scheduler import Request, Scheduler


def lengths(plan):
    return [[work.length for work in share] for share in plan]


def advance(plan):
    for request, length in (work for share in plan for work in share):
        request.cached += length
        if not request.pending:
            request.tokens.append(0)


def test_a_long_prompt_is_chunked_while_others_keep_decoding():
    scheduler, steps = Scheduler(EngineConfig(max_num_tokens=8), 1), []
    for length in (2, 15):
        scheduler.add(Request([1] * length))
    for _ in range(4):
        steps += lengths(plan := scheduler.schedule())
        advance(plan)
    assert steps == [[2, 6], [1, 7], [1, 2], [1, 1]]


def test_requests_spread_over_ranks_and_a_waiting_one_takes_a_freed_place():
    scheduler = Scheduler(EngineConfig(max_batch_size=1), 2)
    requests = [Request([1] * length) for length in (3, 4, 5)]
    for request in requests:
        scheduler.add(request)
    assert lengths(plan := scheduler.schedule()) == [[3], [4]]
    advance(plan)
    scheduler.remove(requests[0])
    assert lengths(scheduler.schedule()) == [[5], [1]]


@pytest.mark.parametrize("seed", range(20))
def test_under_pressure_every_request_finishes_and_reads_only_its_own_pages(seed):
    rng, page = np.random.default_rng(seed), 4
    config = EngineConfig(max_batch_size=4, max_num_tokens=6, kv_cache={"tokens_per_block": page, "max_tokens": 24})
    scheduler, cache, final = Scheduler(config, 2), {}, {}
    for _ in range(12):
        scheduler.add(request := Request([1] * rng.integers(1, 12)))
        final[request] = rng.integers(len(request.tokens) + 1, 25)
    for _ in range(1000):
        plan = scheduler.schedule()
        for rank, share in enumerate(plan):
            assert len(share) <= 4
            assert sum(work.length for work in share) <= 6
            for request, length in share:
                rows = [(rank, request.pages[p // page], p % page) for p in range(request.cached + length)]
                cache |= {row: (request, p) for p, row in enumerate(rows) if p >= request.cached}
                assert [cache[row] for row in rows] == [(request, p) for p in range(len(rows))]
        advance(plan)
        for request in [request for request in final if len(request.tokens) == final[request]]:
            scheduler.remove(request)
            del final[request]
    assert not final
    assert {page for _, page, _ in cache} <= set(range(6))
    scheduler.add(Request([1] * 23))  # It needs every page, so none has leaked.
    assert lengths(scheduler.schedule()) == [[6], []]
