"""What the commands share: running one, its errors and exit statuses, its stdout, and its parser and tables."""

import argparse
import contextlib
import gc
import io
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import jax
from rich.console import Console
from rich.table import Column, Table

from moe_jax.checkpoint.memory import fraction_variable
from moe_jax.engine.compilation_cache import keeping_slow_ones
from moe_jax.errors import MoEJaxError
from moe_jax.files import check_writable
from moe_jax.sharding import hosts
from moe_jax.sizing.gpus import MEMORY_FRACTION

logger = logging.getLogger("moe_jax")

# The exit status of a command that ran well and whose answer is no. Bad input is 2, and a crash is 1.
NEGATIVE_RESULT = 3
TERMINATED = 128 + signal.SIGTERM  # The exit status that a shell reports for SIGTERM.
_MAX_LINKS = 40
_SMALLER = "Use a smaller cache, batch or length, or more devices."


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `MoEJaxError`, and maps paths such as /dev/stdout to the real stdout."""

    def error(self, message: str) -> NoReturn:
        raise MoEJaxError(f"{message}. See --help.")

    def parse_args(self, *args: Any, **options: Any) -> Any:
        parsed = super().parse_args(*args, **options)
        for name, value in vars(parsed).items():
            if isinstance(value, Path):
                setattr(parsed, name, follow(value))
        return parsed


def run(main: Callable[[], int | None]) -> NoReturn:
    """Run an entry point, and exit with the status that it returns. A user's error is one line on stderr, and 2."""
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Importing and tracing make many long-lived objects, which the garbage collector would keep walking.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    # JAX's default of 75% is too little for the largest models that fit.
    os.environ.setdefault(fraction_variable(), str(MEMORY_FRACTION))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Do not ask for torch.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    reserve_for_results()
    try:
        with keeping_slow_ones:
            status = main()
        print(end="", flush=True)
    except MoEJaxError as error:
        _refuse(error)
    except MemoryError:
        _refuse(MoEJaxError(f"There is not enough memory. {_SMALLER}"))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.IGNORECASE):
            _refuse(MoEJaxError(f"There is not enough memory ({str(error).splitlines()[0]}). {_SMALLER}"))
        if not jax.distributed.is_initialized() or not re.search("gloo|nccl|coordination", str(error), re.IGNORECASE):
            raise
        message = f"A peer was lost, so this process stops. Results written so far are whole. ({error})"
        print(f"error: {message}", file=sys.stderr, flush=True)
        os._exit(1)  # A normal exit would wait for that peer.
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        _drop_output()
        sys.exit(141)
    except OSError as error:  # Such as a full disk under stdout.
        _refuse(MoEJaxError(f"Cannot use {error.filename or 'the output'}: {error.strerror or error}."))
    finally:
        gc.freeze()  # Python would otherwise walk every object once more on its way out.
    sys.exit(status or 0)


def _refuse(error: MoEJaxError) -> NoReturn:
    with contextlib.suppress(OSError):
        print(f"error: {error}", file=sys.stderr, flush=True)
    try:
        print(end="", flush=True)
    except OSError:
        _drop_output()
    sys.exit(2)


def _drop_output() -> None:
    """Send stdout to /dev/null, or Python would try to flush it again at exit, and report the failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def table(title: str, first: str, *numeric: str) -> Table:
    columns = (Column(name, justify="right") for name in numeric)
    return Table(first, *columns, title=f"\n{title}", title_justify="left", box=None, min_width=60)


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


@contextlib.contextmanager
def deferred_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether any host has had a SIGTERM in the block. All hosts must call it together."""
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only the main thread may set a handler.
            before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL if before is None else before)
            signal.siginterrupt(signal.SIGTERM, False)  # Restart system calls, so that native I/O does not fail.
        yield lambda: hosts.any_host(bool(received))


def console() -> Console:
    """Return a console that prints users' text as it is, without reading markup or emoji codes in it."""
    return Console(markup=False, emoji=False, highlight=False)


def check_unnamed_picture(path: Path) -> None:
    """Check the default path of a plot. It may overwrite only a PNG that this package wrote."""
    from moe_jax import plots  # Only the commands that draw need matplotlib.

    check_writable(path)
    if os.path.lexists(path) and not (path.is_file() and plots.is_our_png(path)):
        raise MoEJaxError(f"The plot would replace {path}, which is not marked as ours. Move it, or change --output.")
