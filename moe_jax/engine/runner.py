"""Running the scheduler's work on the devices."""

import logging
import time
from typing import Any

import jax
from jax import lax

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.generation import Generation
from moe_jax.engine.sampler import Samples
from moe_jax.engine.scheduler import Work
from moe_jax.engine.step import Bucket, blank_inputs, buckets, cache_shapes, lower_step
from moe_jax.models.decoder import Model

logger = logging.getLogger(__name__)


class Runner:
    """Owns the cache and one compiled program for each bucket."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model, self._config = model, config
        self.buckets = buckets(config)
        self.compile_seconds = 0.0
        self._programs: dict[Bucket, jax.stages.Compiled] = {}
        self._signature: Any = None
        self.read_weights()
        self.reset_cache()

    def read_weights(self) -> None:
        """Take the model's present weights. Walking its tree costs too much to do in every step."""
        self._weights, structure = jax.tree.flatten(self._model)
        signature = structure, [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in self._weights]
        if signature != self._signature:
            self._signature, self._programs = signature, {}

    def reset_cache(self) -> None:
        self._cache = []  # Free the old one first. The new one may hold anything: only written rows are read.
        self._cache = jax.tree.map(
            lambda like: jax.jit(lax.empty, static_argnums=(0, 1), out_shardings=like.sharding)(like.shape, like.dtype),
            cache_shapes(self._model, self._config),
        )

    def program(self, bucket: Bucket) -> jax.stages.Compiled:
        if bucket not in self._programs:
            logger.info("Compiling the %d-token %s step", bucket.tokens, "decode" if bucket.decode_only else "prefill")
            start = time.perf_counter()
            self._programs[bucket] = lower_step(self._model, self._config, bucket).compile()
            self.compile_seconds += time.perf_counter() - start
        return self._programs[bucket]

    def run(self, plan: list[list[Work[Generation]]]) -> tuple[Samples, list[tuple[int, Work[Generation]]]]:
        """Run one step. Returns the samples, and each piece of work with its row in them."""
        bucket = self._bucket_for(plan)
        inputs = blank_inputs(self._model, self._config, bucket)
        rows = []
        for rank, share in enumerate(plan):
            start = rank * bucket.tokens
            for row, work in enumerate(share, rank * bucket.sequences):
                self._fill(inputs, row, start, work)
                start += work.length
                rows.append((row, work))
        inputs = jax.device_put(inputs, self._model.runtime.partition.sharding("tokens"))
        self._cache, samples = self.program(bucket)(self._weights, self._cache, inputs)
        return jax.device_get(samples), rows

    def _bucket_for(self, plan: list[list[Work[Generation]]]) -> Bucket:
        decode_only = all(work.length == 1 for share in plan for work in share)
        tokens = max(sum(work.length for work in share) for share in plan)
        return next(bucket for bucket in self.buckets if bucket.decode_only == decode_only and bucket.tokens >= tokens)

    def _fill(self, inputs: Any, row: int, start: int, work: Work[Generation]) -> None:
        request, length = work
        inputs.tokens[start : start + length] = request.tokens[request.cached : request.cached + length]
        inputs.batch.page_table[row, : len(request.pages)] = request.pages
        inputs.batch.query_lens[row] = length
        inputs.batch.kv_lens[row] = request.cached + length
        params, draws = request.params, inputs.draws
        draws.temperature[row] = min(params.temperature, 1e30)
        draws.top_k[row] = params.top_k if 0 < params.top_k < self._model.config.vocab_size else 0
        draws.top_p[row] = params.top_p
        draws.key[row] = request.key
        draws.step[row] = request.generated
        draws.wants_logprobs[row] = params.logprobs is not None
