"""Running pieces of work, each in its own process and within its own time, so that a crash or a hang costs only one."""

import contextlib
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

# Work yields results, which are JSON objects with a true `fault` if something is wrong. It may first yield `MY_TURN`,
# and then has the GPU to itself: it goes on only when all other work has ended, or is waiting for a turn too.
type Findings = Iterator[Any]
MY_TURN = "my turn"
_DONE = "done"


class Piece(NamedTuple):
    """A named piece of work, which its process runs as `work(*args)`."""

    name: str
    work: Callable[..., Findings]
    args: tuple = ()


class Outcome(NamedTuple):
    """How a piece ended, and the results that it gave."""

    name: str
    status: str  # `passed`, `failed` or `skipped`.
    seconds: float = 0
    fault: str | None = None
    results: tuple[dict[str, Any], ...] = ()


class PieceRunner:
    """The runner of pieces, which gives those that ask their turns on the GPU.

    Attributes:
        limit: The seconds that a piece gets to start, and gets again when its turn comes.
        deadline: The `time.monotonic()` after which no piece starts, or starts its turn.
    """

    def __init__(self, limit: float, deadline: float) -> None:
        self.limit, self.deadline, self._changed = limit, deadline, threading.Condition()
        self._active = self._waiting = 0  # The pieces that may be using the GPU, and those that want or have a turn.
        self._running: set[Any] = set()

    def run(self, piece: Piece) -> Outcome:
        """Several threads may call this at once."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting)
            self._active += 1
        try:
            return self._run(piece) if time.monotonic() < self.deadline else Outcome(piece.name, "skipped")
        finally:
            with self._changed:
                self._active -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._changed:
            self._active, self._waiting = self._active - 1, self._waiting + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._active)
            self._active += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiting -= 1

    def _run(self, piece: Piece) -> Outcome:
        start, results = time.monotonic(), list[dict[str, Any]]()
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        with tempfile.NamedTemporaryFile() as log, ours, contextlib.ExitStack() as turn:
            process = context.Process(target=_work, args=(piece, theirs, log.name))
            process.start()
            theirs.close()
            self._running.add(process)
            try:
                status, fault = self._follow(ours, results, turn)
            except (EOFError, ConnectionError):
                process.join(5)
                status, fault = "failed", _cause_of_death(process.exitcode)
            finally:
                self._end(process)
            if fault and (last_words := Path(log.name).read_text(errors="replace").strip()[-1500:]):
                fault += f"\n{last_words}"
        fault = fault or next((result["fault"] for result in results if result.get("fault")), None)
        seconds = round(time.monotonic() - start, 1)
        return Outcome(piece.name, "failed" if fault else status, seconds, fault, tuple(results))

    def stop(self) -> None:
        self.deadline = 0
        for process in list(self._running):
            self._end(process)

    def _follow(self, pipe: Connection, results: list[Any], turn: contextlib.ExitStack) -> tuple[str, str | None]:
        due = time.monotonic() + self.limit
        while pipe.poll(max(0, due - time.monotonic())):
            if (message := pipe.recv()) == _DONE:
                return "passed", None
            if message != MY_TURN:
                results.append(message)
                continue
            turn.enter_context(self._turn())
            if time.monotonic() > self.deadline:
                return "skipped", None
            due = time.monotonic() + self.limit
            pipe.send(None)
        return "failed", f"It did not end within {self.limit:g} seconds."

    def _end(self, process: Any) -> None:
        """With whatever it has started, such as an assembler."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # It may not have made its group yet.
        process.join(10)
        self._running.discard(process)


def _cause_of_death(code: int | None) -> str:
    return f"Its process ended with {signal.Signals(-code).name if code and code < 0 else f'status {code}'}."


class _Warnings(logging.Handler):
    """A log handler that reports warnings. One that a kernel failed its first-use check fails the piece."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(logging.WARNING)
        self.pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        self.pipe.send({"fault" if "failed its check" in message else "warning": message})


def _work(piece: Piece, pipe: Connection, log: str) -> None:
    os.setsid()
    with Path(log).open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    logging.getLogger("moe_jax").addHandler(_Warnings(pipe))
    try:
        for message in piece.work(*piece.args):
            pipe.send(message)
            if message == MY_TURN:
                pipe.recv()
    except Exception as error:  # Whatever a kernel's compiler or the driver raises is this piece's result.
        pipe.send({"fault": "".join(traceback.format_exception_only(error)).strip()[:1500]})
    pipe.send(_DONE)
