"""The paths that users give, and the one that the package chooses."""

import os
import re
from pathlib import Path

from moe_jax.errors import MoEJaxError

type PathName = str | os.PathLike[str]


def as_path(name: PathName) -> Path:
    """A path on this machine, with `~` expanded."""
    if not isinstance(name, str | os.PathLike):
        raise MoEJaxError(f"A file or a folder is named by a string, not by {name!r}. In YAML, put it in quotes.")
    if not (text := os.fspath(name)) or "\0" in text:
        raise MoEJaxError(f"{text!r} is not the name of a file or a folder.")
    if re.match(r"[a-z][a-z0-9+]+:/", text):  # `Path` turns gs://bucket into gs:/bucket.
        raise MoEJaxError(f"{text} is a URL, and only local paths are supported. Mount it, or copy the files.")
    return Path(os.path.expanduser(text))


def cache_folder() -> Path:
    """Where the package keeps what it can recompute."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe_jax"
    return as_path(os.environ.get("MOE_JAX_CACHE") or default)
