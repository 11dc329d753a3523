"""What every call of tokamax needs. Import it only from a kernel of that backend, since it imports tokamax."""

import contextlib
from collections.abc import Iterator

import jax
import tokamax
from absl import flags

VERSION: tuple[int, ...] = tuple(tokamax.__version_info__)


@contextlib.contextmanager
def tracing_for(device: jax.Device) -> Iterator[None]:
    """Trace tokamax's kernels for this device, which may be absent.

    Give each of its operations a `config` too: without one it looks in a cache, and may tune inside the step.
    """
    flags.FLAGS.mark_as_parsed()  # Otherwise tokamax parses `sys.argv` when it first reads an option.
    with jax.default_device(device):  # It chooses the code for a GPU's generation by the default device.
        yield
