"""A run's `loss.jsonl`, with a row for each step and each evaluation."""

import json
import os
from pathlib import Path

import jax

from moe_jax.errors import MoEJaxError
from moe_jax.files import is_stream, read_lines, write_atomically, writing

_ROW_START = '{"step": '


class LossLog:
    """Only the first host writes it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def rows_until(self, step: int) -> list[str]:
        """It refuses a file that something else wrote."""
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
        """What a killed run wrote after its last checkpoint is dropped, since those steps run again."""
        write_atomically(self._path, "".join(f"{line}\n" for line in self.rows_until(step)).encode())

    def add(self, **row: float) -> None:
        with writing(self._path), open(self._path if jax.process_index() == 0 else os.devnull, "a") as file:
            file.write(json.dumps(row) + "\n")
