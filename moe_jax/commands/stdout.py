"""Keeping stdout for results. Gloo and NCCL print to descriptor 1, so that is pointed at stderr."""

import io
import os
import sys
from pathlib import Path

_MAX_LINKS = 40


def reserve_for_results() -> None:
    """From now on only `sys.stdout` reaches the process's stdout, through a descriptor of its own."""
    if not isinstance(old := sys.stdout, io.TextIOWrapper) or old is not sys.__stdout__:
        return  # stdout is closed, or the caller has replaced it.
    old.flush()
    sys.stdout = io.TextIOWrapper(
        open(os.dup(1), "wb"),  # noqa: SIM115
        encoding=old.encoding,
        errors="backslashreplace",  # A model writes characters that a locale may lack.
        line_buffering=old.line_buffering or old.write_through,
    )
    os.dup2(2, 1)


def follow(path: Path) -> Path:
    """Return `path`, or the descriptor of `sys.stdout` if `path` leads to descriptor 1, as /dev/stdout does."""
    link = path
    for _ in range(_MAX_LINKS):
        if link.name == "1" and os.path.realpath(link.parent) == os.path.realpath("/dev/fd"):
            try:
                return Path(f"/dev/fd/{sys.stdout.fileno()}")
            except (AttributeError, OSError):  # `sys.stdout` is closed, or is not a file.
                break
        if not os.path.islink(link):
            break
        link = link.parent / os.readlink(link)
    return path
