"""Reading the text files that users write, however they were saved, and writing files whole or not at all."""

import codecs
import json
import os
import uuid
from pathlib import Path
from typing import Any

import yaml

from moe_jax.errors import MoEJaxError

type PathName = str | os.PathLike[str]


def cache_folder() -> Path:
    """Where the package keeps what it can recompute."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe_jax"
    return Path(os.environ.get("MOE_JAX_CACHE") or default)


def decode_text(data: bytes, origin: object) -> str:
    """Text with Unix line ends, from UTF-8 or from UTF-16 with a byte-order mark."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MoEJaxError(f"{origin} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        raise MoEJaxError(f"{origin} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise MoEJaxError(f"Cannot read {path}: {error.strerror}.") from None


class _StrictLoader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return node


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        value = yaml.load(read_text(path), _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MoEJaxError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise MoEJaxError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(value, dict | None):
        raise MoEJaxError(f"{path} must hold lines of the form 'name: value', not a {type(value).__name__}.")
    return value or {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise MoEJaxError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise MoEJaxError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_json_lines(path: Path) -> list[tuple[int, dict[str, Any]]]:
    """Each line's number and object. Blank lines are passed over."""
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (line := line.lstrip("\ufeff").strip()):  # Files joined end to end have a mark at each start.
            continue
        try:
            row = json.loads(line, object_pairs_hook=_without_repeats)
        except ValueError as error:
            raise MoEJaxError(f"{path}, line {number} is not valid JSON: {getattr(error, 'msg', error)}.") from None
        if not isinstance(row, dict):
            raise MoEJaxError(f"{path}, line {number} must be a JSON object, not a {type(row).__name__}.")
        rows.append((number, row))
    if not rows:
        raise MoEJaxError(f"{path} has no rows.")
    return rows


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{max(names, key=names.count)!r} is given twice")
    return row


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MoEJaxError(f"Cannot make the folder {folder}: {error.strerror}.") from None


def write_atomically(path: Path, data: bytes) -> None:
    """A reader, or a writer that is killed, leaves the old contents or the new, never a part."""
    make_folder(path.parent)
    temporary = path.parent / f".{path.name}.{uuid.uuid4().hex}"
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise MoEJaxError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        temporary.unlink(missing_ok=True)
