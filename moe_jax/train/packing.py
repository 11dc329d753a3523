"""Packing documents into rows, which are kept in a temporary file, so that memory does not grow with the data."""

import bisect
import collections
import contextlib
import dataclasses
import hashlib
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe_jax.errors import MoEJaxError

# A token is stored as 32 bits: its id, and above that these flags. Padding is 0.
_ID, _TARGET, _FIRST, _FILLED = 2**24 - 1, 2**24, 2**25, 2**26
_TOKEN = np.dtype("<u4")
_PIECE_TOKENS = 2**16
_SHUFFLE_ROUNDS = 8


class PackedRows(NamedTuple):
    """A batch of packed rows. Each field is `[rows, length]`, and named as `Trainer.step` takes it."""

    input_ids: np.ndarray
    loss_mask: np.ndarray
    segment_ids: np.ndarray
    positions: np.ndarray


class ScratchFile:
    """A temporary file for a run's data. It has no name, so even a killed run leaves nothing behind."""

    def __init__(self) -> None:
        with self._reporting_failure():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        with self._reporting_failure():
            while data:  # A disk that is nearly full takes a part, and refuses only the next write.
                data = data[self._file.write(data) :]

    def read(self, start: int, size: int) -> bytes:
        """The file is read and not mapped, since mapped pages would count towards the process's memory."""
        return os.pread(self._file.fileno(), size, start)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MoEJaxError(
                f"Cannot keep the data's tokens in {tempfile.gettempdir()}: {error.strerror}. They take about "
                f"{_TOKEN.itemsize} bytes each. Set TMPDIR to a folder with room."
            ) from None


class _RowFile:
    """A temporary file of equally long rows."""

    def __init__(self, length: int) -> None:
        self.length, self.size, self._file = length, 0, ScratchFile()

    def append(self, tokens: np.ndarray) -> None:
        self._file.append(tokens.astype(_TOKEN).tobytes().ljust(self.length * _TOKEN.itemsize, b"\0"))
        self.size += 1

    def read(self, rows: Iterable[int]) -> np.ndarray:
        size = self.length * _TOKEN.itemsize
        data = b"".join(self._file.read(row * size, size) for row in rows)
        return np.frombuffer(data, _TOKEN).reshape(-1, self.length)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Packed training rows: `size` of a `_RowFile`'s, read on use. `_row` gives each one's number in the file."""

    _file: _RowFile
    size: int
    _row: Callable[[int], int] = int

    @property
    def length(self) -> int:
        return self._file.length

    def hold_out(self, count: int, *, at_the_end: bool = False) -> tuple["Dataset", "Dataset"]:
        """The rows to train on, and `count` rows that are held out: evenly spaced ones, or the last."""

        def held(index: int) -> int:
            return self.size - count + index if at_the_end else (2 * index + 1) * self.size // (2 * count)

        def kept(index: int) -> int:
            return index + bisect.bisect_right(range(count), index, key=lambda before: held(before) - before)

        return self._chosen(self.size - count, kept), self._chosen(count, held)

    def _chosen(self, size: int, row: Callable[[int], int]) -> "Dataset":
        return Dataset(self._file, size, lambda index: self._row(row(index)))

    def take(self, index: Iterable[int], padding: int = 0) -> PackedRows:
        """These rows, and then `padding` empty ones. A segment is a document's number in its row, or -1."""
        tokens = np.pad(self._file.read(map(self._row, index)), [(0, padding), (0, 0)])
        segments = np.where(tokens & _FILLED, np.cumsum(_starts(tokens), 1) - 1, -1)
        places = np.arange(self._file.length)
        positions = places - np.maximum.accumulate(np.where(np.diff(segments, prepend=-2), places, 0), 1)
        fields = (tokens & _ID, (tokens & _TARGET) > 0, segments, positions)
        return PackedRows._make(field.astype(np.int32) for field in fields)

    def batches(self, size: int) -> Iterator[PackedRows]:
        """The rows in order, `size` at a time. The last batch is filled up with padding."""
        return (self.take(index, size - len(index)) for index in itertools.batched(range(self.size), size))

    def count_targets(self) -> int:
        """The number of tokens to predict. A document's first token in a row is not one, having nothing before it."""
        return sum(int(np.count_nonzero(tokens[~_starts(tokens)] & _TARGET)) for tokens in self._in_pieces())

    def pack_into(self, packer: "Packer") -> "Dataset":
        """The same documents, repacked by `packer`."""
        for rows in self._in_pieces():
            is_new = rows > 0
            is_new[:, 0] = (rows[:, 0] & _FIRST) > 0  # A row that goes on with a document repeats one token of it.
            tokens = rows[is_new]
            for piece in filter(len, np.split(tokens, np.flatnonzero(tokens & _FIRST))):
                packer.extend(piece)
        return packer.finish()

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tokens in self._in_pieces():
            digest.update(tokens.tobytes())
        return digest.hexdigest()[:12]

    def _in_pieces(self) -> Iterator[np.ndarray]:
        rows = max(1, _PIECE_TOKENS // self.length)
        return (self._file.read(map(self._row, index)) for index in itertools.batched(range(self.size), rows))


def _starts(tokens: np.ndarray) -> np.ndarray:
    """Where a document starts, or goes on from the row before."""
    return ((tokens & _FIRST) > 0) | (np.arange(tokens.shape[1]) == 0)


class Packer:
    """Packs documents into rows in order, with as many whole documents as fit in each row.

    A document longer than a row starts a new row, and goes on in the next ones. Each of those starts with the last
    token of the one before, so that every token is predicted once.

    Attributes:
        counts: Statistics for the user, such as how many texts were cut. Callers may add their own.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self.counts = collections.Counter[str]()
        self._file = _RowFile(length)
        self._open_row: np.ndarray = np.zeros(0, _TOKEN)
        self._earlier = 0  # How many of the open row's tokens belong to earlier documents.
        self._size = 0  # The last document's length so far.

    def add(self, pieces: Iterable[Sequence[int]], targets: Sequence[bool] | None = None) -> None:
        """Add one document, given in pieces. All of it is predicted unless `targets` says otherwise."""
        size = 0
        for piece in filter(len, pieces):
            predicted = True if targets is None else np.asarray(targets[size : size + len(piece)], bool)
            tokens = np.asarray(piece, np.int64) | _FILLED | predicted * _TARGET
            tokens[0] |= 0 if size else _FIRST
            self.extend(tokens)
            size += len(piece)

    def extend(self, tokens: np.ndarray) -> None:
        """Add tokens in their stored form, with flags. They start a document or continue the last."""
        if tokens[0] & _FIRST:
            self._earlier, self._size = len(self._open_row), 0
        self.counts["texts cut"] += self._size <= self.length < self._size + len(tokens)
        row, self._size = np.concatenate([self._open_row, tokens]), self._size + len(tokens)
        if self._earlier and len(row) > self.length:
            self._file.append(row[: self._earlier])
            row, self._earlier = row[self._earlier :], 0
        while len(row) > self.length:
            self._file.append(row[: self.length])
            row = row[self.length - 1 :]
        self._open_row = row

    def finish(self) -> Dataset:
        if len(self._open_row):
            self._file.append(self._open_row)
        return Dataset(self._file, self._file.size)


def shuffled_row(place: int, size: int, seed: int) -> int:
    """Which of `size` rows comes at this place in an endless stream of shuffled epochs."""
    epoch, row = divmod(place, size)
    half_bits = max(3, -(-(size - 1).bit_length() // 2))  # With fewer, some orders would be likelier than others.
    # Cycle walking: the permutation covers more numbers than there are rows, so repeat it until it gives a row.
    while (row := _permuted(row, half_bits, f"{seed} {epoch}")) >= size:
        pass
    return row


def _permuted(number: int, half_bits: int, key: str) -> int:
    """A keyed permutation of the numbers of `2 * half_bits` bits, by a Feistel network."""
    left, right = divmod(number, 2**half_bits)
    for index in range(_SHUFFLE_ROUNDS):
        noise = int.from_bytes(hashlib.blake2b(f"{key} {index} {right}".encode(), digest_size=8).digest())
        left, right = right, left ^ (noise % 2**half_bits)
    return left * 2**half_bits + right
