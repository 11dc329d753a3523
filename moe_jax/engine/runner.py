"""Running the scheduler's work on the devices."""

import itertools
import logging
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from moe_jax.engine.cache.pages import DeviceCache
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.generation import Generation
from moe_jax.engine.sampler import Samples
from moe_jax.engine.scheduler import Work, lengths_of
from moe_jax.engine.step import Bucket, Routes, blank_inputs, buckets, lower_step, smallest_bucket, table_shape
from moe_jax.models.decoder import Model
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

type Plan = list[list[Work[Generation]]]


class Flight(NamedTuple):
    """A launched step. Each piece of work has its row of the samples, and its first row of the routes."""

    work: list[tuple[Work[Generation], int, int]]
    bucket: Bucket
    samples: Samples
    routes: Routes | None  # The fields that nobody wants are None.


def compile_step(model: Model, config: EngineConfig, bucket: Bucket) -> jax.stages.Compiled:
    logger.info("Compiling the %d-token %s step", bucket.tokens, "decode" if bucket.decode_only else "prefill")
    with jax.profiler.TraceAnnotation("compile"):
        return lower_step(model, config, bucket).compile()


def _wanted(routes: Any, *, ids: bool, counts: bool) -> Routes | None:
    return routes and routes._replace(ids=routes.ids if ids else None, counts=routes.counts if counts else None)


class Runner:
    """Owns the cache and one compiled program for each bucket."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model, self._config, self._table_shape = model, config, table_shape(model, config)
        self.buckets = buckets(config)
        self.cache = DeviceCache(model, plan_cache(model.config, config))
        self.compile_seconds = 0.0
        self.programs: dict[Bucket, jax.stages.Compiled] = {}
        self._weights: list[Any] = []
        self._signature: Any = None
        self._sharding = model.runtime.partition.sharding("tokens")
        self.read_weights()
        self.reset()

    def read_weights(self) -> bool:
        """Take the model's present weights, and say whether any is new. That costs too much to do in every step."""
        old, (self._weights, structure) = self._weights, jax.tree.flatten(self._model)
        signature = structure, [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in self._weights]
        if signature != self._signature:
            self._signature, self.programs = signature, {}
            return True
        return any(before is not after for before, after in zip(old, self._weights, strict=True))

    def reset(self) -> None:
        """Free the cache, and drop whatever a failed step left."""
        self.cache.buffers = None
        rows = self._model.runtime.partition.size("tokens") * self._config.max_batch_size
        self._drawn = hosts.put(np.zeros(rows, np.int32), self._sharding)

    def program(self, bucket: Bucket) -> jax.stages.Compiled:
        if bucket not in self.programs:
            start = time.perf_counter()
            self.programs[bucket] = compile_step(self._model, self._config, bucket)
            self.compile_seconds += time.perf_counter() - start
        return self.programs[bucket]

    def warm_up(self, bucket: Bucket) -> None:
        """Compile a step, and the small programs that bring its results to every host."""
        outputs = self.program(bucket).out_info
        if self._model.runtime.partition.spans_hosts:
            samples, routes = jax.tree.map(
                lambda like: hosts.put(np.zeros(like.shape, like.dtype), like.sharding),
                (outputs.samples, outputs.routes),
            )
            for ids, counts in itertools.product((False, True), repeat=2):
                hosts.start_fetch((samples, _wanted(routes, ids=ids, counts=counts)))

    def bucket_for(self, plan: Plan) -> Bucket:
        return smallest_bucket(self.buckets, lengths_of(plan))

    def launch(self, plan: Plan, *, wants_counts: bool) -> Flight:
        """Start one step, and the fetch of its results. It does not wait for either."""
        bucket = self.bucket_for(plan)
        inputs, placed = blank_inputs(len(plan), bucket, self._table_shape), []
        for rank, share in enumerate(plan):
            first = rank * bucket.tokens
            for own_row, work in enumerate(share):
                self._fill(inputs, row := rank * bucket.sequences + own_row, first, work)
                placed.append((work, row, first))
                work.request.row = own_row
                first += work.length
        run = self.program(bucket)
        if self._model.runtime.partition.spans_hosts:  # Otherwise the call takes NumPy arrays, faster than device_put.
            inputs = hosts.put(inputs, self._sharding)
        self.cache.buffers, self._drawn, samples, routes = run(self._weights, self.cache.buffers, self._drawn, inputs)
        wants_ids = any(work.request.params.routed_experts for work, *_ in placed)
        routes = _wanted(routes, ids=wants_ids, counts=wants_counts)
        return Flight(placed, bucket, *hosts.start_fetch((samples, routes)))

    def _fill(self, inputs: Any, row: int, first: int, work: Work[Generation]) -> None:
        request, start, length, _ = work
        inputs.tokens[first : first + length] = (
            -1 - request.row if request.unread else request.tokens[start : start + length]
        )
        for group, pages in enumerate(request.pages):
            inputs.page_tables[row, group, : len(pages)] = pages
        inputs.query_lens[row], inputs.kv_lens[row] = length, start + length
        inputs.slots[row] = request.slot
        params, draws = request.params, inputs.draws
        draws.temperature[row] = min(params.temperature, 1e30)
        draws.top_k[row] = params.top_k if 0 < params.top_k < self._model.config.vocab_size else 0
        draws.top_p[row] = params.top_p
        draws.key[row] = request.random_key
        draws.step[row] = request.generated + request.unread
        draws.wants_logprobs[row] = params.logprobs is not None
