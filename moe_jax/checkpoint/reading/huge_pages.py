"""Host memory for weights, in huge pages where Linux has them.

A CPU device keeps such an array as it is. Decoding reads every weight once, and with pages of 4 KiB a third of its time
can go on looking them up. NumPy asks for huge pages only for large arrays, and does not align them.
"""

import contextlib
import math
import mmap
import threading
import weakref

import numpy as np

_PAGE = 2**21
_ALIGNMENT = 64  # With less, a CPU device would make a copy.
_LEAST_SHARED = 2**16  # A smaller array, such as a norm's, is not worth keeping a page alive for.


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array. Those that are smaller than a huge page share some, which are freed with the last."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_SHARED:
        memory = _aligned(np.empty(size + _ALIGNMENT, np.uint8), _ALIGNMENT)
    else:
        memory = _aligned(_mapped(size), _PAGE) if size >= _PAGE else _shared.take(size)
    return memory[:size].view(dtype).reshape(shape)


def _aligned(memory: np.ndarray, alignment: int) -> np.ndarray:
    return memory[-memory.ctypes.data % alignment :]


def _mapped(size: int) -> np.ndarray:
    """Memory that has `size` bytes after its first huge page's start. Those past the last whole one get small pages."""
    mapping = mmap.mmap(-1, size + _PAGE, access=mmap.ACCESS_COPY)
    memory = np.frombuffer(mapping, np.uint8)
    with contextlib.suppress(AttributeError, OSError):  # The system has no huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE, -memory.ctypes.data % _PAGE, size)
    return memory


class _SharedPages:
    """Hands out parts of a few pages, and then of a few more."""

    _SIZE = 8 * _PAGE

    def __init__(self) -> None:
        self._lock, self._used = threading.Lock(), self._SIZE
        self._mapping = weakref.ref(np.empty(0, np.uint8))  # Its arrays keep it alive.

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            if (mapping := self._mapping()) is None or self._used + size > self._SIZE:
                mapping, self._used = _mapped(self._SIZE), 0
                self._mapping = weakref.ref(mapping)
            start, self._used = self._used, self._used + size + -size % _ALIGNMENT
            return _aligned(mapping, _PAGE)[start:]


_shared = _SharedPages()
