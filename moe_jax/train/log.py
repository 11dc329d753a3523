"""A run's `loss.jsonl`, with a row for each step and each evaluation, and its copy for TensorBoard."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from moe_jax.balance.statistics import busiest_over_mean
from moe_jax.errors import MoEJaxError
from moe_jax.files import is_stream, make_folder, read_lines, write_atomically, writing
from moe_jax.options import flatten
from moe_jax.sharding import hosts

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter

LOG_NAME = "loss.jsonl"
_ROW_START = '{"step": '

type LogRow = dict[str, Any]


class LossLog:
    """A run's log of losses and metrics. Only the first host writes it, and calls `on_row` with each row."""

    def __init__(self, path: Path, on_row: Callable[[LogRow], None] | None = None) -> None:
        self._path, self._on_row = path, on_row
        self._board: SummaryWriter | None = None

    def rows_until(self, step: int) -> list[str]:
        """The log's lines up to `step`. A file that something else wrote is refused."""
        is_file = self._path.exists() and not is_stream(self._path)
        lines, kept = list(read_lines(self._path)) if is_file else [], []
        for number, line in lines:
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if number == lines[-1][0] and line.startswith(_ROW_START[: len(line)]):  # A kill tore it.
                    break
                row = None
            match row:
                case {"step": int(at), "grad_norm": _, "rank_imbalance": _} | {"step": int(at), "eval_loss": _}:
                    kept += [line] if step and at <= step else []
                case _:
                    raise MoEJaxError(f"{self._path}, line {number} is not from a run. Move it, or use a new folder.")
        return kept

    @contextlib.contextmanager
    def continuing_after(self, step: int, tensorboard: Path | None) -> Iterator[None]:
        """Open the log, and any copy for TensorBoard, for the block. All hosts must call this.

        The rows after `step` are dropped. A killed run wrote them after its last checkpoint, and will write them again.
        """
        hosts.on_first(lambda: self._open(step, tensorboard))
        try:
            yield
        finally:
            if self._board is not None:
                with writing(tensorboard):
                    self._board.close()

    def _open(self, step: int, tensorboard: Path | None) -> None:
        write_atomically(self._path, "".join(f"{line}\n" for line in self.rows_until(step)).encode())
        if tensorboard is not None:
            from tensorboardX import SummaryWriter

            make_folder(tensorboard)
            with writing(tensorboard):
                self._board = SummaryWriter(
                    str(tensorboard.absolute()),
                    purge_step=step + 1 if step else 0,
                    max_queue=0,  # No limit. A full disk ends the writer's thread, and a full queue would then hang.
                    filename_suffix=f".{time.time_ns()}",  # An earlier file may have the same second and host.
                )

    def add(self, step: int, values: Mapping[str, object]) -> None:
        """Write a row. In TensorBoard, a nested mapping becomes a group of charts."""
        if jax.process_index() != 0:
            return
        row = {"step": step, **values}
        with writing(self._path), open(self._path, "a") as file:
            file.write(json.dumps(row) + "\n")
        if self._board is not None:
            for name, value in flatten(values).items():
                self._board.add_scalar(name.replace(".", "/"), value, step)
            with writing(self._board.logdir):
                self._board.flush()  # The writer's thread would not report a full disk.
        if self._on_row is not None:
            self._on_row(row)


def expert_load(counts: np.ndarray | None, layer_ids: Sequence[int]) -> dict[str, object]:
    """A summary of a step's `[layers, experts]` counts, which are too many to log. Empty for a dense model."""
    if counts is None:
        return {}
    imbalance = busiest_over_mean(counts)
    return {
        "expert_imbalance": float(imbalance.mean()),
        "idle_experts": float((counts == 0).mean()),
        "expert_imbalance_by_layer": dict(zip(map(str, layer_ids), imbalance.round(3).tolist(), strict=True)),
    }
