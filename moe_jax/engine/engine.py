"""The engine's step: schedule, launch, and read the previous step's results. Only the `Loop`'s thread runs this."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from jax.profiler import StepTraceAnnotation, TraceAnnotation

from moe_jax.checkpoint.copying import copy_weights
from moe_jax.engine.balancing import Balancer, Recorder
from moe_jax.engine.cache.manager import CacheManager
from moe_jax.engine.cache.pages import free_bytes, move_pages, page_bytes, tokens_that_fit
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.cache.tiers import make_tiers
from moe_jax.engine.compilation_cache import keeping_all
from moe_jax.engine.config import MAX_DRAFTS, EngineConfig
from moe_jax.engine.disaggregation.dispatch import Dispatcher, Instance
from moe_jax.engine.disaggregation.handoff import KVTransfer
from moe_jax.engine.request import Fault, Request, RequestId
from moe_jax.engine.runner.inputs import Packing
from moe_jax.engine.runner.runner import Flight, Runner
from moe_jax.engine.runner.step import Bucket, Routes
from moe_jax.engine.scheduler import Scheduler
from moe_jax.engine.speculation.drafters import Drafts, MtpDrafter, make_drafter
from moe_jax.engine.stats import Clock, Stats
from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.models.draft import DraftLayer
from moe_jax.text.grammar import make_masks

_HEADROOM = 4 * MAX_DRAFTS  # More tokens than a sequence gains in the steps that the host has not yet read.


class Engine:
    """Runs a model's steps, joining the scheduler to the model runner, the drafter and the expert load balancer.

    Every decision depends only on the requests and on results that all hosts read, so all hosts run the same steps.

    Args:
        first_tokens: The `kv_cache.max_tokens` to start with. The pool grows towards the config's as requests need.
        instances: The prefill instances that compute this engine's prompts.
        decodes: False in a prefill instance, which leaves each prompt's KV cache in its request's mailbox.
    """

    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        clock: Clock,
        draft_layer: DraftLayer | None,
        first_tokens: int | None,
        instances: Sequence[Instance] = (),
        decodes: bool = True,
    ) -> None:
        self.model, self.config, self.clock, self.stats = model, config, clock, Stats()
        self.balancer = config.load_balancer and Balancer(model, config.load_balancer)
        self.decodes = decodes
        self._cache_tokens = min(first_tokens or config.kv_cache.max_tokens, config.kv_cache.max_tokens)
        self._long: list[Request] = []  # Requests that may outgrow the pool.
        self._may_fill_memory = self._cache_tokens < config.kv_cache.max_tokens  # Once, if requests wait for pages.
        self.runner = Runner(model, config.with_cache_tokens(self._cache_tokens), clock, draft_layer, decodes=decodes)
        self.transfer = KVTransfer(model, self.runner.cache)
        self.scheduler = Scheduler(config, self._empty_cache(), self.stats, clock)
        split = config.disaggregation
        self.dispatcher = Dispatcher(instances, split, self.stats) if split else None
        self._drafter = make_drafter(config, len(self.scheduler.batch.serial))
        self._recorder: Recorder | None = None
        self._flight: Flight | None = None

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.scheduler.add(request)
        if self._cache_tokens < self.config.kv_cache.max_tokens:
            longest = self.runner.cache.plan.longest_sequence()
            self._long += [request for request in requests if request.prompt.max_length > longest]
        self._send_prompts(requests)

    def abort(self, ids: Iterable[RequestId], cause: str = "it was cancelled") -> None:
        for id in ids:
            if request := self.scheduler.requests.get(id):
                self.scheduler.finish(request, "error", Fault("The request", f"was cut short: {cause}."))

    def restart(self, *, new_weights: bool = False) -> None:
        """Forget every cached page. Unfinished requests start again from their tokens, so nothing is lost."""
        self._flight = None
        self.runner.reset()
        self.scheduler.restart(self._empty_cache(), new_weights=new_weights)
        if self.dispatcher:
            self.dispatcher.clear()
            if new_weights:
                self.dispatcher.take_weights(self.model)
            self._send_prompts(list(self.scheduler.requests.values()))

    def start_recording(self, folder: Path, steps: range) -> Recorder:
        if self._recorder:
            raise MoEJaxError("Statistics are being recorded already. End that block first.")
        self._recorder = Recorder(self.model, folder, steps)
        return self._recorder

    def stop_recording(self) -> None:
        self._recorder = None

    def notice_weights(self, *, thorough: bool) -> bool:
        """Return whether the model's owner has changed its weights. If so, restart, since the KV cache is stale."""
        signature = self.runner.weights.signature
        if changed := self.runner.weights.refresh(thorough=thorough):
            if signature != self.runner.weights.signature:
                self.runner.programs.compiled = {}
            self.restart(new_weights=True)
        return changed

    def update_weights(self, other: Model) -> None:
        self.notice_weights(thorough=True)
        if other is not self.model:
            signature = self.runner.weights.signature
            with self.runner.weights.replacing():
                copy_weights(other, self.model)
            if signature != self.runner.weights.signature:  # The new weights have brought scales for the cache.
                self.runner.programs.compiled = {}
            self.restart(new_weights=True)

    def allocate(self) -> None:
        """Allocate the KV cache and the device tables, unless they exist."""
        if not self.runner.is_allocated:
            with self.clock.compiling(), keeping_all:
                self.runner.allocate()
                if self.config.disaggregation or not self.decodes:
                    self.transfer.warm_up()

    def warm_up_moves(self, *, evicts: bool) -> None:
        """Compile the small programs that move pages and experts."""
        self.allocate()
        cache, nowhere = self.runner.cache, [[-1]] * len(self.scheduler.managers)
        with self.clock.compiling(), keeping_all:
            if self.scheduler.managers[0].tiers and evicts:
                cache.write([{-1: own[0]} for own in cache.read(nowhere)()])
            if cache.plan.num_snapshots:
                cache.copy_states([[(0, 0)]] * len(nowhere))
            if self.balancer:
                with self.runner.weights.replacing():
                    self.balancer.warm_up()

    def run_on_padding(self, bucket: Bucket, *, scores: bool) -> None:
        """Run a bucket's programs, leaving the cache, the requests and the statistics as they are."""
        self.allocate()
        try:
            with self.clock.compiling(), keeping_all:
                self.runner.run_on_padding(bucket, scores=scores)
        except Exception:
            self.restart()  # The step may have consumed the cache.
            raise

    def close(self, cause: str) -> None:
        self.abort(list(self.scheduler.requests), cause)
        if self.dispatcher:
            self.dispatcher.close()
        if self.balancer:
            self.balancer.close()
        self.runner.experts.close()
        for part in (self.runner.cache, self.runner, self):  # Free memory even if a traceback holds these.
            vars(part).clear()

    def step(self) -> None:
        started = self.clock.now()
        try:
            with StepTraceAnnotation("step", step_num=self.stats.steps):
                self._step()
        finally:
            self.stats.seconds += self.clock.now() - started

    def _step(self) -> None:
        if self._may_fill_memory and self.scheduler.is_crowded(self._cache_tokens):
            self._may_fill_memory = False
            self._grow_to(self.config.kv_cache.max_tokens)  # In one go, since each size is compiled anew.
        if self._long:
            self._grow_for_the_longest()
        scheduler, earlier, self._flight = self.scheduler, self._flight, None
        if earlier and self._must_read_first(earlier):
            self._read(earlier)
            earlier = None
        if self.dispatcher:
            with TraceAnnotation("poll_prefill"):
                for request, handoff in self.dispatcher.poll(wait=earlier is None and not scheduler.has_work):
                    scheduler.arrives(request, handoff)
        packing, store_evicted = self._schedule(has_all_tokens=earlier is None)
        flight = None
        # Do not keep the previous step's results waiting while a new bucket compiles.
        if packing and (earlier is None or self.runner.programs.has_step(packing.bucket)):
            with TraceAnnotation("launch"):
                flight = self.runner.forward(packing, wants_counts=bool(self.balancer or self._recorder))
                scheduler.launched(packing.step)
            if earlier and "grammar" in packing.wants:  # A mask depends on the token before it.
                self._read(earlier)
                earlier = None
            with TraceAnnotation("sample"):
                self._sample(flight)
        with TraceAnnotation("store_pages"):
            store_evicted()
        if earlier:
            self._read(earlier)
        if flight and not scheduler.requests:
            self._read(flight)
        else:
            self._flight = flight

    def _grow_for_the_longest(self) -> None:
        """Double the pool until it holds the longest request, and abort requests that free memory cannot hold."""

        def needed(request: Request) -> int:
            return min(len(request.tokens) + _HEADROOM, request.prompt.max_length)

        self._long = [request for request in self._long if request.finish_reason is None]
        if (longest := max(map(needed, self._long), default=0)) <= self.runner.cache.plan.longest_sequence():
            return
        tokens, most = self._cache_tokens, self.config.kv_cache.max_tokens
        while tokens < most:
            tokens = min(2 * tokens, most)
            if plan_cache(self.model.config, self.config.with_cache_tokens(tokens)).longest_sequence() >= longest:
                break
        self._grow_to(tokens)
        holds = self.runner.cache.plan.longest_sequence()
        self.abort(
            [request.id for request in self._long if needed(request) > holds],
            f"the free memory holds a cache of only {self._cache_tokens:,} tokens. Free some, or give fewer max_tokens",
        )

    def _grow_to(self, tokens: int) -> None:
        """Restart with a pool of so many tokens, or of as many as the free memory holds, if that is a larger one."""
        plan, partition = self.runner.cache.plan, self.model.runtime.partition
        held = self.runner.is_allocated * page_bytes(self.model, plan) * plan.num_pages // partition.size("dense")
        free = free_bytes(partition) + held - self.runner.experts.bytes_to_come
        tokens = min(tokens, tokens_that_fit(self.model, plan, free))
        if tokens > self._cache_tokens:
            self._cache_tokens = tokens
            self.runner.resize(self.config.with_cache_tokens(tokens))
            self.transfer = KVTransfer(self.model, self.runner.cache)
            self.restart()

    def _must_read_first(self, flight: Flight) -> bool:
        """Whether to read `flight` before planning the next step, since drafting needs the tokens on the host."""
        if self._drafter is None:
            return False
        return bool(flight.packing.step.drafts.any()) or self._drafter.expects_drafts(self.scheduler.batch)

    def _schedule(self, *, has_all_tokens: bool) -> tuple[Packing | None, Callable[[], None]]:
        """The next step, if there is one, and a function that stores the pages that were evicted for it."""
        scheduler, drafter = self.scheduler, self._drafter
        with TraceAnnotation("schedule"):
            if has_pages := scheduler.grow(may_preempt=has_all_tokens):
                scheduler.admit()
                if drafter:
                    scheduler.reserve(drafter.extra_tokens)
        with TraceAnnotation("move_pages"):
            self.allocate()
            lost, store_evicted = move_pages(scheduler.managers, self.runner.cache, self.stats)
            for rank, pages in enumerate(lost):
                if pages:
                    scheduler.discard(rank, pages)
            self._copy_states()
            self.runner.update_tables(changes := scheduler.take_changes())
            for request, (hit, handoff) in changes.newcomers.items():
                if handoff:
                    self.transfer.unpack(handoff, request.sequence, request.slot // self.config.slots, hit)
                if drafter:
                    drafter.start(request)
        if not has_pages:
            return None, store_evicted
        with TraceAnnotation("plan"):
            step = scheduler.batch.plan(self.config.max_num_tokens, self._drafts() if has_all_tokens else {})
            packing = Packing(step, scheduler.batch, self.config, self.runner.buckets) if len(step.slots) else None
        return packing, store_evicted

    def _copy_states(self) -> None:
        if self.runner.cache.plan.num_snapshots:
            self.runner.cache.copy_states([manager.snapshots.copies for manager in self.scheduler.managers])
            for manager in self.scheduler.managers:
                manager.snapshots.copies.clear()

    def _drafts(self) -> Drafts:
        batch = self.scheduler.batch
        drafts = self._drafter.propose(batch) if self._drafter else {}
        return {slot: batch.requests[slot].ending.possible(own) for slot, own in drafts.items() if batch.serial[slot]}

    def _sample(self, flight: Flight) -> None:
        packing, batch, step = flight.packing, self.scheduler.batch, flight.packing.step
        tokens = self.runner.sample(flight, self._grammar_masks(packing) if "grammar" in packing.wants else None)
        if isinstance(self._drafter, MtpDrafter):
            room = self._drafter.room_to_draft(batch, step)
            self.runner.draft(flight, tokens, room, self.config.max_drafts if room.any() else 0)
        if not self.decodes:
            for request in step.requests[step.draws]:
                rank = request.slot // self.config.slots
                request.mailbox.packed[request] = self.transfer.pack(request.sequence, rank, len(request.prompt.ids))

    def _grammar_masks(self, packing: Packing) -> np.ndarray | None:
        """Compute the rows' grammar bitmasks on the host, while the devices run the model."""
        batch, step = self.scheduler.batch, packing.step
        first_rows, first_tokens = step.first_rows, step.first_tokens
        wanted = [
            (step.requests[i].ending.grammar, int(packing.rows[first_rows[i]]), step.drafts_of(i, first_tokens[i]))
            for i in np.flatnonzero(step.draws & batch.is_current(step) & batch.wants["grammar"][step.slots]).tolist()
        ]
        return make_masks(self.model.config.vocab_size, batch.ranks * packing.rows_per_rank, wanted) if wanted else None

    def _read(self, flight: Flight) -> None:
        with TraceAnnotation("wait"):
            samples, loads, drafts = self.runner.read(flight)
        with TraceAnnotation("accept_tokens"):
            self.stats.steps += 1
            accepted = self.scheduler.commit(flight.packing.step, samples)
            if self._drafter:
                self._drafter.learn(self.scheduler.batch, flight.packing.step, accepted, drafts)
        if "lookups" in flight.results:
            self.runner.experts.count(np.asarray(flight.results["lookups"]), self.stats)
        if loads:
            self._balance(loads, flight.packing.bucket.tokens)

    def _balance(self, loads: Routes, tokens_per_rank: int) -> None:
        self.stats.busiest_rank_pairs += int(loads.rank_counts.max(1).sum())
        pairs = loads.rank_counts.sum(0).tolist()
        self.stats.mean_rank_pairs += sum(pairs) / len(pairs)
        self.stats.rank_pairs = tuple(map(sum, itertools.zip_longest(self.stats.rank_pairs, pairs, fillvalue=0)))
        if self._recorder and loads.counts is not None:
            self._recorder.after_step(np.asarray(loads.counts), tokens_per_rank)
        if self.balancer:
            with TraceAnnotation("rebalance"):
                if due := self.balancer.after_step(np.asarray(loads.counts).sum(0)):
                    with self.runner.weights.replacing(), keeping_all:
                        self.stats.slots_moved += self.balancer.move(due)

    def _empty_cache(self) -> list[CacheManager]:
        plan, options = self.runner.cache.plan, self.config.kv_cache
        size, ranks = page_bytes(self.model, plan), self.model.runtime.partition.size("tokens")
        return [CacheManager(plan, make_tiers(options, size), reuse=options.enable_block_reuse) for _ in range(ranks)]

    def _send_prompts(self, requests: Sequence[Request]) -> None:
        if self.dispatcher is None or not self.dispatcher.has_our_weights:
            return
        for _, group in itertools.groupby(requests, lambda request: request.number):
            if self._worth_sending(samples := list(group)):
                self.dispatcher.add(samples)
                for request in samples:
                    self.scheduler.send_away(request)

    def _worth_sending(self, samples: list[Request]) -> bool:
        """Whether a prefill instance should compute this prompt. It takes no images, and returns no logprobs."""
        first = samples[0]
        if any(request.generated for request in samples) or first.transcript.is_scoring or first.prompt.images:
            return False
        hit = max(manager.match(first.sequence, first.reusable) for manager in self.scheduler.managers)
        return first.reusable - hit >= (self.config.kv_cache.tokens_per_block if hit else 1)
