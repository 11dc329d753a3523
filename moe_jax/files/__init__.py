"""Users' files: their paths, reading them however they were saved, and writing them whole or not at all."""

from moe_jax.files.reading import blaming, read_json, read_lines, read_text, read_yaml
from moe_jax.files.writing import (
    PathName,
    as_path,
    cache_folder,
    check_creatable,
    check_writable,
    is_stream,
    make_folder,
    write_atomically,
    writing,
)

__all__ = [
    "PathName",
    "as_path",
    "blaming",
    "cache_folder",
    "check_creatable",
    "check_writable",
    "is_stream",
    "make_folder",
    "read_json",
    "read_lines",
    "read_text",
    "read_yaml",
    "write_atomically",
    "writing",
]
