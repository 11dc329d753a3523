"""Writing files so that a kill or a full disk leaves what was there."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from moe_jax.errors import MoEJaxError

type PathName = str | os.PathLike[str]


def as_path(name: PathName) -> Path:
    """A path on this machine, with `~` expanded."""
    if not isinstance(name, str | os.PathLike):
        raise MoEJaxError(f"A file or a folder is named by a string, not by {name!r}. In YAML, put it in quotes.")
    if not (text := os.fspath(name)) or "\0" in text:
        raise MoEJaxError(f"{text!r} is not the name of a file or a folder.")
    if re.match(r"[a-z][a-z0-9+]+:/", text):  # `Path` turns gs://bucket into gs:/bucket.
        raise MoEJaxError(f"{text} is a URL, and only local paths are supported. Mount it, or copy the files.")
    return Path(os.path.expanduser(text))


def cache_folder() -> Path:
    """Where the package keeps what it can recompute."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe_jax"
    return as_path(os.environ.get("MOE_JAX_CACHE") or default)


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn a write error in the block into a `MoEJaxError` that names the file."""
    try:
        yield
    except BrokenPipeError:  # The reader has gone, which the commands treat as a normal end.
        raise
    except OSError as error:
        raise MoEJaxError(f"Cannot write {path}: {error.strerror or error}.") from None


def make_folder(folder: Path) -> None:
    try:
        Path(os.path.realpath(folder)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MoEJaxError(f"Cannot make the folder {folder}: {error.strerror}.") from None


def check_writable(path: Path) -> None:
    """Refuse, before the work is done, a file that could not be written after it."""
    if os.path.isdir(path):
        raise MoEJaxError(f"Cannot write {path}: it is a folder. Name a file.")
    if not is_stream(path):
        check_creatable(path)
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise MoEJaxError(f"Cannot write {path}: there is no permission to.")


def check_creatable(path: Path) -> None:
    """Raise if a new file or folder could not be made at `path`, with any missing folders above it."""
    with writing(path):
        nearest = next(parent for parent in Path(os.path.realpath(path)).parents if os.path.exists(parent))
        if not nearest.is_dir():
            raise MoEJaxError(f"Cannot write {path}: {nearest} is not a folder.")
        if max(len(os.fsencode(part)) for part in path.parts) > os.pathconf(nearest, "PC_NAME_MAX"):
            raise MoEJaxError(f"Cannot write {path}: the name is too long.")
        tempfile.TemporaryFile(dir=nearest).close()


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device or an open descriptor, none of which can be replaced or read back."""
    names_descriptor = os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/"))
    return names_descriptor or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path))


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that a reader, even after a kill, finds the old contents or the new, never a part.

    A symlink's target is written. A file that exists keeps its permissions, and a new one gets the umask's.
    """
    with writing(path):
        if is_stream(path):
            with open(path, "ab") as stream:
                stream.write(data)
            return
        target = Path(os.path.realpath(path))
        make_folder(target.parent)
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        temporary = target.with_name(f".moe_jax.{uuid.uuid4().hex}")
        try:
            with open(temporary, "wb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
