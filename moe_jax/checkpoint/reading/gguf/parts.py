"""One file of a GGUF, mapped into memory: a file on this machine, or the header of one that is still on the hub."""

import mmap
import os
from pathlib import Path

from moe_jax.checkpoint.reading import hub
from moe_jax.errors import MoEJaxError
from moe_jax.files import reading, writing

_FIRST_FETCH = 2**20  # Bytes.


class Part:
    """A file on this machine.

    Attributes:
        name: What errors call it.
        stamp: Its size, and the time when it was last changed.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        if not os.path.exists(path):
            raise MoEJaxError(f"{path} does not exist.")
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise MoEJaxError(f"{path} must be a GGUF file, not a folder or a pipe.")
        with reading(path), open(path, "rb") as file:
            if not (status := os.fstat(file.fileno())).st_size:
                raise MoEJaxError(f"{path} is empty. Download it again.")
            self.file = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.stamp = [status.st_size, status.st_mtime_ns]

    def reach(self, end: int) -> int:
        """Make `file` valid from its start to `end` at least. Returns how far it is valid."""
        return len(self.file)

    def read(self, start: int, end: int) -> bytes:
        return self.file[start:end]


class HubPart(Part):
    """A file on the hub, as a sparse file of the same size at `path`. Only the bytes that are asked for are fetched."""

    def __init__(self, path: Path, file: hub.RemoteFile) -> None:
        with writing(path), open(path, "wb") as empty:
            empty.truncate(max(file.size, 1))
        super().__init__(path)
        self.name, self._remote, self._valid = f"{file.hub_id}/{file.name}", file, 0

    def reach(self, end: int) -> int:
        data = self.read(self._valid, min(max(end, 2 * self._valid, _FIRST_FETCH), self._remote.size))
        with writing(self.path), open(self.path, "r+b") as file:
            file.seek(self._valid)
            self._valid += file.write(data)
        return self._valid

    def read(self, start: int, end: int) -> bytes:
        return self._remote.read(start, end)
