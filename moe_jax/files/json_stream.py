"""The objects of a JSON array, one at a time and with their lines, from a file that may be too large to hold."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.files.reading import (
    MAX_CHARACTERS,
    as_object,
    json_object,
    numbered_lines,
    read_pieces,
    too_deep,
    without_repeats,
)

_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_LONGEST_WORD = 16  # Such as -Infinity. An error this near the buffer's end may only be a word that is cut short.


def read_json_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Read (line, row) pairs from JSON Lines, a JSON array, or a series of indented objects."""
    rest = read_pieces(path)
    pieces = itertools.chain([start := next(rest)], rest)
    if re.match(r"\s*(\[|\{\s*\n)", start):
        rows = read_objects(pieces, path)
    else:
        rows = ((at, json_object(line.strip(), f"{path}, line {at}")) for at, line in numbered_lines(pieces, path))
    if (first := next(rows, None)) is None:
        raise MoEJaxError(f"{path} has no rows.")
    return itertools.chain([first], rows)


def read_objects(pieces: Iterator[str], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each object with its first line's number, from one array or from a series, as jq writes them."""
    cursor = _Cursor(pieces, path)
    if not cursor.take("["):
        while cursor.peek():
            yield cursor.read_object()
        return
    if not cursor.take("]"):
        yield cursor.read_object()
        while cursor.take(","):
            yield cursor.read_object()
        if not cursor.take("]"):
            raise cursor.fault("Expecting ',' or ']' after a row")
    if cursor.peek():
        raise cursor.fault("Something follows the array's end")


class _Cursor:
    """A position in a stream of JSON text. It keeps only the text that it has not yet passed."""

    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self._pieces, self._path = pieces, path
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """Go to the next character that is not a space, and return it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._move(self._at + 1)
        return is_next

    def read_object(self) -> tuple[int, dict[str, Any]]:
        self.peek()
        line, place = self._line, f"{self._path}, line {self._line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated string") or error.pos > len(self._text) - _LONGEST_WORD
                if may_go_on and len(self._text) - self._at > MAX_CHARACTERS:
                    raise MoEJaxError(f"{place} has a row above the limit of {MAX_CHARACTERS:,} characters.") from None
                if not (may_go_on and self._read_more()):
                    self._move(error.pos)
                    raise self.fault(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except ValueError as error:
                raise self.fault(str(error)) from None
            except RecursionError:
                raise too_deep(place) from None
            else:
                self._move(end)
                return line, as_object(value, f"{place}: a row")

    def fault(self, reason: str) -> MoEJaxError:
        return MoEJaxError(f"{self._path}, line {self._line} is not valid JSON: {reason}.")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Read enough to double the unparsed text, so a long row is parsed only a few times. False at the end."""
        ahead, more, size = self._text[self._at :], [], 0
        for piece in self._pieces:
            more.append(piece)
            if (size := size + len(piece)) > min(len(ahead), max(0, MAX_CHARACTERS - len(ahead))):
                break
        if size:
            self._text, self._at = "".join([ahead, *more]), 0
        return size > 0
