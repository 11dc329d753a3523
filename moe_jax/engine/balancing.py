"""Balancing between the engine's steps, and recording what it sees."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from moe_jax import balance
from moe_jax.balance.config import BalancerConfig
from moe_jax.balance.files import check_no_statistics, write_statistics
from moe_jax.balance.moving import move_layer
from moe_jax.balance.placement import Placement, as_placement
from moe_jax.errors import MoEJaxError
from moe_jax.files import make_folder
from moe_jax.models.decoder import Model
from moe_jax.moe.finding import moe_layers, slots_of
from moe_jax.moe.slots import first_placement

logger = logging.getLogger(__name__)


class Balancer:
    """Layers take turns. A plan is made while the next step runs and applied after it, so all hosts keep in step."""

    def __init__(self, model: Model, config: BalancerConfig) -> None:
        self._config, self._layers = config, [layer for _, layer in moe_layers(model)]
        self._experts, self._ep = model.config.moe.num_experts, model.layout.ep
        first = config.assignments(model.moe_layer_ids, self._experts, self._ep)
        if first is None and (self._layers[0].slots is None or len(slots_of(self._layers[0])) != config.num_slots):
            row = np.asarray(first_placement(self._experts, self._ep, config.num_slots))
            first = Placement([row] * len(self._layers), self._ep)
        if first is not None:
            balance.apply(model, first)
        self._loads = np.zeros((len(self._layers), self._experts))
        self._next = 0
        self._pending: tuple[list[int], Future[Placement]] | None = None
        self._worker = ThreadPoolExecutor(1, "moe_jax-planner")

    def warm_up(self) -> None:
        if self._config.layer_updates_per_iter:
            move_layer(self._layers[0], slots_of(self._layers[0]), always=True)

    def after_step(self, counts: np.ndarray) -> dict[int, np.ndarray]:
        """Take in a step's `[layers, experts]` counts. Returns the slots of the layers whose plans are due."""
        if not self._config.layer_updates_per_iter:
            return {}
        self._loads = balance.accumulate(self._loads, counts, self._config.decay)
        pending, self._pending = self._pending, None
        due = dict(zip(pending[0], pending[1].result().slot_to_expert, strict=True)) if pending else {}
        # A plan is out of date if the model's owner has since changed the number of slots.
        due = {index: row for index, row in due.items() if len(row) == len(slots_of(self._layers[index]))}
        count = min(self._config.layer_updates_per_iter, len(self._layers))
        turn = [(self._next + i) % len(self._layers) for i in range(count)]
        self._next = turn[-1] + 1
        previous = Placement([due[i] if i in due else slots_of(self._layers[i]) for i in turn], self._ep, self._experts)
        self._pending = turn, self._worker.submit(self._plan, self._loads[turn], previous)
        return due

    def move(self, due: dict[int, np.ndarray]) -> int:
        """Returns how many slots changed."""
        moved = sum(int((row != slots_of(self._layers[index])).sum()) for index, row in due.items())
        for index, row in due.items():
            move_layer(self._layers[index], row)
        return moved

    def _plan(self, loads: np.ndarray, previous: Placement) -> Placement:
        sizes = {"num_slots": previous.num_slots, "ep": previous.ep}
        new = (self._config.planner or balance.plan)(
            loads, **sizes, previous=previous, max_moves=self._config.max_moves
        )
        as_placement(new).require(
            "the planner was asked for", num_layers=len(loads), num_experts=self._experts, **sizes
        )
        return new


class Recorder:
    """Keeps the counts of some steps, by logical expert, and writes them as TensorRT-LLM does."""

    def __init__(self, model: Model, folder: Path, steps: range) -> None:
        if not isinstance(steps, range) or steps.step != 1 or not steps or steps.start < 0:
            raise MoEJaxError(f"steps must be a range such as range(100, 200), not {steps!r}.")
        check_no_statistics(folder)
        make_folder(folder)
        self._model, self._folder, self._steps, self._seen = model, folder, steps, 0
        self._kept: list[np.ndarray] = []

    def after_step(self, counts_by_rank: np.ndarray) -> None:
        if self._seen in self._steps:
            # Readers take `ep` from the number of files, so the ranks that hold tokens are folded into that many.
            folded = np.zeros((self._model.layout.ep, *counts_by_rank.shape[1:]), np.int32)
            np.add.at(folded, np.arange(len(counts_by_rank)) % len(folded), counts_by_rank)
            self._kept.append(folded)
        self._seen += 1

    def write(self) -> None:
        layer_ids: Sequence[int] = self._model.moe_layer_ids
        if not self._kept:
            logger.warning(
                "No statistics were written: %d steps ran, and recording starts at %d.", self._seen, self._steps.start
            )
        elif jax.process_index() == 0:
            write_statistics(
                self._folder, np.stack(self._kept), self._steps.start, layer_ids, self._model.config.moe.top_k
            )
