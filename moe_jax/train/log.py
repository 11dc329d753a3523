"""A run's `loss.jsonl`, with a row for each step and each evaluation, and its copy for TensorBoard."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_jax.balance.statistics import busiest_over_mean
from moe_jax.errors import MoEJaxError
from moe_jax.files import is_stream, read_lines, write_atomically, writing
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
                from moe_jax.train.tensorboard import Board  # Its library takes most of a second to import.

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
