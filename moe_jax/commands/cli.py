"""What the commands share: running one, reporting its errors, and its parser and tables."""

import argparse
import contextlib
import gc
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jax
from rich.table import Column, Table

from moe_jax.checkpoint.memory import fraction_variable
from moe_jax.commands import process
from moe_jax.errors import MoEJaxError
from moe_jax.sizing.gpus import MEMORY_FRACTION

logger = logging.getLogger("moe_jax")

_SMALLER = "Use a smaller cache, batch or length, or more devices."


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `MoEJaxError`, and maps paths such as /dev/stdout to the real stdout."""

    def error(self, message: str) -> NoReturn:
        raise MoEJaxError(f"{message}. See --help.")

    def parse_args(self, *args: Any, **options: Any) -> Any:
        parsed = super().parse_args(*args, **options)
        for name, value in vars(parsed).items():
            if isinstance(value, Path):
                setattr(parsed, name, process.follow(value))
        return parsed


def run(main: Callable[[], None]) -> NoReturn:
    """Run an entry point. A user's error becomes one message on stderr, and exit status 2."""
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
    process.reserve_for_results()
    try:
        process.keep_compilations()
        main()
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
        print(
            f"error: A peer was lost, so this process stops. Results written so far are whole. ({error})",
            file=sys.stderr,
        )
        sys.stderr.flush()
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
    sys.exit(0)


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
