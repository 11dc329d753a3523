"""Online expert load balancing (EPLB) between the engine's steps, and recording of expert loads."""

import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from moe_jax import balance
from moe_jax.balance.files import BalancerConfig, RunInfo, check_no_statistics, write_statistics
from moe_jax.balance.moving import move_layer, refuse_unknown_optimizers
from moe_jax.balance.placement import Placement, as_placement
from moe_jax.balance.planner import step_towards
from moe_jax.errors import MoEJaxError
from moe_jax.files import make_folder
from moe_jax.models.decoder import Model
from moe_jax.moe.layer import moe_layers, slots_of
from moe_jax.moe.replicas import first_placement

logger = logging.getLogger(__name__)


class Balancer:
    """Rebalances experts over the EP ranks: layers are replanned in turn, and a few slots move after each step.

    Plans are made on another thread. Each is adopted only when the previous one has been carried out, however early it
    was ready, so that all hosts make the same moves at the same step.
    """

    def __init__(self, model: Model, config: BalancerConfig) -> None:
        self._config, self._layers = config, [layer for _, layer in moe_layers(model)]
        self._experts, self._ep = model.config.moe.num_experts, model.layout.ep
        first = config.assignments(model.moe_layer_ids, self._experts, self._ep)
        if first is not None:
            config.warn_if_ill_suited(first, model.moe_layer_ids)
        elif self._layers[0].slots is None or len(slots_of(self._layers[0])) != config.num_slots:
            row = np.asarray(first_placement(self._experts, self._ep, config.num_slots))
            first = Placement([row] * len(self._layers), self._ep)
        if first is not None:
            balance.apply(model, first)
        if config.layer_updates_per_iter:
            refuse_unknown_optimizers(self._layers)
        self._loads = np.zeros((len(self._layers), self._experts))
        self._moves_per_step = config.max_moves_per_step or config.layer_updates_per_iter * max(2, self._ep // 2)
        self._planner = config.planner or balance.plan
        if self._planner is balance.plan:  # A user's own planner is called with the documented keywords only.
            together = model.runtime.partition.ranks_per_machine("experts")
            self._planner = functools.partial(balance.plan, ranks_per_machine=together)
        self._next = 0
        self._targets: dict[int, np.ndarray] = {}  # By layer, the planned slots that it has not yet reached.
        self._pending: tuple[list[int], Future[Placement]] | None = None
        self._worker = ThreadPoolExecutor(1, "moe_jax-planner")

    def warm_up(self) -> None:
        if self._config.layer_updates_per_iter:
            move_layer(self._layers[0], slots_of(self._layers[0]), always=True)

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def after_step(self, counts: np.ndarray) -> dict[int, np.ndarray]:
        """Take in a step's `[layers, experts]` counts. Returns the new slots of the layers that should move now."""
        if not self._config.layer_updates_per_iter:
            return {}
        self._loads = balance.accumulate(self._loads, counts, self._config.decay)
        self._drop_outdated_targets()
        if not self._targets:
            self._take_up_plan()
        due, budget = {}, self._moves_per_step
        for index, target in list(self._targets.items()):
            present = slots_of(self._layers[index])
            due[index] = step_towards(present, target, self._ep, budget)
            budget -= int((due[index] != present).sum())
            if (due[index] != target).any():
                break
            del self._targets[index]
        return {index: row for index, row in due.items() if (row != slots_of(self._layers[index])).any()}

    def _drop_outdated_targets(self) -> None:
        """Drop targets with the wrong number of slots, which the model's owner may have changed since planning."""
        self._targets = {i: row for i, row in self._targets.items() if len(row) == len(slots_of(self._layers[i]))}

    def _take_up_plan(self) -> None:
        """Make the pending plan the target, and start on the next layers' plan."""
        pending, self._pending = self._pending, None
        if pending:
            self._targets = dict(zip(pending[0], pending[1].result().slot_to_expert, strict=True))
            self._drop_outdated_targets()
        count = min(self._config.layer_updates_per_iter, len(self._layers))
        turn = [(self._next + i) % len(self._layers) for i in range(count)]
        self._next = turn[-1] + 1
        rows = [self._targets[i] if i in self._targets else slots_of(self._layers[i]) for i in turn]
        previous = Placement(rows, self._ep, self._experts)
        self._pending = turn, self._worker.submit(self._plan, self._loads[turn], previous)

    def move(self, due: dict[int, np.ndarray]) -> int:
        """Move these layers' experts to their new slots. Returns how many slots changed."""
        moved = sum(int((row != slots_of(self._layers[index])).sum()) for index, row in due.items())
        for index, row in due.items():
            move_layer(self._layers[index], row)
        return moved

    def _plan(self, loads: np.ndarray, previous: Placement) -> Placement:
        sizes = {"num_slots": previous.num_slots, "ep": previous.ep}
        new = self._planner(loads, **sizes, previous=previous, max_moves=self._config.max_moves)
        wanted = sizes | {"num_layers": len(loads), "num_experts": self._experts}
        as_placement(new).require("the planner was asked for", **wanted)
        return new


class Recorder:
    """Records each logical expert's token counts over a range of steps, and writes them in TensorRT-LLM's format."""

    def __init__(self, model: Model, folder: Path, steps: range) -> None:
        if not isinstance(steps, range) or steps.step != 1 or not steps or steps.start < 0:
            raise MoEJaxError(f"steps must be a range such as range(100, 200), not {steps!r}.")
        check_no_statistics(folder)
        make_folder(folder)
        self._model, self._folder, self._steps, self._seen = model, folder, steps, 0
        self._kept: list[np.ndarray] = []
        self._padded_pairs: list[int] = []

    def after_step(self, counts_by_rank: np.ndarray, tokens_per_rank: int) -> None:
        """Take in a step's `[ranks, layers, experts]` counts. `tokens_per_rank` includes padding."""
        if self._seen in self._steps:
            # Readers take `ep` from the number of files, so the ranks that hold tokens are folded into that many.
            folded = np.zeros((self._model.layout.ep, *counts_by_rank.shape[1:]), np.int32)
            np.add.at(folded, np.arange(len(counts_by_rank)) % len(folded), counts_by_rank)
            self._kept.append(folded)
            senders = self._model.runtime.partition.size("senders")
            self._padded_pairs.append(tokens_per_rank * senders * self._model.config.moe.top_k)
        self._seen += 1

    def write(self) -> None:
        if not self._kept:
            logger.warning(
                "No statistics were written: %d steps ran, and recording starts at %d.", self._seen, self._steps.start
            )
        elif jax.process_index() == 0:
            runtime = self._model.runtime
            run = RunInfo(
                padded_pairs=self._padded_pairs,
                replica_split=runtime.replica_split,
                ranks_per_machine=runtime.partition.ranks_per_machine("experts"),
                data_parallel=runtime.layout.dp * runtime.layout.fsdp,
            )
            layer_ids, top_k = self._model.moe_layer_ids, self._model.config.moe.top_k
            write_statistics(self._folder, np.stack(self._kept), self._steps.start, layer_ids, top_k, run)
