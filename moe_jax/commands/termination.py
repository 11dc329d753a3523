"""SIGTERM, which Slurm sends to cancel a job or at its time limit, for a command that has work to save first."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from moe_jax.sharding import hosts

TERMINATED = 128 + signal.SIGTERM  # The exit status that a shell reports for SIGTERM.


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
