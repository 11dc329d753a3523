"""The first-use check: a GPU kernel must match the `xla` backend on the user's own GPU before it is used."""

import contextlib
import functools
import hashlib
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from moe_jax.files import cache_folder
from moe_jax.kernels.devices import Target
from moe_jax.kernels.table import REFERENCE, Kernel, kernel_class
from moe_jax.sharding import hosts

# The largest error of a row, as a share of the row's length. tf32 in place of float32 gives about 3e-4, and must fail.
TOLERANCE = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}
TOLERANCE["float8_e4m3fn"] = 6e-2  # For a chain of kernels. Two right ones round a few of its FP8 values differently.
# A row whose terms nearly cancel keeps their rounding errors, so each row also gets this share of the mean length.
_SHARE_OF_THE_MEAN = 0.1
_PATIENCE = 600  # The seconds to wait for another process that is running the same trial.


class Trial(NamedTuple):
    """An operation's check on a small fixed input of one `case`. `run(kernel, dtype)` returns the results.

    Attributes:
        problem: A typical one of that case.
        dtype: A typical compute type.
    """

    operation: str
    case: str
    run: Callable[[Any, np.dtype], Any]
    problem: Any = None
    dtype: str = "bfloat16"

    @property
    def name(self) -> str:
        return f"{self.operation}-{self.case}"

    def kernel(self, backend: str, target: Target) -> Kernel:
        return kernel_class(self.operation, backend).default(self.problem, target)


class Logarithm(NamedTuple):
    """Marks a result, such as a log-sum-exp, whose absolute error is the relative error of what it stands for."""

    values: jax.Array


def find_fault(trial: Trial, kernel: Kernel, dtype: DTypeLike, spans_hosts: bool) -> str | None:
    """Why a GPU kernel may not be used with its settings, or None.

    With `spans_hosts` every host must ask, and all get one answer.
    """
    if kernel.target.device not in jax.local_devices():
        return None  # A program compiled for absent GPUs is never run.
    return _verdict(trial, kernel, jnp.dtype(dtype), spans_hosts)


@functools.cache
def _verdict(trial: Trial, kernel: Kernel, dtype: np.dtype, spans_hosts: bool) -> str | None:
    fault = outside_the_trace(lambda: _on_this_host(trial, kernel, dtype), spans_hosts)
    return fault and f"the {dtype} {trial.name} kernel failed its check against {REFERENCE} ({fault})"


def outside_the_trace(check: Callable[[], str | None], spans_hosts: bool) -> str | None:
    """Run a check now, and return the fault that it finds, on any host if `spans_hosts`."""
    return hosts.in_a_new_thread(lambda: _on_any_host(check()) if spans_hosts else check())


def _on_any_host(fault: str | None) -> str | None:
    faults = (f"on process {process}: {found}" for process, found in enumerate(hosts.gather(fault)) if found)
    return next(faults, None) if fault is None else fault


def _on_this_host(trial: Trial, kernel: Kernel, dtype: np.dtype) -> str | None:
    def prepare() -> Callable[[], str | None]:
        expected = reference_results(trial, dtype, kernel.target.device)
        return lambda: departure(lambda: trial.run(kernel, dtype), expected, dtype)

    return guarded(f"{trial.name}-{dtype}", kernel, prepare, keep_pass=True)


def guarded(name: str, kernel: Kernel, prepare: Callable[[], Callable[[], str | None]], keep_pass: bool) -> str | None:
    """Run the check that `prepare` returns, unless it has passed before or has killed a process. Returns its fault.

    Two empty files remember a check: one that it passed, and one that it started and never came back. A failure that
    does come back is not kept, since its cause may pass, as a lack of memory does.
    """
    device = kernel.target.device
    identity = kernel, device.device_kind, device.client.platform_version, versions(), source_digest()
    name = f"{name.replace('/', '-')}-{kernel.backend}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:20]}"
    passed, started, lock = (cache_folder() / "checks" / f"{name}.{end}" for end in ("passed", "started", "lock"))
    with contextlib.ExitStack() as held, jax.default_device(device):
        # With a cache that cannot be written, every process checks again.
        with contextlib.suppress(OSError):
            if not passed.exists():
                lock.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(lock, timeout=_PATIENCE))
        with contextlib.suppress(OSError):
            if passed.exists():
                return None
            if started.exists():
                return f"an earlier process died or hung in it; delete {started} to try it again"
        check = prepare()
        with contextlib.suppress(OSError):
            started.touch()
        fault = check()
        (jnp.zeros(1) + 1).block_until_ready()  # After an illegal address nothing runs, and `started` must stay.
        with contextlib.suppress(OSError):
            started.rename(passed) if keep_pass and not fault else started.unlink()
    return fault


def reference_results(trial: Trial, dtype: np.dtype, device: jax.Device) -> Any:
    return jax.device_get(trial.run(trial.kernel(REFERENCE, Target.of(device)), dtype))


def compare(trial: Trial, kernel: Kernel, dtype: DTypeLike | None = None) -> str | None:
    """How a kernel departs from the reference in a trial, or None. Nothing is remembered."""
    dtype = jnp.dtype(dtype or trial.dtype)
    return departure(lambda: trial.run(kernel, dtype), reference_results(trial, dtype, kernel.target.device), dtype)


def departure(run: Callable[[], Any], expected: Any, dtype: np.dtype) -> str | None:
    """How the results of `run` differ from those expected, or None if every row of each is close enough."""
    try:
        actual = jax.device_get(run())
    except Exception as error:  # A kernel that does not compile or launch is as unusable as a wrong one.
        return summary(error)
    both = (jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Logarithm)) for tree in (actual, expected))
    for index, (got, want) in enumerate(zip(*both, strict=True)):
        exact = not isinstance(want, Logarithm) and jnp.issubdtype(want.dtype, jnp.integer)
        errors, allowed = row_errors(got, want), 0 if exact else TOLERANCE[dtype.name]
        if not errors.max() <= allowed:
            return f"row {errors.argmax()} of result {index} is off by {errors.max():.3g}, and {allowed:g} is allowed"
    return None


def row_errors(actual: Any, expected: Any) -> np.ndarray:
    """The relative L2 error of each row, which lies along the last axis. Each logarithm is a row of its own."""
    if isinstance(expected, Logarithm):
        return np.abs(np.asarray(actual.values, np.float64) - np.asarray(expected.values, np.float64)).ravel()
    got, want = (np.atleast_2d(np.asarray(x, np.float64)) for x in (actual, expected))
    lengths = np.linalg.norm(want, axis=-1).ravel()
    return np.linalg.norm(got - want, axis=-1).ravel() / (lengths + _SHARE_OF_THE_MEAN * lengths.mean() + 1e-300)


def summary(error: BaseException) -> str:
    """One line. A compiler's long message may have its cause at either end."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 400 else f'{text[:200]} ... {text[-200:]}'}"


@functools.cache
def versions() -> dict[str, str]:
    """Of those packages that the GPU kernels are made with, and that are installed."""
    names = "jax", "jaxlib", "triton", "jax-triton", "tokamax"
    return {name: found.version for name in names for found in [*importlib.metadata.distributions(name=name)][:1]}


@functools.cache
def source_digest() -> str:
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".cc", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
