"""A batch job's output file: one writer, whole rows, and what each row was made with, so that it can be resumed."""

import contextlib
import datetime
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from moe_jax.errors import MoEJaxError
from moe_jax.files import MAX_CHARACTERS, is_stream, make_folder, writing
from moe_jax.sharding import hosts

type Id = str | int


class Finished(NamedTuple):
    """A row that is already in the output file."""

    line: int
    id: Id
    settings: dict[str, Any] | None  # None in the results' first format.


class ResultsFile:
    """A job's locked output file, which only the first host touches. Rows are on disk before the next step."""

    def __init__(self, path: Path, stack: contextlib.ExitStack, *, resume: bool) -> None:
        self.path, self._is_stream = path, is_stream(path)
        self._file: IO[bytes] | None = None
        self._end = 0  # The offset just after the last complete row.
        self.finished = [Finished(*row) for row in hosts.on_first(lambda: self._open(stack, resume))]

    @property
    def date(self) -> datetime.date | None:
        """The day that the chat template wrote into the finished rows' prompts."""
        for row in self.finished:
            with contextlib.suppress(TypeError, ValueError):
                return datetime.date.fromisoformat((row.settings or {}).get("date", ""))
        return None

    def repair(self) -> None:
        """Truncate a partly written last line, or add the newline that a complete last row lacks."""
        if self._file and not self._is_stream:
            with writing(self.path):
                self._file.truncate(self._end)
                if self._end and os.pread(self._file.fileno(), 1, self._end - 1) != b"\n":
                    self._end += self._file.write(b"\n")

    def append(self, rows: list[dict[str, Any]]) -> None:
        if self._file is None or not rows:
            return
        left = data = memoryview("".join(json.dumps(row) + "\n" for row in rows).encode())
        with writing(self.path):
            try:
                while left:
                    left = left[self._file.write(left) :]
                if not self._is_stream:
                    os.fsync(self._file.fileno())
            except OSError:
                self.repair()
                raise
        self._end += len(data)

    def _open(self, stack: contextlib.ExitStack, resume: bool) -> list[Finished]:
        if self._is_stream and resume:
            raise MoEJaxError(f"{self.path} is a pipe or a device, so it cannot be read back for --resume.")
        make_folder(self.path.parent)
        with writing(self.path):
            self._file = stack.enter_context(open(self.path, "ab" if self._is_stream else "a+b", buffering=0))  # noqa: SIM115
            if self._is_stream:
                return []
            try:  # The file itself is locked, so that every name for it counts. A kill releases it.
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MoEJaxError(f"Another job is writing {self.path}.") from None
            if self._file.seek(0, os.SEEK_END) and not resume:
                raise MoEJaxError(f"{self.path} is not empty. Add --resume to go on with it, or name a new file.")
            return list(self._read())

    def _read(self) -> Iterator[Finished]:
        with open(self.path, "rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS), b""), 1):
                try:
                    row = json.loads(line) if line.strip() else {}
                except (ValueError, RecursionError):
                    if not line.endswith(b"\n") and line.startswith(b'{"id"'[: len(line)]) and not file.peek():
                        return
                    row = {}
                match row:
                    case {"id": str() | int() as id} if "outputs" in row or "error" in row:
                        yield Finished(number, id, row["settings"] if isinstance(row.get("settings"), dict) else None)
                    case _ if line.strip():
                        raise MoEJaxError(f"{self.path}, line {number} is not a result. Remove it, or name a new file.")
                self._end += len(line)
