"""Keeping compiled programs on disk, in JAX's compilation cache, unless the user has set that up or turned it off.

JAX's settings are the whole process's. So they are changed only for the length of a block, and then put back: what a
user's program compiles at other times is not kept, and a cache that it sets up later takes effect.
"""

import contextlib
import logging
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from moe_jax.files import cache_folder

logger = logging.getLogger(__name__)

_MAX_BYTES = 4 * 2**30
_FAULT = r"Error (reading|writing) persistent compilation cache entry for '(.*?)': (.*)"
_unwritable = set[Path]()  # Folders that have been warned of.


class _Shared:
    """A block that any threads may be in at once, or be in twice. The first in enters it, and the last out ends it."""

    def __init__(self, block: Callable[[], Iterator[None]]) -> None:
        self._block, self._stack = contextlib.contextmanager(block), contextlib.ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._block())
            self._users += 1

    def __exit__(self, *details: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


@_Shared
def keeping_slow_ones() -> Iterator[None]:
    """Keep the programs that JAX thinks worth it: by default, those that take a second to compile."""
    folder = _our_folder()
    if not folder or jax.config.jax_compilation_cache_dir is not None or not jax.config.jax_enable_compilation_cache:
        yield
        return
    try:
        with (
            _setting("jax_compilation_cache_dir", str(folder), default=None),
            _setting("jax_compilation_cache_max_size", _MAX_BYTES, default=-1),
            _handling_faults(folder),
        ):
            compilation_cache.reset_cache()  # JAX otherwise reads its settings only once.
            yield
    finally:
        compilation_cache.reset_cache()


@_Shared
def keeping_all() -> Iterator[None]:
    """Keep the quick ones too. An engine has few, and the next process then compiles nothing."""
    with keeping_slow_ones, contextlib.ExitStack() as stack:
        if jax.config.jax_compilation_cache_dir == str(_our_folder()):
            stack.enter_context(_setting("jax_persistent_cache_min_compile_time_secs", 0.0, default=1.0))
        yield


def _our_folder() -> Path | None:
    try:
        return cache_folder() / "compiled"
    except RuntimeError:  # The user has no home folder.
        return None


@contextlib.contextmanager
def _setting(name: str, value: object, default: object) -> Iterator[None]:
    """Set one of JAX's options for the block, unless the user sets it, before or meanwhile."""
    if getattr(jax.config, name) != default or os.environ.get(name.upper()):
        yield
        return
    jax.config.update(name, value)
    try:
        yield
    finally:
        if getattr(jax.config, name) == value:
            jax.config.update(name, default)


@contextlib.contextmanager
def _handling_faults(folder: Path) -> Iterator[None]:
    """JAX reports a bad entry only by a warning, and would never replace it."""
    show = warnings.showwarning

    def on_warning(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (found := re.match(_FAULT, str(message))):
            show(message, *details, **more)
        elif found[1] == "reading":
            _remove(folder, found[2])
        elif folder not in _unwritable:
            _unwritable.add(folder)
            logger.warning("Compiled programs cannot be kept in %s (%s).", folder, found[3])

    warnings.showwarning = on_warning
    warnings.filterwarnings("always", _FAULT)
    try:
        yield
    finally:
        if warnings.showwarning is on_warning:
            warnings.showwarning = show


def _remove(folder: Path, program: str) -> None:
    """Delete the program's most recently read cache entry, since JAX's warning does not say which one is bad."""
    with contextlib.suppress(OSError, ValueError):
        stamps = (path for path in folder.glob("*-atime") if path.name.startswith(f"{program}-"))
        newest = max(stamps, key=lambda path: int.from_bytes(path.read_bytes(), "little"))
        newest.with_name(newest.name.removesuffix("atime") + "cache").unlink()
        newest.unlink()
