"""An engine's programs: which of them a bucket needs, and each one compiled."""

import logging
from collections.abc import Iterable
from typing import Literal, NamedTuple

import jax

from moe_jax.checkpoint.memory import release_freed_memory
from moe_jax.checkpoint.offloading import plan_of
from moe_jax.engine.compilation_cache import keeping_all
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.step import Bucket, hidden_shape, lower_step
from moe_jax.engine.sampling.logprobs import lower_scorer
from moe_jax.engine.sampling.sampler import lower_sampler
from moe_jax.engine.speculation.draft_layer import lower_drafting
from moe_jax.engine.stats import Clock
from moe_jax.models.decoder import Model
from moe_jax.models.draft import DraftLayer

logger = logging.getLogger(__name__)


class Key(NamedTuple):
    """Names a program. A sampler has only a `size`, its rows. A drafting program's `size` is its depth."""

    kind: Literal["step", "sampler", "scorer", "drafting"]
    bucket: Bucket | None
    size: int = 0


class Programs:
    """An engine's compiled programs. One that is not there yet is compiled, which needs only the weights' shapes."""

    def __init__(self, model: Model, config: EngineConfig, clock: Clock, draft_layer: DraftLayer | None = None) -> None:
        self.config, self._model, self._clock, self._draft_layer = config, model, clock, draft_layer
        self.compiled: dict[Key, jax.stages.Compiled] = {}

    def has_step(self, bucket: Bucket) -> bool:
        return Key("step", bucket) in self.compiled

    def step(self, bucket: Bucket) -> jax.stages.Compiled:
        return self._get(Key("step", bucket))

    def sampler(self, bucket: Bucket) -> jax.stages.Compiled:
        return self._get(Key("sampler", None, bucket.rows(self.config)))

    def scorer(self, bucket: Bucket) -> jax.stages.Compiled:
        return self._get(Key("scorer", bucket))

    def drafting(self, bucket: Bucket, depth: int) -> jax.stages.Compiled:
        return self._get(Key("drafting", bucket, depth))

    def missing(self, buckets: Iterable[Bucket], *, scores: bool) -> list[Key]:
        """What steps of these sizes need that is not compiled yet. The largest, which take longest, come first."""
        keys = []
        for bucket in sorted(buckets, reverse=True):
            keys += [Key("step", bucket), Key("sampler", None, bucket.rows(self.config))]
            if scores and not bucket.decode_only:
                keys.append(Key("scorer", bucket))
            if self.config.uses_draft_layer:
                keys += [Key("drafting", bucket, depth) for depth in (0, self.config.max_drafts)]
        return [key for key in dict.fromkeys(keys) if key not in self.compiled]

    def lower(self, key: Key) -> jax.stages.Lowered:
        model, config, (kind, bucket, size) = self._model, self.config, key
        if kind == "sampler":
            partition = model.runtime.partition
            return lower_sampler(partition, config.slots, size, model.config.vocab_size, config.max_drafts)
        assert bucket is not None
        if kind == "scorer":
            return lower_scorer(model, hidden_shape(model, bucket))
        if kind == "drafting":
            assert self._draft_layer is not None
            return lower_drafting(model, self._draft_layer, config, bucket, size)
        logger.info("Compiling the %d-token %s step", bucket.tokens, "decode" if bucket.decode_only else "prefill")
        return lower_step(model, config, bucket)

    def _get(self, key: Key) -> jax.stages.Compiled:
        if key not in self.compiled:
            with self._clock.compiling(), keeping_all, jax.profiler.TraceAnnotation("compile"):
                self.compiled[key] = self.lower(key).compile()
                if plan_of(self._model):  # Its experts have taken all the memory that could be spared.
                    release_freed_memory()
        return self.compiled[key]
