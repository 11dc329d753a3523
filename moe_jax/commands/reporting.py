"""Where `fit`, `bench`, `tune` and `balance` put their results: the console, files, and the exit status."""

import os
from pathlib import Path

from rich.console import Console

from moe_jax import plots
from moe_jax.errors import MoEJaxError
from moe_jax.files import check_writable

# The exit status of a command that ran well and whose answer is no. Bad input is 2, and a crash is 1.
NEGATIVE_RESULT = 3


def console() -> Console:
    """Return a console that prints users' text as it is, without reading markup or emoji codes in it."""
    return Console(markup=False, emoji=False, highlight=False)


def check_unnamed_picture(path: Path) -> None:
    """Check the default path of a plot. It may overwrite only a PNG that this package wrote."""
    check_writable(path)
    if os.path.lexists(path) and not (path.is_file() and plots.is_our_png(path)):
        raise MoEJaxError(f"The plot would replace {path}, which is not marked as ours. Move it, or change --output.")
