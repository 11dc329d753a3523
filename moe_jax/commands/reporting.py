"""Where `fit`, `bench`, `tune` and `balance` put their results: the console, files, and the exit status."""

import os
from pathlib import Path

from rich.console import Console

from moe_jax import plots
from moe_jax.errors import MoEJaxError

# The exit status of a command that ran well and whose answer is no. Bad input is 2, and a crash is 1.
NEGATIVE_RESULT = 3


def console() -> Console:
    """It prints users' names as they are, with no markup or emoji codes read in them."""
    return Console(markup=False, emoji=False, highlight=False)


def printable(name: object) -> str:
    """With escapes for control characters, and for a file name's bytes that are not UTF-8."""
    return "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in str(name))


def user_path(name: str) -> Path:
    """For argparse. A shell leaves the `~` in `--output=~/a` alone."""
    return Path(os.path.expanduser(name))


def check_writable(path: Path) -> None:
    """Refuse, before the work is done, an output that could not be written after it."""
    try:
        if path.is_dir():
            raise MoEJaxError(f"Cannot write {path}: it is a folder. Name a file.")
        if is_stream(path):
            place = path
        else:
            place = next(folder for folder in path.resolve().parents if folder.exists())
            if not place.is_dir():
                raise MoEJaxError(f"Cannot write {path}: {place} is not a folder.")
            if max(len(os.fsencode(part)) for part in path.parts) > os.pathconf(place, "PC_NAME_MAX"):
                raise MoEJaxError(f"Cannot write {path}: the name is too long.")
    except (OSError, RuntimeError) as error:  # The second is for a loop of links.
        raise MoEJaxError(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from None
    if not os.access(place, os.W_OK):
        raise MoEJaxError(f"Cannot write {path}: there is no permission to write to {place}.")


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout."""
    return os.path.exists(path) and not path.is_file() and not path.is_dir()


def check_unnamed_picture(path: Path) -> None:
    """A picture whose name the user did not give may replace only one of ours."""
    check_writable(path)
    if os.path.lexists(path) and not (path.is_file() and plots.is_our_png(path)):
        raise MoEJaxError(f"The plot would replace {path}, which is not marked as ours. Move it, or change --output.")
