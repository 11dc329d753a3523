"""The scheduler and the cache manager, against devices that are dictionaries."""

import collections
import itertools
import sys

import numpy as np
import pytest

from moe_jax.checkpoint.source import open_source
from moe_jax.engine.cache.manager import CacheManager
from moe_jax.engine.cache.plan import CachePlan, Group, plan_cache
from moe_jax.engine.cache.spilling import move_pages
from moe_jax.engine.cache.tiers import Tiers
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.scheduler import Request, Scheduler
from moe_jax.engine.stats import Stats

FULL, WINDOWED = Group((0,), None, False), Group((1,), 5, True)


class World:
    """A row holds the hash of its salt, its group and every token up to its own, so a wrong page cannot pass."""

    def __init__(self, groups=(FULL,), pages=64, ranks=1, tiers=lambda: None, reuse=True, plan=None, **options):
        self.config, self.stats = EngineConfig(**options), Stats()
        self.plan = plan or CachePlan(groups, 4, pages, self.config.max_num_tokens)
        self.managers = [CacheManager(self.plan, tiers(), reuse=reuse) for _ in range(ranks)]
        self.scheduler, self.requests, self.hits = Scheduler(self.config, self.managers, self.stats), [], {}
        self.memory = np.zeros((ranks, self.plan.num_pages, self.plan.page_size), np.int64)

    def read(self, pages):
        data = [[self.memory[rank, page].tobytes() for page in own] for rank, own in enumerate(pages)]
        return lambda: data

    def write(self, pages):
        for rank, own in enumerate(pages):
            for page, data in own.items():
                self.memory[rank, page] = np.frombuffer(data, np.int64)

    def add(self, tokens, new=sys.maxsize, salt=b""):
        self.requests.append(request := Request(list(tokens), salt, max_length=len(tokens) + new))
        self.scheduler.add(request)
        return request

    def remove(self, request):
        self.requests.remove(request)
        self.scheduler.remove(request)

    def step(self, check=True):
        self.scheduler.grow(may_preempt=True)
        self.hits |= dict(self.scheduler.admit())
        lost, store = move_pages(self.managers, self, self.stats)
        for rank, pages in enumerate(lost):
            self.scheduler.discard(rank, pages)
        plan = self.scheduler.plan()
        for rank, share in enumerate(plan):
            assert len(share) <= self.config.max_batch_size
            assert sum(work.length for work in share) <= self.config.max_num_tokens
            for work in share if check else ():
                self.run(rank, work)
        self.scheduler.launched(plan)
        store()
        for request, _, _, draws in itertools.chain(*plan):
            if draws:
                request.unread -= 1
                request.tokens.append(sum(request.tokens) % 2)
            if len(request.tokens) == request.max_length:
                self.remove(request)
        return [[work.length for work in share] for share in plan]

    def run(self, rank, work):
        request, start, length, _ = work
        for group, pages in zip(self.plan.groups, request.pages, strict=True):
            for p in range(max(0, start + 1 - group.window) if group.window else 0, start + length):
                row, value = (rank, pages[p // 4], p % 4), hash((request.salt, group, *request.tokens[: p + 1]))
                assert pages[p // 4] >= 0
                if p >= start:
                    assert self.managers[rank].users[pages[p // 4]] == 1
                    self.memory[row] = value
                assert self.memory[row] == value

    def check_books(self):
        for rank, manager in enumerate(self.managers):
            held = [page for r in self.requests if r.rank == rank for page in itertools.chain(*r.pages) if page >= 0]
            assert manager.users == collections.Counter(held)
            assert sorted([*manager.free, *manager.idle, *manager.users]) == list(range(self.plan.num_pages))


def test_a_long_prompt_is_chunked_while_others_keep_decoding():
    world = World(max_num_tokens=8)
    world.add([1] * 2), world.add([2] * 15)
    assert [world.step()[0] for _ in range(4)] == [[2, 6], [1, 7], [1, 2], [1, 1]]


def test_requests_spread_over_ranks_and_a_waiting_one_takes_a_freed_place():
    world = World(ranks=2, max_batch_size=1)
    first, *_ = (world.add([length] * length) for length in (3, 4, 5))
    assert world.step() == [[3], [4]]
    world.remove(first)
    assert world.step() == [[5], [1]]


def test_a_request_follows_its_prefix_unless_that_rank_is_overloaded():
    world = World(ranks=2, max_batch_size=16)
    world.add([7] * 3), world.add(range(9))
    world.step()
    followers = [world.add([*range(8), i]) for i in range(7)]
    world.step()
    assert [(request.rank, world.hits[request]) for request in followers[:6]] == [(1, 8)] * 5 + [(0, 0)]


def test_samples_wait_for_one_prefill_and_share_its_pages_but_not_across_salts():
    world = World()
    samples, other = [world.add(range(10)) for _ in range(3)], world.add(range(10), salt=b"x")
    assert [world.step()[0] for _ in range(2)] == [[10, 10], [1, 1, 2, 2]]
    assert len({tuple(request.pages[0][:2]) for request in samples}) == 1
    assert world.hits[other] == 0


@pytest.mark.parametrize("seed", range(48))
def test_no_history_leaks_or_double_books_a_page_or_reads_a_wrong_one(seed, tmp_path):
    rng, manager = np.random.default_rng(seed), ["v2", "v2", "v2", "v1"][seed % 4]
    groups = [(FULL,), (FULL, WINDOWED), (WINDOWED,)][seed % 3]
    host, disk = [(0, 3), (2, 6), (999, 0), (0, 0)][seed % 4]
    tiers = (lambda: Tiers(32, 32 * host, 32 * disk, tmp_path)) if manager == "v2" else lambda: None
    options = {"max_batch_size": 4, "max_num_tokens": 6, "kv_cache": {"manager": manager}}
    world = World(groups, 8 * len(groups), 2, tiers, reuse=seed % 5 > 0, **options)
    longest, stems = min(40, world.plan.longest_sequence()), rng.integers(2, size=(3, 40))
    for step in range(2000):
        if step < 150 and rng.random() < 0.3:
            prompt = [*stems[rng.integers(3), : rng.integers(20)].tolist(), 2]
            for _ in range(rng.integers(1, 3)):
                world.add(prompt, rng.integers(1, longest - len(prompt) + 1), bytes(rng.integers(2)))
        if world.requests and rng.random() < 0.03:
            world.remove(rng.choice(world.requests))
        if disk and rng.random() < 0.1:
            world.managers[0].tiers._file.truncate(0)
        world.step()
        world.check_books()
        if step > 150 and not world.requests:
            break
    assert not world.requests
    assert world.stats.preemptions or groups == (WINDOWED,)
    assert host < 999 or seed % 5 == 0 or not world.stats.recomputed_tokens


def test_scheduling_work_does_not_grow_with_the_queue():
    def lines_run(waiting):
        world, count = World(max_batch_size=8), itertools.count()
        for i in range(waiting):
            world.add([i] * 9, 3)

        def trace(frame, event, arg):
            next(count)
            return trace

        sys.settrace(trace)
        try:
            for _ in range(20):
                world.step(check=False)
        finally:
            sys.settrace(None)
        return next(count)

    assert lines_run(5000) == lines_run(500)


def test_v2_holds_nearly_twice_the_tokens_of_gpt_oss_in_the_same_bytes():
    def most_tokens(manager):
        options = {"kv_cache": {"manager": manager, "max_tokens": 65_536}, "max_num_tokens": 512}
        plan = plan_cache(open_source("gpt-oss-120b").config, EngineConfig(**options))
        assert plan.num_pages * len(plan.groups[0].layers) == 36 * 2048
        world = World(plan=plan, **options)
        for i in range(40):
            world.add([i] * 4000)
        for _ in range(270):
            world.step(check=False)
        return sum(request.cached for request in world.requests)

    assert most_tokens("v2") > 1.8 * most_tokens("v1") > 1.8 * 55_000
