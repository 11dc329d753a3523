"""The balancer's options, TensorRT-LLM's files for them and for expert statistics, and replaying a recorded run."""

import io
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic
import safetensors.numpy
from ruamel.yaml import YAML

from moe_jax.balance.placement import MAX_RANKS, MAX_SLOTS, Placement, as_placement, check_row, twins
from moe_jax.balance.planner import plan
from moe_jax.balance.statistics import DECAY, replay
from moe_jax.errors import MoEJaxError, check_at_most, check_choice
from moe_jax.files import PathName, as_path, blaming, read_json, read_text, read_yaml, write_atomically
from moe_jax.kernels.router import MAX_EXPERTS
from moe_jax.moe.replicas import check_slots, first_placement, is_small_step, rule_for
from moe_jax.moe.runtime import SPLITS
from moe_jax.options import Count, Natural, Options, Real, Whole

logger = logging.getLogger(__name__)

# TensorRT-LLM's format has no field for the number of ranks, so our files give it in a comment.
_EP_COMMENT = "# Planned for ep = "
_META = "meta_info.json"
_RUN = "run_info.json"  # TensorRT-LLM neither writes nor reads this file.
_TENSOR_NAME = re.compile(r"(\d{1,9})_(\d{1,9})", re.ASCII)


class BalancerConfig(Options):
    """The options of expert-parallel load balancing (EPLB): those of TensorRT-LLM's balancer file, and a few more.

    Attributes:
        num_slots: Expert slots in a layer, over all `ep` ranks.
        layer_updates_per_iter: Layers that are replanned after each step, in turn. 0 keeps the first placement.
        initial_global_assignments: For each MoE layer's number in the model, the expert in each slot.
        planned_for_ep: The `ep` that the assignments were planned for. Running on another gives a warning.
        max_moves: The most slots of a layer that one plan changes. By default, 15%.
        max_moves_per_step: The most slots that change after one step, over all layers. By default, one for every two
            ranks, and at least 2, for each of `layer_updates_per_iter`.
        decay: Multiplies the loads after each step.
        planner: Called as `planner(loads, num_slots=, ep=, previous=, max_moves=)`. Its result must be the same on
            every host.
    """

    num_slots: Annotated[Count, pydantic.Field(le=MAX_SLOTS)]
    layer_updates_per_iter: Natural = 0
    initial_global_assignments: dict[Natural, list[Whole]] | None = pydantic.Field(None, repr=False)
    planned_for_ep: Count | None = None
    max_moves: Natural | None = None
    max_moves_per_step: Annotated[Whole, pydantic.Field(ge=2)] | None = None  # A swap takes two.
    decay: Annotated[Real, pydantic.Field(ge=0, le=1)] = DECAY
    planner: Callable[..., Placement] | None = None

    def assignments(self, layer_ids: Sequence[int], num_experts: int, ep: int) -> Placement | None:
        """The first placement, if one is given, checked against a model. Entries past its last layer are for MTP."""
        check_slots(self.num_slots, num_experts, ep)
        if not layer_ids:
            raise MoEJaxError("There is nothing to balance: the model is cut off before its first MoE layer.")
        if (given := self.initial_global_assignments) is None:
            return None
        known = f"The model's MoE layers are {layer_ids[0]} to {layer_ids[-1]}."
        for layer in layer_ids:
            if layer not in given:
                raise MoEJaxError(f"initial_global_assignments has no layer {layer}. {known}")
        for layer, row in given.items():
            place = f"Layer {layer} of initial_global_assignments"
            if layer not in layer_ids and layer < layer_ids[-1]:
                raise MoEJaxError(f"{place} is a dense layer. {known}")
            if len(row) != self.num_slots:
                raise MoEJaxError(f"{place} lists {len(row)} slots, but num_slots is {self.num_slots}.")
            check_row(place, row, num_experts)
        return Placement([given[layer] for layer in layer_ids], ep, num_experts)

    def warn_if_ill_suited(self, assignments: Placement, layer_ids: Sequence[int]) -> None:
        """Warn if the assignments are for another `ep`, or waste slots. That costs balance, and changes no output."""
        ep, faults = assignments.ep, []
        if self.planned_for_ep not in (None, ep):
            faults.append(f"were planned for ep = {self.planned_for_ep}")
        if (wasted := np.argwhere(twins(assignments))).size:
            layer, slot = wasted[0]
            faults.append(
                f"waste {len(wasted)} slot(s): rank {slot * ep // self.num_slots} holds expert "
                f"{assignments.slot_to_expert[layer, slot]} of layer {layer_ids[layer]} twice"
            )
        if faults:
            risk = f"On ep = {ep} ranks, initial_global_assignments may balance badly. They {', and '.join(faults)}."
            logger.warning("%s Plan again with `moe-jax balance plan --ep %d`.", risk, ep)


def read_balancer(value: Any) -> Any:
    """A `BalancerConfig` from the name of a YAML file. Any other value is returned as it is, for pydantic."""
    if not isinstance(value, str | os.PathLike):
        return value
    fields = read_yaml(path := as_path(value))
    # A pipe cannot be read a second time.
    if path.is_file() and (comment := re.search(rf"^{_EP_COMMENT}(\d{{1,9}})\b", read_text(path), re.MULTILINE)):
        fields.setdefault("planned_for_ep", int(comment[1]))
    with blaming(value):
        return BalancerConfig(**{str(name): field for name, field in fields.items()})


class Statistics(NamedTuple):
    """Recorded expert loads. `counts` is `[iterations, layers, experts]`, summed over `num_ranks` ranks."""

    counts: np.ndarray
    iterations: list[int]
    layer_ids: list[int]
    num_ranks: int


class RunInfo(Options):
    """The settings that decided how a recorded run split tokens among replicas, which its counts do not show.

    Attributes:
        padded_pairs: For each iteration, the (token, choice) pairs that one copy of the experts had room for.
        data_parallel: The copies of the experts, whose counts are summed in the statistics.
    """

    model_config = pydantic.ConfigDict(extra="ignore")

    padded_pairs: Annotated[list[Count], pydantic.Field(repr=False)]
    replica_split: str
    ranks_per_machine: Count
    data_parallel: Count


def _read_assignments(path: PathName) -> tuple[BalancerConfig, list[int], int]:
    """A balancer file's options, the numbers of its layers, and how many experts they have."""
    config = read_balancer(as_path(path))
    if not (rows := config.initial_global_assignments):
        raise MoEJaxError(f"{path} has no initial_global_assignments.")
    last_expert = max(max(row, default=0) for row in rows.values())
    check_at_most(f"{path}: an expert's id", last_expert, MAX_EXPERTS - 1, minimum=0)
    return config, sorted(rows), last_expert + 1


def read_placement(path: PathName, ep: int) -> Placement:
    """A balancer file's layers, in order, on `ep` ranks. It warns if the file was planned for another number."""
    _, layer_ids, experts = _read_assignments(path)
    return read_layers(path, layer_ids, experts, ep)


def counts_slots_of(folder: PathName, path: PathName) -> bool:
    """Whether a statistics folder counts a balancer file's slots and not its experts, judging by their number."""
    config, _, experts = _read_assignments(path)
    return read_json(as_path(folder) / _META).get("num_experts") == config.num_slots > experts


def read_layers(path: PathName, layer_ids: Sequence[int], num_experts: int, ep: int) -> Placement:
    """A balancer file's placement of the layers with these numbers, as the engine would take it."""
    check_at_most("ep", ep, MAX_RANKS)
    config, _, _ = _read_assignments(path)
    with blaming(path):
        placement = config.assignments(layer_ids, num_experts, ep)
    assert placement is not None
    config.warn_if_ill_suited(placement, layer_ids)
    return placement


def write_placement(
    path: PathName, placement: Placement, layer_ids: Sequence[int] | None = None, *, layer_updates_per_iter: int = 0
) -> None:
    """Write a balancer file. `layer_ids` are the layers' numbers in the model: its `moe_layer_ids`."""
    layers = as_placement(placement).num_layers
    ids = range(layers) if layer_ids is None else layer_ids
    placement.require("layer_ids has", num_layers=len(ids))
    if len(set(ids)) < layers:
        raise MoEJaxError("layer_ids names a layer twice. Give each layer its own number.")
    config = BalancerConfig(
        num_slots=placement.num_slots,
        layer_updates_per_iter=layer_updates_per_iter,
        initial_global_assignments=dict(zip(ids, placement.slot_to_expert.tolist(), strict=True)),
    )
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.representer.sort_base_mapping_type_on_output = False
    writer.width = 10**6  # One line for each layer.
    writer.dump(config.model_dump(exclude_unset=True), text)
    write_atomically(as_path(path), f"{text.getvalue()}{_EP_COMMENT}{placement.ep}\n".encode())


def check_no_statistics(folder: Path) -> None:
    folder = as_path(folder)
    if any(os.path.lexists(folder / name) for name in (_META, _RUN)) or _rank_files(folder):
        raise MoEJaxError(f"{folder} already holds statistics. Name a new folder, or remove that one.")


def _rank_files(folder: Path) -> list[Path]:
    found = folder.glob("rank*.safetensors") if os.path.isdir(folder) else ()
    return [path for path in found if re.fullmatch(r"rank\d+", path.stem)]


def write_statistics(
    folder: Path, counts: np.ndarray, first: int, layer_ids: Sequence[int], top_k: int, run: RunInfo | None = None
) -> None:
    """Write a statistics folder. `counts` is `[iterations, ranks, layers, experts]`, from iteration `first` on."""
    folder = as_path(folder)
    for rank in range(counts.shape[1]):
        tensors = {
            f"{first + step}_{layer}": row.astype(np.int64)
            for step, rows in enumerate(counts[:, rank])
            for layer, row in zip(layer_ids, rows, strict=True)
        }
        write_atomically(folder / f"rank{rank}.safetensors", safetensors.numpy.save(tensors))
    if run is not None:
        write_atomically(folder / _RUN, run.model_dump_json().encode())
    meta = {"num_experts": counts.shape[3], "num_experts_per_token": top_k}
    write_atomically(folder / _META, json.dumps(meta).encode())  # Last, so that a folder cut short cannot be read.


def read_statistics(folder: PathName, recorded_with: PathName | None = None) -> Statistics:
    """Read a folder of expert statistics in TensorRT-LLM's format, summed over its ranks.

    Args:
        recorded_with: The balancer file that TensorRT-LLM ran with, if any. It then counted slots, and not experts.
    """
    folder = as_path(folder)
    experts: Any = read_json(folder / _META).get("num_experts")
    check_at_most(f"{folder / _META}: num_experts", experts, MAX_EXPERTS)
    ranks = len(_rank_files(folder))
    total = None
    for rank in range(max(1, ranks)):
        rows = _read_rank(path := folder / f"rank{rank}.safetensors", experts)
        if total is None:
            iterations, layers = range(min(rows)[0], max(rows)[0] + 1), sorted({layer for _, layer in rows})
        wanted = ((iteration, layer) for iteration in iterations for layer in layers)
        if (absent := next((key for key in wanted if key not in rows), None)) is not None:
            raise MoEJaxError(f"{path} has nothing for iteration {absent[0]} of layer {absent[1]}.")
        if len(rows) != len(iterations) * len(layers):
            raise MoEJaxError(f"{path} has iterations or layers that rank0.safetensors lacks.")
        counts = np.array([rows[key] for key in sorted(rows)], np.int64).reshape(len(iterations), len(layers), -1)
        total = counts if total is None else total + counts
    assert total is not None
    found = Statistics(total, list(iterations), layers, ranks)
    if recorded_with is not None and os.path.lexists(folder / _RUN):
        raise MoEJaxError(f"{folder} was recorded by this library, which always counts experts. Name no balancer file.")
    return found if recorded_with is None else _by_expert(found, recorded_with)


def _by_expert(by_slot: Statistics, path: PathName) -> Statistics:
    config, _, experts = _read_assignments(path)
    if config.layer_updates_per_iter:
        raise MoEJaxError(
            f"{path} moves the experts while it runs, so which expert a slot held is not known. Record with "
            "layer_updates_per_iter: 0, or with no balancer."
        )
    if config.num_slots != (slots := by_slot.counts.shape[2]):
        raise MoEJaxError(f"{path} has {config.num_slots} slots, but the statistics count {slots}.")
    placement = read_layers(path, by_slot.layer_ids, experts, by_slot.num_ranks)
    holds = placement.slot_to_expert[:, :, None] == np.arange(placement.num_experts)
    return by_slot._replace(counts=np.einsum("ils,lse->ile", by_slot.counts, holds))


def _read_rank(path: Path, experts: int) -> dict[tuple[int, int], np.ndarray]:
    if not path.is_file():
        raise MoEJaxError(f"Cannot read {path}: it is missing, or is not a file.")
    rows = {}
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            for name in file.keys():  # noqa: SIM118 (it is not a mapping)
                if not (match := _TENSOR_NAME.fullmatch(name)):
                    raise MoEJaxError(f"{path} has a tensor {name!r}, but names must be ITERATION_LAYER.")
                if (key := (int(match[1]), int(match[2]))) in rows:
                    raise MoEJaxError(f"{path} has iteration {key[0]} of layer {key[1]} twice.")
                header = file.get_slice(name)  # Checked first, so that a tensor of any other size is never read.
                is_counts = header.get_shape() == [experts] and header.get_dtype().startswith(("I", "U"))
                if not is_counts or (row := file.get_tensor(name)).min() < 0 or row.max() >= 2**31:
                    raise MoEJaxError(
                        f"{path}: tensor {name} must hold a count for each of the {experts} experts, below 2**31."
                    )
                rows[key] = row
    except (OSError, safetensors.SafetensorError) as error:
        raise MoEJaxError(f"Cannot read {path}: {error}.") from None
    if not rows:
        raise MoEJaxError(f"{path} holds no iterations.")
    return rows


class RankLoads(NamedTuple):
    """The load that recorded steps would put on each EP rank under some placement.

    Attributes:
        tokens: `[iterations, layers, ranks]`.
        reads: `[small iterations, layers]`: the most experts whose weights any rank reads.
    """

    tokens: np.ndarray
    reads: np.ndarray

    def imbalance(self) -> np.ndarray:
        """Return each layer's busiest rank's load over the mean. Steps are weighted by tokens, as in `Stats`."""
        busiest, mean = self.tokens.max(2).sum(0), self.tokens.mean(2).sum(0)
        return np.divide(busiest, mean, out=np.ones(len(mean)), where=mean > 0)


class RecordedRun(NamedTuple):
    """Some steps of a run, with the settings that are needed to replay them over any placement."""

    statistics: Statistics
    run: RunInfo

    def unbalanced(self, ep: int) -> Placement:
        """The placement of a model with no balancer."""
        check_at_most("ep", ep, MAX_RANKS)
        _, layers, experts = self.statistics.counts.shape
        row = first_placement(experts, ep, None)
        return Placement([np.arange(experts) if row is None else row] * layers, ep)

    def planned(self, ep: int, num_slots: int | None = None, ranks_per_machine: int | None = None) -> Placement:
        """A plan for these steps. By default it has one spare slot on each rank, and is for the recorded machines."""
        loads, recorded = self.statistics.counts.sum(0), self.run.ranks_per_machine
        if num_slots is None:
            num_slots = min(self.unbalanced(ep).num_slots + ep, loads.shape[1] * ep)
        if ranks_per_machine is None and recorded < self.statistics.num_ranks and ep % recorded == 0:
            ranks_per_machine = recorded
        return plan(loads, num_slots, ep, ranks_per_machine=ranks_per_machine)

    def rank_loads(self, placement: Placement, num_slots: int) -> RankLoads:
        """Split each step over the placement's ranks, as an engine with `num_slots` would."""
        rules = [rule_for(self.run.replica_split, pairs, num_slots) for pairs in self.run.padded_pairs]
        small = [is_small_step(pairs, num_slots) for pairs in self.run.padded_pairs]
        slots = replay(self.statistics.counts, placement, rules)
        return RankLoads(slots.sum(3), (slots[small] > 0).sum(3).max(2))

    def warn_if_estimated(self, placement: Placement) -> None:
        if (copies := self.run.data_parallel) > 1:
            reason = f"the statistics sum {copies} data-parallel copies, which split their steps apart"
        elif self.run.replica_split == "even" and placement.num_slots > placement.num_experts:
            reason = "under replica_split='even' each rank deals its own tokens, and the statistics sum the ranks"
        else:
            return
        logger.warning("These figures are estimates: %s.", reason)


def read_run(
    folder: PathName, recorded_with: PathName | None = None, start: int = 0, stop: int | None = None
) -> RecordedRun:
    """The iterations of a statistics folder from `start` up to `stop`. `recorded_with` is `read_statistics`'s."""
    found = read_statistics(folder, recorded_with)
    first, last = found.iterations[0], found.iterations[-1]
    if not (kept := [i for i in found.iterations if start <= i and (stop is None or i < stop)]):
        raise MoEJaxError(f"No iteration is left. {folder} has {first} to {last}.")
    if os.path.lexists(path := as_path(folder) / _RUN):
        fields, steps = read_json(path), len(found.iterations)
        with blaming(path):
            run = RunInfo(**fields)
            check_choice("replica_split", run.replica_split, SPLITS)
        if len(run.padded_pairs) != steps:
            raise MoEJaxError(f"{path} describes {len(run.padded_pairs)} iterations, but the statistics have {steps}.")
    else:
        if recorded_with is None:
            logger.warning(
                "These statistics are taken to be of %d experts. If TensorRT-LLM's balancer was on, they count its "
                "slots: name its file with --recorded-with.",
                found.counts.shape[2],
            )
        pairs = found.counts.sum(2).max(1).clip(1).tolist()  # With no record of padding, a step is its counts.
        run = RunInfo(padded_pairs=pairs, replica_split="auto", ranks_per_machine=found.num_ranks, data_parallel=1)
    rows = slice(kept[0] - first, kept[-1] + 1 - first)
    run = run.model_copy(update={"padded_pairs": run.padded_pairs[rows]})
    return RecordedRun(found._replace(counts=found.counts[rows], iterations=kept), run)
