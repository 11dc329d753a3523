"""The programs that make up a step, each compiled when it is first needed."""

import logging
from collections.abc import Callable
from typing import Any

import jax

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.step import Bucket, hidden_shape, lower_step
from moe_jax.engine.sampling.logprobs import lower_scorer
from moe_jax.engine.sampling.sampler import lower_sampler
from moe_jax.engine.speculation.draft_layer import lower_drafting
from moe_jax.engine.stats import Clock
from moe_jax.models.block import DraftLayer
from moe_jax.models.decoder import Model

logger = logging.getLogger(__name__)


class Programs:
    """An engine's compiled programs, by bucket. Compiling needs only the shapes of the model's weights."""

    def __init__(self, model: Model, config: EngineConfig, clock: Clock, draft_layer: DraftLayer | None = None) -> None:
        self._model, self._config, self._clock, self._draft_layer = model, config, clock, draft_layer
        self.compiled: dict[tuple[Any, ...], jax.stages.Compiled] = {}

    def has_step(self, bucket: Bucket) -> bool:
        return ("step", bucket) in self.compiled

    def step(self, bucket: Bucket) -> jax.stages.Compiled:
        if not self.has_step(bucket):
            logger.info("Compiling the %d-token %s step", bucket.tokens, "decode" if bucket.decode_only else "prefill")
        return self._get(("step", bucket), lambda: lower_step(self._model, self._config, bucket))

    def sampler(self, bucket: Bucket) -> jax.stages.Compiled:
        model, config, rows = self._model, self._config, bucket.rows(self._config)
        sizes = config.slots, rows, model.config.vocab_size, config.max_drafts
        return self._get(("sampler", rows), lambda: lower_sampler(model.runtime.partition, *sizes))

    def scorer(self, bucket: Bucket) -> jax.stages.Compiled:
        return self._get(
            ("scorer", bucket.tokens), lambda: lower_scorer(self._model, hidden_shape(self._model, bucket))
        )

    def drafting(self, bucket: Bucket, depth: int) -> jax.stages.Compiled:
        layer = self._draft_layer
        assert layer is not None
        return self._get(
            ("drafting", bucket, depth), lambda: lower_drafting(self._model, layer, self._config, bucket, depth)
        )

    def _get(self, key: tuple[Any, ...], lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        if key not in self.compiled:
            with self._clock.compiling(), jax.profiler.TraceAnnotation("compile"):
                self.compiled[key] = lower().compile()
        return self.compiled[key]
