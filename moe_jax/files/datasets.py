"""The files of a data set, a row at a time: text, JSON Lines, JSON arrays, CSV and Parquet. Most may be gzipped."""

import contextlib
import csv
import gzip
import itertools
import json
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.errors import MoEJaxError
from moe_jax.files.json_stream import read_objects
from moe_jax.files.reading import (
    MAX_CHARACTERS,
    check_depth,
    json_object,
    numbered_lines,
    read_pieces,
    reading,
    split_lines,
)

MAX_BYTES = 2**34  # Of one file, unpacked.
# Text packs to about a third. A file that unpacks to more than both of these is taken to be a mistake.
MAX_EXPANSION, SMALL_BYTES = 200, 2**28

JSON_SUFFIXES, PARQUET = (".jsonl", ".ndjson", ".json"), ".parquet"
_CSV_SUFFIXES, _GZIP = (".csv", ".tsv"), ".gz"
_PIECE_BYTES, _PIECE_ROWS = 2**20, 64
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# Spreadsheets also save tables as .txt. A first line that lists one of these among other names is such a header.
_COLUMNS = {"text", "messages", "token_ids", "prompt", "instruction", "conversations"}

type NumberedRows = Iterator[tuple[int, dict[str, Any]]]


class Contents(NamedTuple):
    """A data file's contents: either `rows` or `text`, and the other is None.

    Attributes:
        rows: Pairs of a location, such as `a.jsonl, line 3`, and a row.
        text: The pieces of its text, without any blank lines at its start and its end.
    """

    rows: Iterator[tuple[str, dict[str, Any]]] | None = None
    text: Iterator[str] | None = None


def check_file(path: Path) -> None:
    """Raise if a file is absent, too large or does not unpack. This takes far less time than reading it."""
    with reading(path):
        status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise MoEJaxError(f"{path} is a folder. Name the files in it, as in {path}/*.jsonl.")
    if status.st_size > MAX_BYTES:
        raise MoEJaxError(f"{path} is above the limit of {MAX_BYTES:,} bytes. Split it into several files.")
    if _is_gzipped(path) and suffix_of(path) == PARQUET:
        raise MoEJaxError(f"{path} is Parquet inside gzip, which cannot be read in pieces. Unpack it first.")
    if not _is_gzipped(path) and suffix_of(path) != PARQUET:
        return
    if not stat.S_ISREG(status.st_mode):
        raise MoEJaxError(f"{path} is a pipe or a device, and gzip and Parquet must be ordinary files.")
    limit = min(MAX_BYTES, max(SMALL_BYTES, MAX_EXPANSION * status.st_size))
    if any(size > limit for size in (_gzip_sizes if _is_gzipped(path) else _parquet_sizes)(path)):
        raise MoEJaxError(
            f"{path} unpacks to more than {limit:,} bytes, the limit for a file of its size. Unpack or split it."
        )


def read(path: Path) -> Contents:
    """Open a data file. With no known suffix, as for a pipe, it is text unless it starts like JSON or a table."""
    if (suffix := suffix_of(path)) == PARQUET:
        return Contents(rows=_placed(path, "row", _parquet_rows(path)))
    rest = read_pieces(path, gzipped=_is_gzipped(path))
    pieces = itertools.chain([start := next(rest)], rest)
    if suffix in JSON_SUFFIXES or _JSON_START.match(start):
        is_lines = not start.lstrip().startswith(("[", "{\n"))  # People give JSON Lines and arrays the same suffixes.
        return Contents(rows=_placed(path, "line", (_json_lines if is_lines else read_objects)(pieces, path)))
    header = start.lstrip().partition("\n")[0]
    delimiter = max("\t,;" if suffix == ".tsv" else ",;\t", key=header.count)
    names = [name.strip().strip('"').lower() for name in header.split(delimiter)]
    is_header = len(names) > 1 and not _COLUMNS.isdisjoint(names) and all(re.fullmatch(r"\w*", name) for name in names)
    if suffix in _CSV_SUFFIXES or is_header:
        return Contents(rows=_placed(path, "line", _csv_rows(pieces, path, delimiter)))
    return Contents(text=_text(pieces, path))


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, ignoring a final `.gz`."""
    return (Path(path.stem) if _is_gzipped(path) else path).suffix.lower()


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == _GZIP


def _placed(path: Path, unit: str, rows: NumberedRows) -> Iterator[tuple[str, dict[str, Any]]]:
    number = 0
    for number, row in rows:
        yield f"{path}, {unit} {number}", row
    if not number:
        raise MoEJaxError(f"{path} has no rows.")


def _text(pieces: Iterator[str], path: Path) -> Iterator[str]:
    gap: list[str] = []  # The line ends and blank lines since the last line with text.
    for line in split_lines(pieces, path):
        if (line := line.lstrip("\ufeff")).strip():
            yield "".join([*gap, line])
            gap = ["\n"]
        elif gap:
            gap.append(line + "\n")
    if not gap:
        raise MoEJaxError(f"{path} has no text.")


def _json_lines(pieces: Iterator[str], path: Path) -> NumberedRows:
    for number, line in numbered_lines(pieces, path):
        yield number, json_object(line.strip(), f"{path}, line {number}")


def _csv_rows(pieces: Iterator[str], path: Path, delimiter: str) -> NumberedRows:
    """Yield a table's rows as objects, with the header's names as keys. An empty cell is an absent key."""
    csv.field_size_limit(MAX_CHARACTERS)
    reader = csv.reader((line + "\n" for line in split_lines(pieces, path)), delimiter=delimiter, strict=True)
    names: list[str] = []
    first_line = 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not names:
                names = [cell.strip().lower() for cell in cells]
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise csv.Error(f"the column {twice[0]!r} is given twice")
            elif len(cells) != len(names):
                raise csv.Error(f"it has {len(cells)} cell(s), and the header, which comes first, has {len(names)}")
            else:
                yield first_line, {name: _cell(cell) for name, cell in zip(names, cells, strict=True) if cell}
            first_line = reader.line_num + 1
    except (csv.Error, ValueError, RecursionError) as error:
        raise MoEJaxError(f"{path}, line {first_line} is not valid CSV: {error}.") from None


def _cell(text: str) -> Any:
    """Return a cell as a string, or parsed if it is the JSON of a list of messages."""
    if not re.match(r"""\[\s*\{\s*["'](role|content)["']""", text):
        return text
    try:
        return _from_json(text)
    except json.JSONDecodeError as error:
        raise csv.Error(f"a cell's messages must be JSON ({error.msg})") from None


def _from_json(text: str) -> Any:
    check_depth("A cell", value := json.loads(text))
    return value


def _gzip_sizes(path: Path) -> Iterator[int]:
    """Yield the running unpacked size. gzip's recorded size covers only its last member, modulo 4 GiB."""
    with reading(path), gzip.open(path) as file:
        while file.read(_PIECE_BYTES):
            yield file.tell()


@contextlib.contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with reading(path), open(path, "rb") as file:
        try:
            # Without these two options it holds a whole row group, which may be the whole file.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=_PIECE_BYTES, pre_buffer=False)
        except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
            raise MoEJaxError(f"{path} is not valid Parquet: {' '.join(str(error).split())}") from None


def _parquet_sizes(path: Path) -> Iterator[int]:
    """Yield the recorded size, then the running unpacked size, since the record counts a repeated value once."""
    with _open_parquet(path) as file:
        yield sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        yield from itertools.accumulate(batch.nbytes for batch in file.iter_batches(_PIECE_ROWS, use_threads=False))


def _parquet_rows(path: Path) -> NumberedRows:
    import pyarrow

    with _open_parquet(path) as file:
        batches, kind = file.iter_batches(_PIECE_ROWS, use_threads=False), pyarrow.struct(file.schema_arrow)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        yield from enumerate((_as_written(row, kind) for row in rows), 1)


def _as_written(value: Any, kind: Any) -> Any:
    """Convert a value of Arrow type `kind` to the JSON data that it was made from, parsing JSON columns.

    Null fields are dropped, since Parquet adds one for each key that only other rows have. A message's null `content`
    is kept.
    """
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return _from_json(value)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, list):
        return [_as_written(item, kind.value_type) for item in value]
    if not isinstance(value, dict):
        return value
    if hasattr(kind, "item_type"):  # A map has only its own keys.
        return {key: _as_written(item, kind.item_type) for key, item in value.items()}
    kept = "content" if "role" in value else None
    return {
        key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None or key == kept
    }
