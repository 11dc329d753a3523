"""Reading experts from files, several at a time and ahead of their use. It is all on the host, and knows no JAX array.

Nothing is memory-mapped here, so a file that is cut short gives an error and not a signal.
"""

import collections
import contextlib
import functools
import itertools
import math
import mmap
import os
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np

from moe_jax.errors import MoEJaxError
from moe_jax.files import Stamp, reading
from moe_jax.quant.packed import Packed, forbidden_code

BLOCK = 4096  # Direct I/O takes only whole, aligned blocks.
STAGING_BYTES = 2**26  # For each device, the buffers that reads go to, unless two experts take more.
_MOST_BUFFERS, _THREADS, _MOST_GUESSES = 16, 4, 4


class Piece(NamedTuple):
    """Where one of an expert's arrays lies in a file."""

    file: Stamp
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + last + self.dtype.itemsize


class _Extent(NamedTuple):
    """One read: the bytes of a file from `start`, which begins a block, to `end`, and their place in the buffer."""

    file: Stamp
    start: int
    end: int
    place: int

    @property
    def after(self) -> int:
        return self.place + whole_blocks(self.end - self.start)


class Record:
    """One expert: the reads that bring it into a buffer, and where its arrays then are.

    Args:
        pieces: For each of its arrays, a `Piece`, or the array itself if it is in memory.
        structure: If its codes have still to be checked, the tree that has those arrays for its leaves.
    """

    __slots__ = ("_arrays", "_structure", "extents")

    def __init__(self, pieces: Sequence[Piece | np.ndarray], structure: Any = None) -> None:
        self.extents, self._arrays, self._structure = list[_Extent](), list(pieces), structure
        for piece, index in sorted((piece, i) for i, piece in enumerate(pieces) if isinstance(piece, Piece)):
            start, last = piece.start - piece.start % BLOCK, self.extents[-1] if self.extents else None
            if last and last.file == piece.file and start <= whole_blocks(last.end):
                self.extents[-1] = last._replace(end=max(last.end, piece.end))
            else:
                self.extents.append(_Extent(piece.file, start, piece.end, last.after if last else 0))
            self._arrays[index] = piece._replace(start=self.extents[-1].place + piece.start - self.extents[-1].start)

    @property
    def size(self) -> int:
        return self.extents[-1].after

    def arrays_in(self, buffer: np.ndarray) -> list[np.ndarray]:
        arrays = [
            np.ndarray(one.shape, one.dtype, buffer, one.start, one.strides) if isinstance(one, Piece) else one
            for one in self._arrays
        ]
        for weight, _ in filter(None, jax.tree.unflatten(self._structure, arrays) if self._structure else ()):
            if isinstance(weight, Packed) and (code := forbidden_code(weight)):
                path = self.extents[0].file.path
                raise MoEJaxError(f"An expert in {path} holds {code}, so it is damaged. Download or quantise it again.")
        return arrays


def whole_blocks(size: int) -> int:
    return math.ceil(size / BLOCK) * BLOCK


class ExpertFiles:
    """A model's experts on disk, numbered through all its MoE layers. Programs may be traced before it is opened.

    A failed read cannot stop a step, whose other devices would wait for ever. So the step runs on with wrong weights,
    and its results may be used only after `check`.
    """

    def __init__(self) -> None:
        self.readers: list[Reader] = []
        self._records: Sequence[Record] = ()
        self._stamps: list[Stamp] = []
        self._descriptors: dict[Stamp, int] = {}
        weakref.finalize(self, _close_all, self._descriptors).atexit = False  # For an engine that fails to start.
        self._drops_pages = False
        self._fault: str | None = None

    def open(self, records: Sequence[Record], watched: Iterable[Stamp], devices: int, *, direct: bool) -> None:
        """Give each device a reader.

        Args:
            watched: Further files that must not change: those that the experts were converted from.
            direct: Keep out of the page cache, which would take the memory that the experts' own cache is in.
        """
        self._records = records
        files = dict.fromkeys(extent.file for record in records for extent in record.extents)
        self._stamps = list(dict.fromkeys([*files, *watched]))
        for file in files:
            with reading(file.path):
                descriptor = _open_direct(file) if direct else None
                self._drops_pages |= direct and descriptor is None and hasattr(os, "posix_fadvise")
                self._descriptors[file] = os.open(file.path, os.O_RDONLY) if descriptor is None else descriptor
        self.readers = [Reader(self, max(record.size for record in records)) for _ in range(devices)]
        self.check()

    def close(self) -> None:
        self._fault = self._fault or "The experts' files have been closed."
        while self.readers:
            self.readers.pop().close()
        _close_all(self._descriptors)
        self._records = ()

    def check(self) -> None:
        """Raise if any read so far may have given wrong bytes. Once it has, it always does."""
        for stamp in self._stamps:
            if change := stamp.change():
                self._fault = f"{stamp.path} was {change} while the model was running from it. Load the model again."
                self._stamps = []
                break
        if self._fault:
            raise MoEJaxError(self._fault)

    @contextlib.contextmanager
    def noting_faults(self) -> Iterator[None]:
        """Leave any error in the block for `check` to raise."""
        try:
            yield
        except Exception as error:
            self._fault = self._fault or (
                str(error) if isinstance(error, MoEJaxError) else f"A read failed: {error!r}."
            )

    def size_of(self, expert: int) -> int:
        return self._records[expert].size

    def read(self, expert: int, buffer: np.ndarray) -> list[np.ndarray]:
        """An expert's arrays, which lie in the buffer."""
        for extent in (record := self._records[expert]).extents:
            descriptor, target, done = self._descriptors[extent.file], buffer[extent.place : extent.after], 0
            with reading(extent.file.path):
                while done < extent.end - extent.start:
                    if not (count := os.preadv(descriptor, [target[done:]], extent.start + done)):
                        raise MoEJaxError(f"{extent.file.path} is cut off. Download it again.")
                    done += count
                if self._drops_pages:
                    os.posix_fadvise(descriptor, extent.start, done, os.POSIX_FADV_DONTNEED)
        return record.arrays_in(buffer)


def _close_all(descriptors: dict[Stamp, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def _open_direct(file: Stamp) -> int | None:
    """A descriptor for direct I/O, or None if the system or the file system has none."""
    with contextlib.suppress(AttributeError, OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(file.path, os.O_RDONLY | os.O_DIRECT))
        os.preadv(descriptor, [mmap.mmap(-1, BLOCK)], 0)  # Some refuse only the read.
        stack.pop_all()
        return descriptor
    return None


class _Read(NamedTuple):
    buffer: np.ndarray
    arrays: futures.Future[list[np.ndarray]]


class Reader:
    """One device's reads. Those that a layer needs run side by side. Guesses follow them, one at a time.

    So the disk is busy while the device computes, and a wrong guess delays the next layer by one read at most.
    """

    def __init__(self, files: ExpertFiles, size: int) -> None:
        self._files, self._capacity = files, max(2, min(STAGING_BYTES // size, _MOST_BUFFERS))
        memory = mmap.mmap(-1, self._capacity * size, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # The disk then gets few, long runs of memory.
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._free = queue.SimpleQueue[np.ndarray]()
        for buffer in np.frombuffer(memory, np.uint8).reshape(self._capacity, size):
            self._free.put(buffer)
        self._for_needs = futures.ThreadPoolExecutor(_THREADS, "moe_jax-experts")
        self._for_guesses = futures.ThreadPoolExecutor(1, "moe_jax-guesses")
        self._reads: dict[int, _Read] = {}
        self._needed, self._guessed = collections.deque[int](), list[int]()  # Those that have not been started.
        self._wasted, self._lock = 0, threading.Lock()

    def close(self) -> None:
        for threads in (self._for_needs, self._for_guesses):
            threads.shutdown()

    def take_wasted_bytes(self) -> int:
        """The bytes that were read for wrong guesses since the last call."""
        with self._lock:
            wasted, self._wasted = self._wasted, 0
        return wasted

    def prepare(self, needed: list[int], guessed: list[int]) -> None:
        """Start on the experts that will be taken next, in that order, and then on the likeliest that may follow."""
        for expert, read in list(self._reads.items()):
            if read.arrays.cancel() or expert not in needed:
                del self._reads[expert]
                read.arrays.add_done_callback(functools.partial(self._discard, expert, read.buffer))
        self._needed = collections.deque(expert for expert in needed if expert not in self._reads)
        self._guessed = list(itertools.islice(dict.fromkeys(guessed), min(_MOST_GUESSES, self._capacity // 2)))
        self._start_reads()

    def take(self, expert: int, stacks: list[np.ndarray], slot: int) -> None:
        """Wait for the next of the needed experts, and copy each of its arrays into this slot of a stack."""
        read = self._reads.pop(expert)
        try:
            for stack, array in zip(stacks, read.arrays.result(), strict=True):
                stack[slot] = array
        finally:
            self._free.put(read.buffer)
            self._start_reads()

    def _start_reads(self) -> None:
        while self._needed and len(self._reads) < self._capacity:
            self._start(self._needed.popleft(), self._for_needs)
        if self._guessed and len(self._reads) + len(self._guessed) <= self._capacity:
            self._for_guesses.submit(futures.wait, [read.arrays for read in self._reads.values()])
            while self._guessed:
                self._start(self._guessed.pop(0), self._for_guesses)

    def _start(self, expert: int, threads: futures.Executor) -> None:
        buffer = self._free.get()  # A wrong guess may have it for a moment yet.
        self._reads[expert] = _Read(buffer, threads.submit(self._files.read, expert, buffer))

    def _discard(self, expert: int, buffer: np.ndarray, read: futures.Future) -> None:
        with self._lock:
            self._wasted += 0 if read.cancelled() else self._files.size_of(expert)
        self._free.put(buffer)
