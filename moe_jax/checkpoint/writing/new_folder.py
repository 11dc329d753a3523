"""Writing a folder of tensors that appears whole or not at all."""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from moe_jax.errors import MoEJaxError
from moe_jax.files import check_creatable, make_folder, writing

_PREFIX, _LOCK = ".moe_jax.", ".lock"


def check_target(target: Path) -> None:
    real = Path(os.path.realpath(target))
    with writing(target):
        if real.exists() and (not real.is_dir() or any(real.iterdir())):
            raise MoEJaxError(f"{target} already exists. Export to a new folder.")
    if real.is_mount() or real == Path.cwd():
        raise MoEJaxError(f"{target} is in use, so it cannot be replaced by the export. Name a new folder inside it.")
    check_creatable(target)


def _locked(folder: Path) -> IO[bytes]:
    """The folder's lock file, open and locked. It raises if another process holds the lock; a kill releases it."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(folder / _LOCK, "ab"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.pop_all()
    return file


def _remove_abandoned(parent: Path) -> None:
    """Remove the hidden folders of killed exports. An empty one is left, since it may still be taking its lock."""
    for folder in parent.glob(_PREFIX + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError):
            if not folder.is_symlink() and set(os.listdir(folder)) - {_LOCK}:
                with _locked(folder):
                    shutil.rmtree(folder)


class NewFolder:
    """An export in progress: a hidden, locked folder beside the target, which `finish` renames to the target."""

    def __init__(self, target: Path) -> None:
        self._target = Path(os.path.realpath(target))
        self._folder = self._target.with_name(_PREFIX + uuid.uuid4().hex)
        self._lock: IO[bytes] | None = None
        self._weight_map: dict[str, str] = {}
        self._files = self._size = 0

    @property
    def index(self) -> dict[str, Any]:
        """The content of `model.safetensors.index.json` for the tensors so far."""
        return {"metadata": {"total_size": self._size}, "weight_map": self._weight_map}

    def add(self, tensors: dict[str, np.ndarray], name: str | None = None) -> None:
        """Write the tensors as one safetensors file, which by default is named by its number."""
        if not tensors:
            return
        if not self._files:
            _remove_abandoned(self._folder.parent)
            make_folder(self._folder)
            with contextlib.suppress(OSError):  # Where a file system has no locks, nobody removes the folder either.
                self._lock = _locked(self._folder)
        self._files += 1
        name = name or f"model-{self._files:05}.safetensors"
        self._weight_map |= dict.fromkeys(tensors, name)
        self._size += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.numpy.save_file(tensors, self._folder / name, {"format": "pt"})
        except (OSError, safetensors.SafetensorError) as error:
            raise MoEJaxError(f"Cannot write {self._target}: {error}.") from None

    def copy(self, source: Path, paths: Iterable[Path]) -> None:
        with writing(self._target):
            for path in paths:
                (copy := self._folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)

    def finish(self, json_files: dict[str, Any]) -> None:
        folder = self._folder
        with writing(self._target):
            for name, content in json_files.items():
                (folder / name).write_text(json.dumps(content, indent=1))
            for path in folder.glob("*.safetensors"):  # The library makes them private, whatever the umask.
                shutil.copymode(folder / name, path)
            if self._target.exists():
                shutil.copymode(self._target, folder)
            folder.replace(self._target)
            (self._target / _LOCK).unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._lock is not None:
            self._lock.close()
