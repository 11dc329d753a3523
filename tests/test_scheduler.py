"""The scheduler and the cache manager, against devices that are dictionaries."""

import ast
import collections
import dataclasses
import itertools
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import moe_jax
from moe_jax import SamplingParams
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.engine.batch import REJECTED, Samples
from moe_jax.engine.cache.manager import CacheManager
from moe_jax.engine.cache.pages import move_pages
from moe_jax.engine.cache.plan import CachePlan, Group, plan_cache
from moe_jax.engine.cache.tiers import Tiers
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.frontend.prompts import Prompt
from moe_jax.engine.request import Mailbox, Request, RequestMaker, Status
from moe_jax.engine.scheduler import Scheduler
from moe_jax.engine.stats import Clock, Stats
from moe_jax.text.tokenizer import Tokenizer

FULL, WINDOWED = Group((0,), None, False), Group((1,), 5, True)


def token_after(tokens):
    return sum(tokens) % 2


class World:
    """A row holds the hash of its salt, its group and every token that it depends on, so a wrong page cannot pass.

    Pages are found through a copy of the devices' table, which gets only the changes that the scheduler reports.
    """

    def __init__(
        self, groups=(FULL,), pages=64, ranks=1, tiers=lambda: None, reuse=True, plan=None, lookahead=0, **options
    ):
        self.config, self.stats = EngineConfig(**options), Stats()
        self.plan = plan or CachePlan(groups, 4, pages, self.config.max_num_tokens, lookahead=lookahead)
        self.managers = [CacheManager(self.plan, tiers(), reuse=reuse) for _ in range(ranks)]
        self.scheduler, self.hits, self.table = Scheduler(self.config, self.managers, self.stats, Clock()), {}, {}
        self.memory = np.zeros((ranks, self.plan.num_pages, self.plan.page_size), np.int64)
        self.maker = RequestMaker(types.SimpleNamespace(tokenizer=Tokenizer(None)), self.config, 0)
        self.numbers, self.requests = itertools.count(), self.scheduler.requests

    def read(self, pages):
        data = [[self.memory[rank, page].tobytes() for page in own] for rank, own in enumerate(pages)]
        return lambda: data

    def write(self, pages):
        for rank, own in enumerate(pages):
            for page, data in own.items():
                self.memory[rank, page] = np.frombuffer(data, np.int64)

    def add(self, tokens, new=10**6, salt=""):
        prompt = Prompt(None, list(tokens), SamplingParams(cache_salt=salt), len(tokens) + new)
        (request,) = self.maker.samples(prompt, next(self.numbers), Mailbox())
        self.scheduler.add(request)
        return request

    def remove(self, request):
        self.scheduler.finish(request, "error")

    def rank_of(self, request):
        return request.slot // self.config.slots

    def step(self, check=True, drafts=None):
        scheduler = self.scheduler
        scheduler.grow(may_preempt=True)
        scheduler.admit()
        if drafts:
            scheduler.reserve(3)
        lost, store = move_pages(self.managers, self, self.stats)
        for rank, pages in enumerate(lost):
            if pages:
                scheduler.discard(rank, pages)
        newcomers, grown = scheduler.take_changes()
        self.hits |= {request: hit for request, (hit, _) in newcomers.items()}
        for request, known in grown.items():
            for group, (pages, first) in enumerate(zip(request.sequence.pages, known, strict=True)):
                self.table |= {(request.slot, group, block): pages[block] for block in range(first, len(pages))}
        step = scheduler.batch.plan(self.config.max_num_tokens, drafts or {})
        lengths = [step.lengths[step.slots // self.config.slots == rank].tolist() for rank in range(len(self.managers))]
        assert max(map(sum, lengths)) <= self.config.max_num_tokens
        tokens = [self.run(step, entry) for entry in range(len(step.slots))] if check else [[0] * step.rows.sum()]
        scheduler.launched(step)
        store()
        scheduler.commit(step, Samples(np.array(list(itertools.chain(*tokens)), int)))
        return lengths

    def run(self, step, entry):
        """The tokens of its rows."""
        request, start, first = step.requests[entry], step.starts[entry], step.first_tokens[entry]
        tokens = request.tokens[:start] + step.tokens[first : first + step.lengths[entry]].tolist()
        drawn = [token_after(tokens[:end]) for end in range(len(tokens) + 1 - step.rows[entry], len(tokens) + 1)]
        after = [*tokens[1:], step.following[entry]]
        after[len(after) - len(drawn) :] = drawn
        for index, group in enumerate(self.plan.groups):
            for p in range(max(0, start + 1 - group.window) if group.window else 0, len(tokens)):
                page = self.table[request.slot, index, p // 4]
                row = self.rank_of(request), page, p % 4
                value = hash((request.sequence.salt, group, *tokens[: p + 1], after[p] * self.plan.lookahead))
                assert page == request.sequence.pages[index][p // 4] >= 0
                if p >= start:
                    assert self.managers[row[0]].users[page] == 1
                    self.memory[row] = value
                assert self.memory[row] == value
        drafts = step.drafts_of(entry, first)
        return [token if drawn[:row] == drafts[:row] else REJECTED for row, token in enumerate(drawn)]

    def check_books(self):
        running = [request for request in self.requests.values() if request.status is Status.RUNNING]
        for rank, manager in enumerate(self.managers):
            held = [page for r in running if self.rank_of(r) == rank for page in itertools.chain(*r.sequence.pages)]
            assert manager.users == collections.Counter(page for page in held if page >= 0)
            assert sorted([*manager.free, *manager.idle, *manager.users]) == list(range(self.plan.num_pages))


def lines_run(work):
    count = itertools.count()

    def trace(frame, event, arg):
        next(count)
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return next(count)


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
    assert [(world.rank_of(request), world.hits[request]) for request in followers[:6]] == [(1, 8)] * 5 + [(0, 0)]


def test_samples_wait_for_one_prefill_and_share_its_pages_but_not_across_salts():
    world = World()
    samples, other = [world.add(range(10)) for _ in range(3)], world.add(range(10), salt="x")
    assert [world.step()[0] for _ in range(2)] == [[10, 10], [1, 1, 2, 2]]
    assert len({tuple(request.sequence.pages[0][:2]) for request in samples}) == 1
    assert world.hits[other] == 0


@pytest.mark.parametrize("seed", range(48))
def test_no_history_leaks_or_double_books_a_page_or_reads_a_wrong_one(seed, tmp_path):
    rng, manager = np.random.default_rng(seed), ["v2", "v2", "v2", "v1"][seed % 4]
    groups = [(FULL,), (FULL, WINDOWED), (WINDOWED,)][seed % 3]
    host, disk = [(0, 3), (2, 6), (999, 0), (0, 0)][seed % 4]
    tiers = (lambda: Tiers(32, 32 * host, 32 * disk, tmp_path)) if manager == "v2" else lambda: None
    options = {"max_batch_size": 4, "max_num_tokens": 6, "kv_cache": {"manager": manager}}
    world = World(groups, 8 * len(groups), 2, tiers, reuse=seed % 5 > 0, lookahead=seed % 7 < 2, **options)
    longest, stems = min(40, world.plan.longest_sequence()), rng.integers(2, size=(3, 40))
    added = []
    for step in range(2000):
        if step < 150 and rng.random() < 0.3:
            prompt = [*stems[rng.integers(3), : rng.integers(20)].tolist(), 2]
            for _ in range(rng.integers(1, 3)):
                added.append(world.add(prompt, rng.integers(1, longest - len(prompt) + 1), str(rng.integers(2))))
        if world.requests and rng.random() < 0.03:
            world.remove(rng.choice(list(world.requests.values())))
        if disk and rng.random() < 0.1:
            world.managers[0].tiers._file.truncate(0)
        world.step(drafts={slot: rng.integers(2, size=3).tolist() for slot in range(8) if seed >= 24})
        world.check_books()
        if step > 150 and not world.requests:
            break
    assert not world.requests
    for request in added:
        ends = range(len(request.prompt.ids), len(request.tokens))
        assert [request.tokens[end] for end in ends] == [token_after(request.tokens[:end]) for end in ends]
        assert request.finish_reason == "error" or len(request.tokens) == request.prompt.max_length
    assert bool(world.stats.accepted_tokens) == (seed >= 24)
    assert world.stats.preemptions or groups == (WINDOWED,)
    assert host < 999 or seed % 5 == 0 or not world.stats.recomputed_tokens


def test_scheduling_work_does_not_grow_with_the_queue():
    def lines(waiting):
        world = World(max_batch_size=8)
        for i in range(waiting):
            world.add([i] * 9, 3)
        return lines_run(lambda: [world.step(check=False) for _ in range(20)])

    assert lines(5000) == lines(500)


def test_a_decode_steps_work_does_not_grow_with_the_context_and_barely_with_the_batch():
    def lines(requests, context):
        plan = CachePlan((FULL,), 32, requests * (context // 32 + 2), 2**20)
        world = World(plan=plan, max_batch_size=requests + 1, max_num_tokens=2**20)
        for i in range(requests):
            world.add([i] * context)
        world.add([0] * 4 * context)  # It shares a prefix, and has no room.
        for _ in range(3):
            world.step(check=False)
        return lines_run(lambda: world.step(check=False))

    assert lines(8, 4096) == lines(8, 256)
    assert lines(108, 256) - lines(8, 256) <= 2 * 100  # Each token is added to its list.


def test_only_the_scheduler_assigns_to_a_request():
    fields = {field.name for field in dataclasses.fields(Request)}
    writers = {
        path.name
        for path in Path(moe_jax.__file__).parent.glob("engine/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in fields
        if ast.unparse(node.value) not in ("self", "sequence")  # The cache's record of a request has a slot too.
    }
    assert writers == {"scheduler.py"}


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
        return world.scheduler.batch.cached[world.scheduler.batch.serial > 0].sum()

    assert most_tokens("v2") > 1.8 * most_tokens("v1") > 1.8 * 55_000
