"""The files of a data set, a row at a time: text, JSON Lines, JSON arrays, CSV and Parquet. Most may be gzipped."""

import csv
import itertools
import json
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from moe_jax import files
from moe_jax.errors import MoEJaxError

if TYPE_CHECKING:
    import pyarrow

_JSON_SUFFIXES, _PARQUET = (".jsonl", ".ndjson", ".json"), ".parquet"
_CSV_SUFFIXES, _GZIP = (".csv", ".tsv"), ".gz"
_PIECE_BYTES, _PIECE_ROWS = 2**20, 64
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_JSON_DECODER = json.JSONDecoder(object_pairs_hook=files.without_repeats)
_BETWEEN_ROWS = re.compile(r"[\s\ufeff,]*")
_LONGEST_WORD = 16  # Such as -Infinity. A JSON error this near the end of a piece may only be a word that is cut short.
# Spreadsheets also save tables as .txt. A first line that lists one of these among other names is such a header.
_COLUMNS = {"text", "messages", "token_ids", "prompt", "instruction", "conversations", "chosen"}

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
    """Raise if a file is absent, or is of a kind that cannot be read."""
    with files.reading(path):
        mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise MoEJaxError(f"{path} is a folder. Name the files in it, as in {path}/*.jsonl.")
    if _suffix_of(path) == _PARQUET and (_is_gzipped(path) or not stat.S_ISREG(mode)):
        raise MoEJaxError(f"{path} is Parquet inside gzip or a pipe, which cannot be read in pieces. Unpack it first.")


def read(path: Path) -> Contents:
    """Open a data file. With no known suffix, as for a pipe, it is text unless it starts like JSON or a table."""
    if (suffix := _suffix_of(path)) == _PARQUET:
        return Contents(rows=_placed(path, "row", _parquet_rows(path)))
    rest = files.read_pieces(path, gzipped=_is_gzipped(path))
    pieces = itertools.chain([start := next(rest, "")], rest)
    if suffix in _JSON_SUFFIXES or _JSON_START.match(start):
        return Contents(rows=_placed(path, "line", _json_rows(start, pieces, path)))
    header = start.lstrip().partition("\n")[0]
    delimiter = max("\t,;" if suffix == ".tsv" else ",;\t", key=header.count)
    names = [name.strip().strip('"').lower() for name in header.split(delimiter)]
    is_header = len(names) > 1 and not _COLUMNS.isdisjoint(names) and all(re.fullmatch(r"\w*", name) for name in names)
    if suffix in _CSV_SUFFIXES or is_header:
        return Contents(rows=_placed(path, "line", _csv_rows(pieces, path, delimiter)))
    return Contents(text=_text(pieces, path))


def read_json_rows(path: Path) -> NumberedRows:
    """Read (line, row) pairs from a file of JSON rows, whatever its name."""
    rest = files.read_pieces(path)
    pieces = itertools.chain([start := next(rest, "")], rest)
    return _at_least_one(path, _json_rows(start, pieces, path))


def _suffix_of(path: Path) -> str:
    """Return the suffix in lower case, ignoring a final `.gz`."""
    return (Path(path.stem) if _is_gzipped(path) else path).suffix.lower()


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == _GZIP


def _placed(path: Path, unit: str, rows: NumberedRows) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((f"{path}, {unit} {number}", row) for number, row in _at_least_one(path, rows))


def _at_least_one(path: Path, rows: NumberedRows) -> NumberedRows:
    if (first := next(rows, None)) is None:
        raise MoEJaxError(f"{path} has no rows.")
    yield first
    yield from rows


def _text(pieces: Iterator[str], path: Path) -> Iterator[str]:
    gap: list[str] = []  # The line ends and blank lines since the last line with text.
    for line in files.split_lines(pieces, path):
        if (line := line.lstrip("\ufeff")).strip():
            yield "".join([*gap, line])
            gap = ["\n"]
        elif gap:
            gap.append(line + "\n")
    if not gap:
        raise MoEJaxError(f"{path} has no text.")


def _json_rows(start: str, pieces: Iterator[str], path: Path) -> NumberedRows:
    """The rows of a text that begins with `start`. People give JSON Lines and arrays the same suffixes."""
    if re.match(r"\s*(\[|\{\s*\n)", start):
        return _json_objects(pieces, path)
    lines = files.numbered_lines(pieces, path)
    return ((number, files.json_object(line.strip(), f"{path}, line {number}")) for number, line in lines)


def _json_objects(pieces: Iterator[str], path: Path) -> NumberedRows:
    """Yield each object with its first line's number, from an array or from an indented series, as jq writes them.

    Only the text that is not yet parsed is held, since the file may be larger than memory.
    """
    text, at, line, in_array = "", 0, 1, False
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        at, line = start, line + text.count("\n", at, start)
        place = f"{path}, line {line}"
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = _JSON_DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            may_go_on = error.msg.startswith("Unterminated string") or error.pos > len(text) - _LONGEST_WORD
            if may_go_on and (longer := _doubled(text[at:], pieces, place)):
                text, at = longer, 0
            elif at == len(text) and not in_array:
                return
            else:
                reason = error.msg.removesuffix(" at").removesuffix(" starting") if text[at:] else "Expecting ']'"
                line += text.count("\n", at, error.pos)
                raise MoEJaxError(f"{path}, line {line} is not valid JSON: {reason}.") from None
        except ValueError as error:
            raise MoEJaxError(f"{place} is not valid JSON: {error}.") from None
        except RecursionError:
            raise files.too_deep(place) from None
        else:
            files.check_depth(place, value)
            yield line, files.as_object(value, f"{place}: a row")
            at, line = end, line + text.count("\n", at, end)


def _doubled(text: str, pieces: Iterator[str], place: str) -> str | None:
    """`text` with about as much again from `pieces`, so that a long row is parsed only a few times. None at the end."""
    if len(text) > files.MAX_CHARACTERS:
        raise MoEJaxError(f"{place} has a row above the limit of {files.MAX_CHARACTERS:,} characters.")
    wanted = min(len(text), files.MAX_CHARACTERS - len(text))
    more = "".join(itertools.islice(pieces, 1 + wanted // files.PIECE))
    return text + more if more else None


def _csv_rows(pieces: Iterator[str], path: Path, delimiter: str) -> NumberedRows:
    """Yield a table's rows as objects, with the header's names as keys. An empty cell is an absent key."""
    csv.field_size_limit(files.MAX_CHARACTERS)
    reader = csv.reader((line + "\n" for line in files.split_lines(pieces, path)), delimiter=delimiter, strict=True)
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
    except csv.Error as error:
        raise MoEJaxError(f"{path}, line {first_line} is not valid CSV: {error}.") from None


def _cell(text: str) -> object:
    """Return a cell as a string, or parsed if it is the JSON of a list of messages."""
    if not re.match(r"""\[\s*\{\s*["'](role|content)["']""", text):
        return text
    try:
        return files.parse_json(text, "this one")
    except MoEJaxError as error:
        raise csv.Error(f"a cell's messages must be JSON, and {str(error).removesuffix('.')}") from None


def _parquet_rows(path: Path) -> NumberedRows:
    import pyarrow
    import pyarrow.parquet

    with files.reading(path), open(path, "rb") as data:
        try:
            # Without these two options it holds a whole row group, which may be the whole file.
            file = pyarrow.parquet.ParquetFile(data, buffer_size=_PIECE_BYTES, pre_buffer=False)
            batches, kind = file.iter_batches(_PIECE_ROWS, use_threads=False), pyarrow.struct(file.schema_arrow)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            yield from enumerate((_as_written(row, kind) for row in rows), 1)
        except (pyarrow.ArrowException, OSError, ValueError, RecursionError, MoEJaxError) as error:
            raise MoEJaxError(f"{path} is not valid Parquet: {' '.join(str(error).split())}") from None


def _as_written(value: object, kind: "pyarrow.DataType") -> Any:
    """Convert a value of Arrow type `kind` to the JSON data that it was made from, parsing JSON columns.

    Null fields are dropped, since Parquet adds one for each key that only other rows have. A message's null `content`
    is kept.
    """
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return files.parse_json(value, "A cell")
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
