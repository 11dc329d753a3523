"""Documents end to end in one array, and the rows that are cut from it."""

import array
import collections
import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_DIGEST_TOKENS = 2**18


class Rows(NamedTuple):
    """`[rows, length]` each, named as `Trainer.step` takes them."""

    input_ids: np.ndarray
    loss_mask: np.ndarray
    segment_ids: np.ndarray
    positions: np.ndarray


class Documents:
    """Tokens, and which of them are to be predicted, in three bytes a token, or five for a large vocabulary."""

    def __init__(self, vocab_size: int) -> None:
        self.ids, self.targets = array.array("H" if vocab_size <= 2**16 else "I"), bytearray()
        self.starts = array.array("q")
        self.counts = collections.Counter[str]()

    def add(self, pieces: Iterable[Sequence[int]], targets: Sequence[bool] | None = None) -> None:
        """One document, all of which is predicted unless `targets` says otherwise."""
        self.starts.append(len(self.ids))
        for piece in pieces:
            self.ids.extend(piece)
            self.targets += b"\1" * len(piece) if targets is None else b""
        self.targets += bytes(targets or ())


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Row `i` is the tokens from `bounds[i, 0]` up to `bounds[i, 1]`, padded to `length`. It is made on use."""

    documents: Documents
    bounds: np.ndarray
    length: int

    @property
    def size(self) -> int:
        return len(self.bounds)

    def split(self, size: int) -> tuple["Dataset", "Dataset"]:
        first, rest = (dataclasses.replace(self, bounds=part) for part in (self.bounds[:size], self.bounds[size:]))
        return first, rest

    def take(self, index: Any, padding: int = 0) -> Rows:
        """These rows, and then `padding` empty ones. A segment is a document's number, or -1."""
        bounds, documents = np.pad(self.bounds[index], [(0, padding), (0, 0)]), self.documents
        places, starts = bounds[:, :1] + np.arange(self.length), np.asarray(documents.starts)
        filled = places < bounds[:, 1:]
        ids, targets = (np.asarray(x).take(places, mode="clip") * filled for x in (documents.ids, documents.targets))
        segments = np.where(filled, np.searchsorted(starts, places, "right") - 1, -1)
        positions = places - np.where(filled, np.maximum(starts[segments], bounds[:, :1]), bounds[:, 1:])
        return Rows._make(field.astype(np.int32) for field in (ids, targets, segments, positions))

    def batches(self, size: int) -> Iterator[Rows]:
        """In order. The last is filled up with padding."""
        for start in range(0, self.size, size):
            yield self.take(slice(start, start + size), max(0, start + size - self.size))

    def shuffled_batch(self, position: int, size: int, seed: int) -> Rows:
        """Rows from `position` on, in an endless stream of shuffled epochs. It keeps no state, so a run can resume."""
        places = (divmod(place, self.size) for place in range(position, position + size))
        return self.take([_order(seed, epoch, self.size)[place] for epoch, place in places])

    def count_targets(self) -> int:
        """A document's first token in a row has nothing to be predicted from."""
        return sum(int((rows.loss_mask * (rows.positions > 0)).sum()) for rows in self._in_pieces())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for field in Rows._fields:
            for rows in self._in_pieces():
                digest.update(getattr(rows, field).tobytes())
        return digest.hexdigest()[:12]

    def _in_pieces(self) -> Iterator[Rows]:
        size = max(1, _DIGEST_TOKENS // self.length)
        return (self.take(slice(start, start + size)) for start in range(0, self.size, size))


@functools.lru_cache(1)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def pack(documents: Documents, length: int) -> Dataset:
    """In order, as many whole documents as fit in each row.

    One that is longer than a row starts a new row, and goes on in the next ones. Each of those starts with the last
    token of the one before, so that every token is predicted once.
    """
    bounds, first = array.array("q"), 0  # `first` is where the open row starts.
    for start, end in zip(documents.starts, [*documents.starts[1:], len(documents.ids)], strict=True):
        if end - first > length and start > first:
            bounds.extend((first, start))
            first = start
        while end - first > length:
            bounds.extend((first, first + length))
            first += length - 1
    bounds.extend((first, len(documents.ids)))
    return Dataset(documents, np.asarray(bounds).reshape(-1, 2), length)
