"""The first-use check: a GPU kernel must match the `xla` backend on the user's own GPU before it is used."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.typing import DTypeLike

from moe_jax.files import cache_folder
from moe_jax.kernels.table import REFERENCE, Kernel, kernel_class
from moe_jax.sharding import hosts

# The largest error, as a share of the largest value. tf32 in place of float32 gives about 1e-3, and must fail.
_TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}


class Trial(NamedTuple):
    """`run(kernel, dtype, device)` returns an operation's results on a small fixed input of one `case`.

    Attributes:
        problem: A typical one of that case, whose default settings `results` uses.
        dtype: A typical compute type.
    """

    operation: str
    case: str
    run: Callable[[Any, np.dtype, jax.Device], Any]
    problem: Any = None
    dtype: str = "bfloat16"

    @property
    def name(self) -> str:
        return f"{self.operation}-{self.case}"

    def kernel(self, backend: str, device: jax.Device) -> Kernel:
        return kernel_class(self.operation, backend).default(self.problem, device)

    def results(self, backend: str, dtype: DTypeLike, device: jax.Device) -> Any:
        return self.run(self.kernel(backend, device), jnp.dtype(dtype), device)


def find_fault(trial: Trial, kernel: Kernel, dtype: DTypeLike, device: jax.Device, spans_hosts: bool) -> str | None:
    """Why a GPU kernel may not be used with its settings, or None.

    With `spans_hosts` every host must ask, and all get one answer.
    """
    if device not in jax.local_devices():
        return None  # A program compiled for absent GPUs is never run.
    return _verdict(trial, kernel, jnp.dtype(dtype), device, spans_hosts)


@functools.cache
def _verdict(trial: Trial, kernel: Kernel, dtype: np.dtype, device: jax.Device, spans_hosts: bool) -> str | None:
    fault = outside_the_trace(lambda: _on_this_host(trial, kernel, dtype, device), spans_hosts)
    return fault and f"the {dtype} {trial.name} kernel failed its check against {REFERENCE} ({fault})"


def outside_the_trace(check: Callable[[], str | None], spans_hosts: bool) -> str | None:
    """Run a check now, and return the fault that it finds, on any host if `spans_hosts`."""
    # First use is inside the caller's trace. JAX's trace and mesh contexts are per thread, so a new thread has none.
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(lambda: _on_any_host(check()) if spans_hosts else check()).result()


def _on_any_host(fault: str | None) -> str | None:
    faults = (f"on process {process}: {found}" for process, found in enumerate(hosts.gather(fault)) if found)
    return next(faults, None) if fault is None else fault


def _on_this_host(trial: Trial, kernel: Kernel, dtype: np.dtype, device: jax.Device) -> str | None:
    # Only passes are kept on disk: a failure may be passing, such as a lack of memory. A pass is an empty file.
    versions = device.client.platform_version, jax.__version__, jaxlib.__version__, source_digest()
    digest = hashlib.sha256(repr((kernel, device.device_kind, versions)).encode()).hexdigest()[:20]
    record = cache_folder() / "checks" / f"{trial.name}-{kernel.backend}-{dtype}-{digest}"
    if os.path.exists(record):
        return None
    with jax.default_device(device):
        fault = compare(trial, kernel, dtype, device)
    if fault is None:
        with contextlib.suppress(OSError):  # With no cache, the next process checks again.
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return fault


def compare(trial: Trial, kernel: Kernel, dtype: np.dtype, device: jax.Device) -> str | None:
    """How a kernel departs from the reference in a trial, or None."""
    return departure(lambda: trial.run(kernel, dtype, device), trial.results(REFERENCE, dtype, device), dtype)


def departure(run: Callable[[], Any], expected: Any, dtype: np.dtype) -> str | None:
    try:
        actual = jax.device_get(jax.tree.leaves(run()))
    except Exception as error:  # A kernel that does not compile or launch is as unusable as a wrong one.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    for got, want in zip(actual, jax.tree.leaves(expected), strict=True):
        error_size = np.abs(np.asarray(got, np.float64) - np.asarray(want, np.float64)).max()
        exact = jnp.issubdtype(want.dtype, jnp.integer)
        allowed = 0 if exact else _TOLERANCE[dtype.name] * float(np.abs(np.asarray(want, np.float64)).max())
        if not error_size <= allowed:
            return f"error {error_size:.3g}, allowed {allowed:.3g}"
    return None


@functools.cache
def source_digest() -> str:
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".cc", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
