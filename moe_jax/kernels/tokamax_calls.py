"""What calls of tokamax need.

It is imported only inside functions, here and in the kernels: the table asks a kernel whether it suits a problem on
machines that do not have tokamax too.
"""

import contextlib
import importlib.util
from collections.abc import Iterator

import jax


def is_at_least(*version: int) -> bool:
    """False if tokamax is not installed."""
    if not importlib.util.find_spec("tokamax"):
        return False
    import tokamax

    return tuple(tokamax.__version_info__) >= version


@contextlib.contextmanager
def tracing_for(device: jax.Device) -> Iterator[None]:
    """Trace tokamax's kernels for this device, which may be absent.

    Give each of its operations a `config` too: without one it looks in a cache, and may tune inside the step.
    """
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Otherwise tokamax parses `sys.argv` when it first reads an option.
    with jax.default_device(device):  # It chooses the code for a GPU's generation by the default device.
        yield
