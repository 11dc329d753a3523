"""The model runner: it launches steps on the devices without waiting for them, and `read` fetches their results."""

import contextlib
import dataclasses
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from moe_jax.engine.batch import Samples
from moe_jax.engine.cache.pages import DeviceCache
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.inputs import ImageRows, Packing
from moe_jax.engine.runner.step import Bucket, Routes, StepInputs, buckets, hidden_shape, lower_step, pages_per_sequence
from moe_jax.engine.runner.tables import SlotTable
from moe_jax.engine.sampling.logprobs import lower_scorer
from moe_jax.engine.sampling.sampler import LogitRows, lower_sampler, table_columns, write_row
from moe_jax.engine.scheduler import Changes
from moe_jax.engine.speculation.draft_layer import lower_drafting
from moe_jax.engine.stats import Clock
from moe_jax.models.block import DraftLayer
from moe_jax.models.decoder import Model
from moe_jax.sharding import hosts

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
        model = self._model
        return self._get(("scorer", bucket.tokens), lambda: lower_scorer(model, hidden_shape(model, bucket)))

    def drafting(self, bucket: Bucket, depth: int) -> jax.stages.Compiled:
        model, layer, config = self._model, self._draft_layer, self._config
        assert layer is not None
        return self._get(("drafting", bucket, depth), lambda: lower_drafting(model, layer, config, bucket, depth))

    def _get(self, key: tuple[Any, ...], lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        if key not in self.compiled:
            with self._clock.compiling(), jax.profiler.TraceAnnotation("compile"):
                self.compiled[key] = lower().compile()
        return self.compiled[key]


class Weights:
    """A model's arrays, as `leaves`. If their `signature` changes, programs must be compiled again."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.leaves: list[Any] = []
        self._values: list[Any] = []
        self._read()

    def refresh(self, *, thorough: bool) -> bool:
        """Take the model's present weights, and say whether any is new.

        Walking the model takes milliseconds. Unless `thorough`, only the variables that it had last time are looked
        at, which finds a training step but not a new module.
        """
        if not thorough and all(map(operator.is_, self._values, map(nnx.Variable.get_raw_value, self._variables))):
            return False
        leaves, signature = self.leaves, self.signature
        self._read()
        return signature != self.signature or any(map(operator.is_not, leaves, self.leaves))

    @property
    def are_consumed(self) -> bool:
        return any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in self.leaves)

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Let the engine change weights in this block. The old arrays are let go, so each is freed when replaced."""
        self.leaves, self._values = [], []
        try:
            yield
        finally:
            self._read()

    def _read(self) -> None:
        nodes, structure = jax.tree.flatten(self._model, is_leaf=lambda node: isinstance(node, nnx.Variable))
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._values = [variable.get_raw_value() for variable in self._variables]
        self.leaves, inner = jax.tree.flatten(nodes)
        self.signature = structure, inner, [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in self.leaves]


@dataclasses.dataclass
class Flight:
    """A step that has been launched. `results` are on their way to the host."""

    packing: Packing
    inputs: StepInputs
    rows: LogitRows
    logits: jax.Array | None  # None once the sampler has them.
    hidden: jax.Array
    results: dict[str, Any]


@dataclasses.dataclass
class _DeviceTables:
    """What the devices keep about the running requests."""

    pages: SlotTable
    sampling: SlotTable
    last_tokens: jax.Array
    images: ImageRows
    no_masks: dict[int, jax.Array]  # By the number of rows.


class Runner:
    """Holds the KV cache, the device tables and the compiled programs, and runs steps with them."""

    def __init__(
        self, model: Model, config: EngineConfig, clock: Clock, draft_layer: DraftLayer | None, *, decodes: bool
    ) -> None:
        self._model, self._partition, self._vocab_size = model, model.runtime.partition, model.config.vocab_size
        self._sharding, self._ranks = self._partition.sharding("tokens"), self._partition.size("tokens")
        self._clock, self._draft_layer = clock, draft_layer
        # In an engine that only prefills, one-token chunks are too rare to compile the decode buckets for.
        self.buckets = [bucket for bucket in buckets(config) if decodes or not bucket.decode_only]
        self.weights, self._draft_weights = Weights(model), jax.tree.leaves(draft_layer)
        self.resize(config)

    def resize(self, config: EngineConfig) -> None:
        """Replace the KV cache with this config's. Its size is in every step's shapes, so they are compiled again."""
        self._config, self._pages_per_sequence = config, pages_per_sequence(self._model.config, config)
        self.cache = DeviceCache(self._model, plan_cache(self._model.config, config))
        self.programs = Programs(self._model, config, self._clock, self._draft_layer)
        self._tables: _DeviceTables | None = None

    @property
    def is_allocated(self) -> bool:
        return self._tables is not None

    def allocate(self) -> None:
        slots, groups = self._config.slots, len(self.cache.plan.groups)
        _ = self.cache.buffers
        self._tables = _DeviceTables(
            pages=SlotTable(self._partition, slots, groups * self._pages_per_sequence, batch=256),
            sampling=SlotTable(self._partition, slots, table_columns(self._vocab_size), batch=1024),
            last_tokens=hosts.put(np.zeros(self._ranks * slots, np.int32), self._sharding),
            images=ImageRows(self._model),
            no_masks={},
        )

    def reset(self) -> None:
        """Free the cache and the tables, which a failed step may have donated."""
        vars(self.cache).pop("buffers", None)
        self._tables = None

    @property
    def _running(self) -> _DeviceTables:
        assert self._tables is not None
        return self._tables

    def warm_up(self, bucket: Bucket, *, scores: bool) -> None:
        """Compile a step's programs, and the small ones that bring their results to every host."""
        routes, samples = self.programs.step(bucket).out_info.routes, self.programs.sampler(bucket).out_info
        fetched = [samples.tokens, samples.logprobs]
        if routes:
            fetched += [routes.ids, routes.counts]
        if scores and not bucket.decode_only:
            fetched.append(self.programs.scorer(bucket).out_info)
        if self._config.uses_draft_layer:
            fetched += [self.programs.drafting(bucket, depth).out_info.drafts for depth in (0, self._config.max_drafts)]
        for shapes in fetched if self._partition.spans_hosts else ():
            zeros = jax.tree.map(lambda like: hosts.put(np.zeros(like.shape, like.dtype), like.sharding), shapes)
            hosts.start_fetch(zeros)

    def update_tables(self, changes: Changes) -> None:
        running = self._running
        for request in changes.newcomers:
            write_row(running.sampling, request, self._vocab_size)
        for request, known in changes.grown.items():
            for group, (pages, first) in enumerate(zip(request.sequence.pages, known, strict=True)):
                column = group * self._pages_per_sequence
                running.pages.set(request.slot, range(column + first, column + len(pages)), pages[first:])
        running.sampling.flush()
        running.pages.flush()

    def forward(self, packing: Packing, *, wants_counts: bool) -> Flight:
        running, (inputs, rows) = self._running, self._arguments(packing.inputs())
        run = self.programs.step(packing.bucket)
        images = running.images.for_step(packing.bucket, packing.image_runs, packing.tokens)
        self.cache.buffers, logits, hidden, routes = hosts.in_turn(
            run(self.weights.leaves, self.cache.buffers, running.last_tokens, running.pages.array, inputs, images)
        )
        results = {}
        if routes:
            results["rank_counts"] = routes.rank_counts
            results["counts"] = routes.counts if wants_counts else None
            results["routes"] = routes.ids if "routes" in packing.wants else None
        if "scores" in packing.wants:
            score, targets = self.programs.scorer(packing.bucket), self._arguments(packing.next_tokens())
            results["scores"] = hosts.in_turn(score(self.weights.leaves, hidden, targets))
        fetching = {name: hosts.start_fetch(arrays) for name, arrays in results.items() if arrays is not None}
        return Flight(packing, inputs, rows, logits, hidden, fetching)

    def sample(self, flight: Flight, masks: np.ndarray | None) -> jax.Array:
        """Launch the sampler on a step's logits. Returns the sampled tokens, still on the devices."""
        running, packing = self._running, flight.packing
        given = self._no_masks(packing.rows_per_rank) if masks is None else self._arguments(masks)
        running.sampling.array, running.last_tokens, tokens, logprobs = self.programs.sampler(packing.bucket)(
            running.sampling.array, running.last_tokens, flight.logits, flight.rows, given
        )
        flight.logits, flight.results["tokens"] = None, hosts.start_fetch(tokens)
        if "logprobs" in packing.wants:
            flight.results["logprobs"] = hosts.start_fetch(logprobs)
        return tokens

    def draft(self, flight: Flight, tokens: jax.Array, room: np.ndarray, depth: int) -> None:
        """Run the MTP layer after a step. `room` is the tokens that each request's pages hold, or 0 for no drafts."""
        packing = flight.packing
        known = self._arguments((packing.next_tokens(), packing.by_sequence(room)))
        arrays = self.cache.buffers, self._running.pages.array, flight.inputs, flight.hidden, tokens, *known
        run = self.programs.drafting(packing.bucket, depth)
        self.cache.buffers, drafts = hosts.in_turn(run(self.weights.leaves, self._draft_weights, *arrays))
        if depth:
            flight.results["drafts"] = hosts.start_fetch(drafts)

    def read(self, flight: Flight) -> tuple[Samples, Routes | None, np.ndarray | None]:
        """Wait for a step's samples, its expert counts (with no `ids`), and a row of drafts for each request."""
        found, packing = jax.tree.map(np.asarray, flight.results), flight.packing

        def unpadded(name: str, places: np.ndarray) -> Any:
            return jax.tree.map(lambda x: x[places], found[name]) if name in found else None

        samples = Samples(
            tokens=found["tokens"][packing.rows],
            logprobs=unpadded("logprobs", packing.rows),
            scores=unpadded("scores", packing.tokens),
            routes=unpadded("routes", packing.tokens),
        )
        loads = Routes._make([None, found.get("counts"), found["rank_counts"]]) if "rank_counts" in found else None
        return samples, loads, unpadded("drafts", packing.sequences)

    def _arguments[T](self, arrays: T) -> Any:
        return hosts.as_arguments(arrays, self._sharding)

    def _no_masks(self, rows: int) -> jax.Array:
        """Return placeholder grammar masks, for a step with no grammar. They are never read, so are sent only once."""
        if rows not in (kept := self._running.no_masks):
            kept[rows] = hosts.put(np.zeros((self._ranks * rows, -(-self._vocab_size // 32)), np.int32), self._sharding)
        return kept[rows]
