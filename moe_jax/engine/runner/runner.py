"""The model runner: it launches steps on the devices without waiting for them, and `read` fetches their results."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from moe_jax.engine.batch import Samples
from moe_jax.engine.cache.experts import DeviceExperts
from moe_jax.engine.cache.pages import DeviceCache
from moe_jax.engine.cache.plan import plan_cache
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.inputs import ImageRows, Packing
from moe_jax.engine.runner.programs import Programs
from moe_jax.engine.runner.step import Bucket, Routes, StepInputs, buckets_of, pages_per_sequence
from moe_jax.engine.runner.tables import SlotTable, joined
from moe_jax.engine.sampling.sampler import table_columns, write_row
from moe_jax.engine.scheduler import Changes
from moe_jax.engine.stats import Clock
from moe_jax.models.decoder import Model
from moe_jax.models.draft import DraftLayer
from moe_jax.sharding import hosts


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
    rows: jax.Array
    logits: jax.Array | None  # None once the sampler has them.
    for_draft: jax.Array | None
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
        self.buckets = buckets_of(model, config, decodes=decodes)
        self.weights, self._draft_weights = Weights(model), jax.tree.leaves(draft_layer)
        self.experts = DeviceExperts(model)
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
        self.experts.allocate()
        self._tables = _DeviceTables(
            pages=SlotTable(self._partition, slots, groups * self._pages_per_sequence, batch=256),
            sampling=SlotTable(self._partition, slots, table_columns(self._vocab_size), batch=1024),
            last_tokens=hosts.put(np.zeros(self._ranks * slots, np.int32), self._sharding),
            images=ImageRows(self._model),
            no_masks={},
        )

    def reset(self) -> None:
        """Free the caches and the tables, which a failed step may have donated."""
        self.experts.buffers = []
        vars(self.cache).pop("buffers", None)
        self._tables = None

    @property
    def _running(self) -> _DeviceTables:
        assert self._tables is not None
        return self._tables

    def run_on_padding(self, bucket: Bucket, *, scores: bool) -> None:
        """Run all of a bucket's programs on a step with no request in it, fetch every result, and wait for them."""
        wants = {"logprobs", "routes", "scores"} if scores and not bucket.decode_only else {"logprobs", "routes"}
        flight = self.forward(Packing.of_padding(bucket, self._config, self._ranks, wants), wants_counts=True)
        tokens = self.sample(flight, None)
        for depth in (0, self._config.max_drafts) if self._config.uses_draft_layer else ():
            self.draft(flight, tokens, np.zeros(0, np.int32), depth)
        self.read(flight)
        jax.block_until_ready(self.cache.buffers)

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
        running, (inputs, given) = self._running, packing.inputs()
        run = self.programs.step(packing.bucket)
        images = running.images.for_step(packing.bucket, packing.image_runs, packing.tokens)
        tables = running.last_tokens, running.pages.array
        pages = self.cache.buffers
        caches, logits, rows, hidden, for_draft, routes, lookups = hosts.in_turn(
            run(self.weights.leaves, pages + self.experts.buffers, *tables, self._arguments(given), images)
        )
        self.cache.buffers, self.experts.buffers = caches[: len(pages)], caches[len(pages) :]
        results = {"lookups": lookups}
        if routes:
            results["rank_counts"] = routes.rank_counts
            results["counts"] = routes.counts if wants_counts else None
            results["routes"] = routes.ids if "routes" in packing.wants else None
        if "scores" in packing.wants:
            score, targets = self.programs.scorer(packing.bucket), self._arguments(packing.next_tokens())
            results["scores"] = hosts.in_turn(score(self.weights.leaves, hidden, targets))
        fetching = {name: hosts.start_fetch(arrays) for name, arrays in results.items() if arrays is not None}
        return Flight(packing, inputs, rows, logits, for_draft, fetching)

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
        given = joined([*flight.inputs, packing.next_tokens(), packing.by_sequence(room)], self._ranks)
        arrays = self.cache.buffers, self._running.pages.array, self._arguments(given), flight.for_draft, tokens
        run = self.programs.drafting(packing.bucket, depth)
        self.cache.buffers, drafts = hosts.in_turn(run(self.weights.leaves, self._draft_weights, *arrays))
        if depth:
            flight.results["drafts"] = hosts.start_fetch(drafts)

    def read(self, flight: Flight) -> tuple[Samples, Routes | None, np.ndarray | None]:
        """Wait for a step's samples, its expert counts (with no `ids`), and a row of drafts for each request."""
        found, packing = jax.tree.map(np.asarray, flight.results), flight.packing
        self.experts.check()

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
