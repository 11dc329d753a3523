"""JAX's persistent compilation cache for the commands: in the package's cache folder, capped, and self-repairing."""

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
    """Turn on the compilation cache, unless the user has already set one up."""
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
    """Delete the program's most recently read cache entry, since JAX's warning does not say which one is bad."""
    with contextlib.suppress(OSError, ValueError):
        stamps = (path for path in folder.glob("*-atime") if path.name.startswith(f"{program}-"))
        newest = max(stamps, key=lambda path: int.from_bytes(path.read_bytes(), "little"))
        newest.with_name(newest.name.removesuffix("atime") + "cache").unlink()
        newest.unlink()
