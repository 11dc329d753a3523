"""The engine's loop: schedule a step, launch it, and read the results of the one before."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.profiler import StepTraceAnnotation, TraceAnnotation

from moe_jax.engine.balancing import Balancer, Recorder
from moe_jax.engine.cache.manager import CacheManager
from moe_jax.engine.cache.pages import page_bytes
from moe_jax.engine.cache.spilling import make_tiers, move_pages
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.disaggregation.dispatch import Dispatcher
from moe_jax.engine.disaggregation.handoff import Courier
from moe_jax.engine.generation import Generation
from moe_jax.engine.reach import Reach
from moe_jax.engine.runner import Flight, Runner
from moe_jax.engine.scheduler import Scheduler, Work
from moe_jax.engine.stats import Stats
from moe_jax.models.decoder import Model
from moe_jax.moe.interrupts import uninterrupted
from moe_jax.progress import track
from moe_jax.tune import autotune


class Engine:
    """Every choice depends only on the requests and on results that all hosts read, so the hosts keep in step.

    Attributes:
        dispatcher: If set, prompts go to prefill instances first.
        on_launch: Called with each piece of work once its step is launched, while its pages are still its own.
    """

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self.model, self.config, self.stats = model, config, Stats()
        self.balancer = config.load_balancer and Balancer(model, config.load_balancer)
        self.runner = Runner(model, config)
        if config.autotune:
            autotune(model, [bucket.tokens for bucket in self.runner.buckets])
        self.courier = Courier(model, self.runner.cache)
        self.recorder: Recorder | None = None
        self.dispatcher: Dispatcher | None = None
        self.on_launch: Callable[[Work[Generation]], None] = lambda work: None
        self.unfinished: dict[Generation, None] = {}
        self.restart()

    def restart(self) -> None:
        """Forget every cached page. Unfinished requests start again from their tokens, so nothing is lost."""
        self._flight: Flight | None = None
        self.runner.reset()
        plan, options = self.runner.cache.plan, self.config.kv_cache
        managers = [
            CacheManager(plan, make_tiers(options, page_bytes(self.model, plan)), reuse=options.enable_block_reuse)
            for _ in range(self.model.runtime.partition.size("tokens"))
        ]
        self.scheduler = Scheduler[Generation](self.config, managers, self.stats)
        if self.dispatcher:
            self.dispatcher.clear()
        for generation in self.unfinished:
            generation.start_again()
            self.scheduler.add(generation)

    def read_weights(self) -> None:
        """Cached pages belong to the weights that made them."""
        if self.runner.read_weights():
            self.restart()

    def warm_up(self, progress: bool, reach: Reach | None = None) -> None:
        """Compile all that a job with this `reach` can need, or by default all that any can."""
        for bucket in track(self.runner.buckets if reach is None else reach.buckets, "Compiling", progress):
            self.runner.warm_up(bucket)
        cache, nowhere = self.runner.cache, [[-1]] * len(self.scheduler.managers)
        _ = cache.buffers
        if self.config.disaggregation:
            self.courier.warm_up()
        if self.scheduler.managers[0].tiers and (reach is None or reach.evicts):
            cache.write([{-1: own[0]} for own in cache.read(nowhere)()])
        if self.balancer:
            with uninterrupted():  # The move consumes weights that the runner holds.
                self.balancer.warm_up()
                self.runner.read_weights()

    def add(self, samples: Sequence[Generation]) -> None:
        """The samples of one prompt."""
        self.unfinished |= dict.fromkeys(samples)
        if self.dispatcher and self._worth_sending(samples[0]):
            self.dispatcher.add(samples)
        else:
            for generation in samples:
                self.scheduler.add(generation)

    def _worth_sending(self, generation: Generation) -> bool:
        hit, needed = max(manager.match(generation) for manager in self.scheduler.managers), len(generation.tokens) - 1
        return needed - hit >= (self.config.kv_cache.tokens_per_block if hit else 1)

    def remove(self, generation: Generation) -> None:
        with uninterrupted():
            self.unfinished.pop(generation, None)
            self.scheduler.remove(generation)
            generation.handoff = None

    def step(self) -> None:
        started = time.perf_counter() - self.runner.compile_seconds
        try:
            with StepTraceAnnotation("step", step_num=self.stats.steps):
                self._step()
        except BaseException:  # An interrupt too: a step may have consumed the cache, or a move the weights.
            with uninterrupted():
                self.runner.read_weights()
                self.restart()
            raise
        finally:
            self.stats.seconds += time.perf_counter() - self.runner.compile_seconds - started

    def _step(self) -> None:
        scheduler, earlier = self.scheduler, self._flight
        if self.dispatcher:
            with TraceAnnotation("poll_prefill"):
                for generation in self.dispatcher.poll(self.unfinished, wait=earlier is None and scheduler.is_idle):
                    scheduler.add(generation)
        with TraceAnnotation("schedule"):
            # A request is preempted only when the host knows all its tokens.
            admitted = scheduler.admit() if (grown := scheduler.grow(may_preempt=earlier is None)) else []
        with TraceAnnotation("move_pages"):
            lost, store_evicted = move_pages(scheduler.managers, self.runner.cache, self.stats)
            for rank, pages in enumerate(lost):
                if pages:
                    scheduler.discard(rank, pages)
            for generation, hit in admitted:
                if generation.pages:
                    self._welcome(generation, hit)

        self._flight, plan = None, scheduler.plan() if grown else []
        # Results that are due do not wait for a compilation.
        if any(plan) and (earlier is None or self.runner.bucket_for(plan) in self.runner.programs):
            with TraceAnnotation("launch"):
                self._flight = self.runner.launch(plan, wants_counts=bool(self.balancer or self.recorder))
                scheduler.launched(plan)
                for work, *_ in self._flight.work:
                    self.on_launch(work)
        with TraceAnnotation("store_pages"):
            store_evicted()
        if earlier:
            self._read(earlier)
        if self._flight and not self.unfinished:
            last, self._flight = self._flight, None
            self._read(last)

    def _welcome(self, generation: Generation, hit: int) -> None:
        if generation.num_cached_tokens is None:
            generation.num_cached_tokens = hit
            self.stats.prompt_tokens += len(generation.prompt.ids)
            self.stats.cached_tokens += hit
        if generation.cached > hit:
            self.courier.unpack(generation, hit)
            self.scheduler.managers[generation.rank].advance(generation, 0)
        generation.handoff = None

    def _read(self, flight: Flight) -> None:
        with TraceAnnotation("wait"):
            samples, routes = jax.device_get((flight.samples, flight.routes))
        stats = self.stats
        with uninterrupted(), TraceAnnotation("accept_tokens"):
            stats.steps += 1
            for (generation, start, length, draws), row, first in flight.work:
                if routes is not None and generation.params.routed_experts:  # Its pages may outlive it.
                    generation.record_routes(start, routes.ids[first : first + length])
                if draws and generation in self.unfinished:
                    generation.unread -= 1
                    if not generation.generated:
                        stats.first_tokens += 1
                        stats.first_token_seconds += time.perf_counter() - generation.created
                    generation.accept(samples, row)
                    stats.generated_tokens += generation.finish_reason != "error"
                    if generation.finish_reason:
                        stats.finished_requests += 1
                        self.remove(generation)
        if routes is None:
            return
        stats.busiest_rank_pairs += int(routes.rank_counts.max(1).sum())
        stats.mean_rank_pairs += float(routes.rank_counts.mean(1).sum())
        if self.recorder and routes.counts is not None:
            self.recorder.after_step(routes.counts, flight.bucket.tokens)
        if self.balancer:
            self._rebalance(self.balancer, routes.counts.sum(0))

    def _rebalance(self, balancer: Balancer, counts: Any) -> None:
        with TraceAnnotation("rebalance"):
            if plan := balancer.after_step(counts):
                with uninterrupted():
                    self.stats.slots_moved += (moved := balancer.move(plan))
                    if moved:
                        self.runner.read_weights()
