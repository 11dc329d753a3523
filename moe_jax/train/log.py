"""A run's `loss.jsonl`, with a row for each step and each evaluation, and its copy for TensorBoard."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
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

_ROW_START = '{"step": '


class LossLog:
    """A run's log of losses and metrics. Only the first host writes it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._board: Any = None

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

    def rewind(self, step: int) -> None:
        """Drop the rows after `step`, which a killed run wrote after its last checkpoint and will write again."""
        write_atomically(self._path, "".join(f"{line}\n" for line in self.rows_until(step)).encode())

    @contextlib.contextmanager
    def showing_in(self, folder: Path | None, first_step: int) -> Iterator[None]:
        """What is added in the block also goes to TensorBoard's folder, if there is one. All hosts must call this."""

        def open_board() -> None:
            if folder is not None:
                self._board = Board(folder, first_step)

        hosts.on_first(open_board)
        try:
            yield
        finally:
            board, self._board = self._board, None
            if board is not None:
                board.close()

    def add(self, step: int, values: dict[str, Any]) -> None:
        with writing(self._path), open(self._path if jax.process_index() == 0 else os.devnull, "a") as file:
            file.write(json.dumps({"step": step} | values) + "\n")
        if self._board is not None:
            self._board.add(step, values)


def expert_load(counts: np.ndarray | None, layer_ids: Sequence[int]) -> dict[str, Any]:
    """A summary of a step's `[layers, experts]` counts, which are too many to log. Empty for a dense model."""
    if counts is None:
        return {}
    imbalance = busiest_over_mean(counts)
    return {
        "expert_imbalance": float(imbalance.mean()),
        "idle_experts": float((counts == 0).mean()),
        "expert_imbalance_by_layer": dict(zip(map(str, layer_ids), imbalance.round(3).tolist(), strict=True)),
    }


class Board:
    """A writer of one TensorBoard event file. TensorBoard drops what earlier files have from `first_step` on.

    tensorboardX's `SummaryWriter` writes from a thread, where a full disk could not be reported.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder
        make_folder(folder)
        with writing(folder):
            # The rest of the name is the second and the host, which an earlier file may share.
            self._writer = EventsWriter(str(folder.absolute() / "events"), f".{time.time_ns()}")
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """Write a step's scalars. A nested mapping becomes a group of charts."""
        scalars = [Summary.Value(tag=tag.replace(".", "/"), simple_value=x) for tag, x in flatten(values).items()]
        self._write(step, summary=Summary(value=scalars))

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        with writing(self._folder):
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
            self._writer.flush()
