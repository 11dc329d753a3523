"""TensorRT-LLM's balancer file and expert-statistics folder."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import yaml

from moe_jax.balance.config import BalancerConfig, read_balancer
from moe_jax.balance.placement import Placement, as_placement
from moe_jax.errors import MoEJaxError, check_count
from moe_jax.files import PathName, read_json, write_atomically

_META = "meta_info.json"


class Statistics(NamedTuple):
    """`counts` is `[iterations, layers, experts]`, summed over the `num_ranks` ranks that recorded them."""

    counts: np.ndarray
    iterations: list[int]
    layer_ids: list[int]
    num_ranks: int


def read_placement(path: PathName, ep: int) -> Placement:
    """A balancer file's layers, in order. The file does not say how many ranks it is for."""
    config = read_balancer(os.fspath(path))
    if not (given := config.initial_global_assignments):
        raise MoEJaxError(f"{path} has no initial_global_assignments.")
    check_count("ep", ep)
    return config.assignments(sorted(given), max(max(row, default=0) for row in given.values()) + 1, ep)


def write_placement(
    path: PathName, placement: Placement, layer_ids: Sequence[int] | None = None, *, layer_updates_per_iter: int = 0
) -> None:
    """Write a balancer file. `layer_ids` are the layers' numbers in the model: its `moe_layer_ids`."""
    ids = range(as_placement(placement).num_layers) if layer_ids is None else layer_ids
    placement.require("layer_ids has", num_layers=len(set(ids)))
    config = BalancerConfig(
        num_slots=placement.num_slots,
        layer_updates_per_iter=layer_updates_per_iter,
        initial_global_assignments=dict(zip(ids, placement.slot_to_expert.tolist(), strict=True)),
    )
    text = yaml.safe_dump(config.model_dump(exclude_unset=True), default_flow_style=None, sort_keys=False, width=10**6)
    write_atomically(Path(path), text.encode())


def check_no_statistics(folder: Path) -> None:
    if (folder / _META).exists() or any(folder.glob("rank*.safetensors")):
        raise MoEJaxError(f"{folder} already holds statistics. Name a new folder, or remove that one.")


def write_statistics(folder: Path, counts: np.ndarray, first: int, layer_ids: Sequence[int], top_k: int) -> None:
    """`counts` is `[iterations, ranks, layers, experts]`, from iteration `first` on."""
    for rank in range(counts.shape[1]):
        tensors = {
            f"{first + step}_{layer}": row.astype(np.int64)
            for step, rows in enumerate(counts[:, rank])
            for layer, row in zip(layer_ids, rows, strict=True)
        }
        write_atomically(folder / f"rank{rank}.safetensors", safetensors.numpy.save(tensors))
    meta = {"num_experts": counts.shape[3], "num_experts_per_token": top_k}
    write_atomically(folder / _META, json.dumps(meta).encode())  # Last, so that a folder cut short cannot be read.


def read_statistics(folder: PathName) -> Statistics:
    folder = Path(folder)
    experts = read_json(folder / _META).get("num_experts")
    check_count(f"{folder / _META}: num_experts", experts)
    ranks = sum(bool(re.fullmatch(r"rank\d+", path.stem)) for path in folder.glob("rank*.safetensors"))
    total = None
    for rank in range(max(1, ranks)):
        rows = _read_rank(path := folder / f"rank{rank}.safetensors", experts)
        if total is None:
            iterations, layers = list(range(min(rows)[0], max(rows)[0] + 1)), sorted({layer for _, layer in rows})
        wanted = ((iteration, layer) for iteration in iterations for layer in layers)
        if (absent := next((key for key in wanted if key not in rows), None)) is not None:
            raise MoEJaxError(f"{path} has nothing for iteration {absent[0]} of layer {absent[1]}.")
        if len(rows) != len(iterations) * len(layers):
            raise MoEJaxError(f"{path} has iterations or layers that rank0.safetensors lacks.")
        counts = np.array([rows[key] for key in sorted(rows)], np.int64).reshape(len(iterations), len(layers), -1)
        total = counts if total is None else total + counts
    assert total is not None
    return Statistics(total, iterations, layers, ranks)


def _read_rank(path: Path, experts: object) -> dict[tuple[int, int], np.ndarray]:
    try:
        tensors = safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise MoEJaxError(f"Cannot read {path}: {error}.") from None
    rows = {}
    for name, row in tensors.items():
        if not (match := re.fullmatch(r"(\d{1,7})_(\d+)", name)):
            raise MoEJaxError(f"{path} has a tensor {name!r}, but names must be ITERATION_LAYER.")
        if row.shape != (experts,) or not np.issubdtype(row.dtype, np.integer) or (row < 0).any():
            raise MoEJaxError(f"{path}: tensor {name} must hold a count for each of the {experts} experts.")
        rows[int(match[1]), int(match[2])] = row
    if not rows:
        raise MoEJaxError(f"{path} holds no iterations.")
    return rows
