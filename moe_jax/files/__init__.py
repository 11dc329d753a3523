"""Users' files: their paths, reading them however they were saved, and writing them whole or not at all."""

import codecs
import collections
import contextlib
import errno
import gzip
import io
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel import yaml

from moe_jax.errors import MoEJaxError

MAX_CHARACTERS = 2**28  # Of a file that is read whole, and of one line.
_MAX_DEPTH = 64

PIECE = 2**16  # The characters that are read at a time.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bad bytes are decoded as surrogates, so that their line can be named.
# Web pages and word processors put no-break and other wide spaces where YAML needs plain ones. Quoted text and the
# inside of a value keep theirs.
_WIDE = "\xa0\u2000-\u200a\u202f\u205f\u3000"
_YAML_SPACES = re.compile(
    rf"""("[^"\n]*"|'[^'\n]*')|(?:^|(?<=[-:,\[{{]))[ {_WIDE}]++|(?<![ {_WIDE}])[ {_WIDE}]++(?=[#:,\]}}]|$)""",
    re.MULTILINE,
)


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
def reading(name: object) -> Iterator[None]:
    """Turn a read error in the block into a `MoEJaxError` that names the file."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MoEJaxError(f"{name} is not valid gzip: {error}.") from None
    except OSError as error:
        raise MoEJaxError(f"Cannot read {name}: {error.strerror}.") from None


@contextlib.contextmanager
def blaming(place: object) -> Iterator[None]:
    """Start the message of any `MoEJaxError` in the block with the file, or the place in it, that is at fault."""
    try:
        yield
    except MoEJaxError as error:
        raise MoEJaxError(f"{place}: {error}") from None


class Stamp(NamedTuple):
    """A file as it was at one moment. Writing to it, or putting another in its place, gives it another `state`."""

    path: Path
    state: tuple[int, ...]

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        with reading(path):
            status = os.stat(path)
        # A writer can put the time of modification back, but not the time of the last change of status.
        return cls(path.absolute(), (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))

    def change(self) -> str | None:
        """What has happened to the file since, or None."""
        try:
            return None if Stamp.of(self.path).state == self.state else "changed"
        except MoEJaxError:
            return "removed"

    def is_overwritten(self) -> bool:
        """Whether this very file has been written to. A mapping outlasts its file's removal or replacement."""
        try:
            size, modified, _, inode = Stamp.of(self.path).state
        except MoEJaxError:
            return False
        return inode == self.state[3] and (size, modified) != self.state[:2]


def read_pieces(path: Path | None, *, gzipped: bool = False) -> Iterator[str]:
    """Yield a file's text in pieces, with Unix line ends. It is UTF-8, or UTF-16 with a BOM. None is stdin."""
    name, line = path or "stdin", 1
    try:
        with reading(name), io.BufferedReader(_open(path, gzipped)) as data:
            encoding = "utf-16" if data.peek().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
            file = io.TextIOWrapper(data, encoding, "surrogateescape")
            while text := file.read(PIECE):
                if fault := _NOT_TEXT.search(text):
                    line += text.count("\n", 0, fault.start())
                    raise UnicodeError
                yield text
                line += text.count("\n")
    except UnicodeError:
        raise MoEJaxError(f"{name} is not UTF-8 text (line {line}). Save it as UTF-8.") from None


def _open(path: Path | None, gzipped: bool) -> Any:
    return sys.stdin.buffer if path is None else gzip.open(path) if gzipped else open(path, "rb")


def read_text(path: Path) -> str:
    text = io.StringIO()
    for piece in read_pieces(path):
        text.write(piece)
        if text.tell() > MAX_CHARACTERS:
            raise MoEJaxError(f"{path} is above the limit of {MAX_CHARACTERS:,} characters.")
    return text.getvalue()


def read_lines(path: Path | None) -> Iterator[tuple[int, str]]:
    return numbered_lines(read_pieces(path), path or "stdin")


def numbered_lines(pieces: Iterable[str], name: object) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    for number, line in enumerate(split_lines(pieces, name), 1):
        if (line := line.lstrip("\ufeff")) and not line.isspace():  # Concatenated files each start with a BOM.
            yield number, line


def split_lines(pieces: Iterable[str], name: object) -> Iterator[str]:
    unfinished: list[str] = []
    for piece in pieces:
        *ended, rest = piece.split("\n")
        for end in ended:
            line, unfinished = "".join([*unfinished, end]), []
            yield line
        unfinished.append(rest)
        if sum(map(len, unfinished)) > MAX_CHARACTERS:
            raise MoEJaxError(f"{name} has a line above the limit of {MAX_CHARACTERS:,} characters.")
    yield "".join(unfinished)


def read_json(path: Path) -> dict[str, Any]:
    return as_object(parse_json(read_text(path), str(path)), str(path))


def json_object(text: str, place: str) -> dict[str, Any]:
    return as_object(parse_json(text, place, allow_repeats=False), place)


def parse_json(text: str, place: str, *, allow_repeats: bool = True) -> Any:
    try:
        value = json.loads(text, object_pairs_hook=None if allow_repeats else without_repeats)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise MoEJaxError(f"{place} is not valid JSON: {error.msg.removesuffix(' at')} at {where}.") from None
    except ValueError as error:
        raise MoEJaxError(f"{place} is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep(place) from None
    check_depth(place, value)
    return value


def as_object(value: object, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise MoEJaxError(f"{place} must be a JSON object, not a {type(value).__name__}.")
    return value


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        ((name, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name!r} is given twice")
    return row


def check_depth(name: str, value: object) -> None:
    """Raise if lists and dicts nest more than `_MAX_DEPTH` deep, so that recursing over them is safe."""
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not (level := [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]):
            return
    raise too_deep(name)


def too_deep(name: object) -> MoEJaxError:
    return MoEJaxError(f"{name} is nested more than {_MAX_DEPTH} levels deep, which is the limit.")


class _Composer(yaml.composer.Composer):
    """A YAML composer that refuses a repeated key. ruamel's own check skips a mapping that merges another."""

    def compose_mapping_node(self, anchor: str | None) -> yaml.MappingNode:
        mapping, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.error.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


class _Constructor(yaml.SafeConstructor):
    """A YAML constructor that keeps dates as text, as YAML 1.2 does: 2025-12-01 may be a folder's name."""

    def construct_float(self, node: yaml.ScalarNode) -> float | str:
        """Keep 8.000 as text, which an integer option refuses, since in much of the world it is eight thousand."""
        return node.value if re.fullmatch(r"[0-9]+\.000", node.value) else self.construct_yaml_float(node)


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)
_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.construct_float)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a mapping in YAML 1.2, in which 0512 is 512, 1e9 is a number and `no` is a string."""
    text = _YAML_SPACES.sub(lambda found: found[1] or " " * len(found[0]), read_text(path))
    reader = yaml.YAML(typ="safe", pure=True)
    reader.Composer, reader.Constructor = _Composer, _Constructor
    try:
        with warnings.catch_warnings(action="ignore", category=yaml.error.YAMLWarning):
            value = reader.load(text)
    except yaml.error.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MoEJaxError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:  # Such as `!!int x`.
        raise MoEJaxError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    except RecursionError:
        raise too_deep(path) from None
    if not isinstance(value, dict | None):
        raise MoEJaxError(f"{path} must hold lines of the form 'name: value', not a {type(value).__name__}.")
    check_depth(str(path), value)  # An alias can make a value hold itself.
    return value or {}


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
