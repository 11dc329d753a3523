"""`--profile FOLDER`: a trace of a command's work, for XProf or Perfetto."""

import argparse
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import jax

from moe_jax.errors import MoEJaxError
from moe_jax.files import as_path, make_folder

logger = logging.getLogger(__name__)


def add_profile_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", type=_folder, metavar="FOLDER", help="write a trace here, for XProf or Perfetto")


def _folder(name: str) -> Path:
    """Make the folder at once, so that a bad name is reported before the work is done."""
    make_folder(folder := as_path(name))
    return folder


@contextlib.contextmanager
def profiled(folder: Path | None) -> Iterator[None]:
    """Trace the block, if there is a folder. This starts JAX's backend, so the devices must be provided first."""
    if folder is None:
        yield
        return
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Python's calls would bury the rest, and slow the host's side of a step.
    own = folder / f"process-{jax.process_index()}" if jax.process_count() > 1 else folder
    jax.profiler.start_trace(own, profiler_options=options)
    try:
        yield
    finally:
        try:
            jax.profiler.stop_trace()
        except jax.errors.JaxRuntimeError as error:
            raise MoEJaxError(f"Cannot write the profile: {error}.") from None
    logger.info("The profile is in %s.", own)
