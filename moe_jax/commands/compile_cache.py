"""The commands keep JAX's compiled programs in the package's cache folder, within a size, and mend that folder."""

import contextlib
import logging
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from moe_jax.files import cache_folder

logger = logging.getLogger(__name__)

MAX_BYTES = 4 * 2**30


def enable() -> None:
    """A cache that the user has set up is left as it is."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    folder, show, unwritten = cache_folder() / "compiled", warnings.showwarning, set[str]()
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)

    def on_warning(message: Warning | str, *details: Any, **more: Any) -> None:
        # JAX reports a bad entry only by a warning, and would never replace it.
        found = re.match(r"Error (reading|writing) persistent compilation cache entry for '(.*?)': (.*)", str(message))
        if not found:
            show(message, *details, **more)
        elif found[1] == "reading":
            _remove(folder, found[2])
        else:
            if not unwritten:
                logger.warning("Compiled programs cannot be kept in %s (%s).", folder, found[3])
            unwritten.add(found[2])

    warnings.showwarning = on_warning
    warnings.filterwarnings("always", "Error (reading|writing) persistent compilation cache")


def _remove(folder: Path, program: str) -> None:
    """The warning does not say which of a program's entries is bad. It is one that was just read, or failed to be."""
    with contextlib.suppress(OSError, ValueError):
        stamps = (path for path in folder.glob("*-atime") if path.name.startswith(f"{program}-"))
        newest = max(stamps, key=lambda path: int.from_bytes(path.read_bytes(), "little"))
        newest.with_name(newest.name.removesuffix("atime") + "cache").unlink()
        newest.unlink()
