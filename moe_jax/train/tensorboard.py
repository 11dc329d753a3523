"""The rows of a run's log as TensorBoard's events."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from moe_jax.files import make_folder, writing
from moe_jax.options import flatten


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
