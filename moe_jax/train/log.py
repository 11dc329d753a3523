"""A run's `loss.jsonl`, with a row for each step and each evaluation, and its copy for TensorBoard."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from moe_jax.balance.statistics import busiest_over_mean
from moe_jax.errors import MoEJaxError
from moe_jax.files import is_stream, make_folder, read_lines, write_atomically, writing
from moe_jax.options import flatten
from moe_jax.sharding import hosts

LOG_NAME = "loss.jsonl"
_ROW_START = '{"step": '

type LogRow = dict[str, Any]


class LossLog:
    """A run's log of losses and metrics. Only the first host writes it, and calls `on_row` with each row."""

    def __init__(self, path: Path, on_row: Callable[[LogRow], None] | None = None) -> None:
        self._path, self._on_row = path, on_row
        self._board: _Board | None = None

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
                case (
                    {"step": int(at), "grad_norm": _, "rank_imbalance": _}
                    | {"step": int(at), "eval_loss": _}
                    | {"step": int(at), "eval_completions/mean_length": _}
                ):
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
                self._board.close()

    def _open(self, step: int, tensorboard: Path | None) -> None:
        write_atomically(self._path, "".join(f"{line}\n" for line in self.rows_until(step)).encode())
        if tensorboard is not None:
            self._board = _Board(tensorboard, first_step=step + 1 if step else 0)

    def add(self, step: int, values: Mapping[str, object]) -> None:
        """Write a row."""
        if jax.process_index() != 0:
            return
        row = {"step": step, **values}
        with writing(self._path), open(self._path, "a") as file:
            file.write(json.dumps(row) + "\n")
        if self._board is not None:
            self._board.add(step, values)
        if self._on_row is not None:
            self._on_row(row)


class _Board:
    """A writer of one TensorBoard event file. TensorBoard drops what earlier files have from `first_step` on.

    It uses the parts of tensorboardX under `SummaryWriter`, since that writes from a thread, which a full disk would
    end unnoticed.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder
        make_folder(folder)
        with writing(folder):
            # The rest of the name is the second and the host, which an earlier file may share.
            self._writer = EventsWriter(str(folder.absolute() / "events"), f".{time.time_ns()}")
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, values: Mapping[str, object]) -> None:
        """Write a step's scalars. A nested mapping becomes a group of charts."""
        scalars = [Summary.Value(tag=tag.replace(".", "/"), simple_value=x) for tag, x in flatten(values).items()]
        self._write(Event(step=step, summary=Summary(value=scalars)))

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with writing(self._folder):
            self._writer.write_event(event)
            self._writer.flush()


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
