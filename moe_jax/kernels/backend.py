"""Picking from the table the kernel that runs a call."""

import dataclasses
import functools
import itertools
import logging
import pkgutil
from collections.abc import Iterator
from typing import Any

import jax
from jax.typing import DTypeLike

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.table import AUTO, BACKENDS, OPERATIONS, REFERENCE, Kernel, default_backend, kernel_class
from moe_jax.kernels.trust import Trial, find_fault

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The user's choice of kernels, and where they will run.

    Attributes:
        spans_hosts: Whether other processes run the same program, and so must pick the same kernels.
    """

    choice: str
    device: jax.Device
    spans_hosts: bool = False

    def __post_init__(self) -> None:
        if not self.automatic and (obstacle := BACKENDS[self.choice].obstacle(self.device)):
            raise self._refusal(obstacle)

    def __str__(self) -> str:
        """Such as `native (avx2)`."""
        return f"{self.backend} ({detail})" if (detail := BACKENDS[self.backend].detail()) else self.backend

    @property
    def backend(self) -> str:
        """The one that is used wherever it has a kernel."""
        return next(name for name in self._preferences() if not BACKENDS[name].obstacle(self.device))

    @property
    def automatic(self) -> bool:
        return self.choice == AUTO

    @property
    def on_cpu(self) -> bool:
        return self.device.platform == "cpu"

    def pick(self, trial: Trial, dtype: DTypeLike, problem: Any = None) -> Any:
        """The kernel for a trial's operation, with its default settings.

        It is the wanted backend's, or its base's where it has none that suits. One that cannot run is an error if the
        user named its backend. Otherwise its base's runs, with a warning.
        """
        passed_over = []
        for name in self._preferences():
            if not self._suits(name, trial.operation, problem):
                continue
            if not (fault := self.fault(name, trial, dtype, problem)):
                break
            if name == self.choice:
                raise self._refusal(fault)
            passed_over.append((name, fault))
        for other, fault in passed_over:
            _warn_once(f"Using the {name} kernels in place of {other}: {fault}.")
        return kernel_class(trial.operation, name).default(problem, self.device)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        """An array that may hold anything."""
        return (BACKENDS[self.backend].empty or jax.lax.empty)(shape, dtype)

    def fault(self, name: str, trial: Trial, dtype: DTypeLike, problem: Any = None) -> str | None:
        """Why a backend's kernel may not be used for a problem, or None. It is tried with that problem's settings."""
        backend = BACKENDS[name]
        if obstacle := backend.obstacle(self.device) or kernel_class(trial.operation, name).obstacle(problem):
            return obstacle
        if not backend.on_trial:
            return None
        kernel = kernel_class(trial.operation, name).default(problem, self.device)
        return find_fault(trial, kernel, dtype, self.device, self.spans_hosts)

    def rivals(self, trial: Trial, dtype: DTypeLike, problem: Any) -> list[str]:
        """The backends that the autotuner may choose among."""
        if not self.automatic:
            return [self.pick(trial, dtype, problem).backend]
        names = (name for name in OPERATIONS[trial.operation] if not BACKENDS[name].by_name_only)
        usable = (name for name in names if not BACKENDS[name].obstacle(self.device))
        suited = (name for name in usable if self._suits(name, trial.operation, problem))
        return [name for name in suited if not self.fault(name, trial, dtype, problem)]

    def _preferences(self) -> Iterator[str]:
        """The wanted backend, its base, and so on down to the reference."""
        name: str | None = default_backend(self.device) if self.automatic else self.choice
        while name:
            yield name
            name = BACKENDS[name].base

    def _suits(self, name: str, operation: str, problem: Any) -> bool:
        return name in OPERATIONS[operation] and kernel_class(operation, name).suits(problem, self.device)

    def _refusal(self, reason: str) -> MoEJaxError:
        return MoEJaxError(f"kernels={self.choice!r} cannot run: {reason}. Use {AUTO!r} or {REFERENCE!r}.")


def kernels_on_trial(device: jax.Device) -> Iterator[tuple[Trial, Kernel]]:
    """Every operation's typical trials, each with every kernel that would have to pass it on this device."""
    for operation, backends in OPERATIONS.items():
        trials = pkgutil.resolve_name(f"moe_jax.kernels.{operation}:TRIALS").values()
        for name, trial in itertools.product(backends, trials):
            if BACKENDS[name].on_trial and not BACKENDS[name].obstacle(device):
                kernel = kernel_class(operation, name)
                if kernel.suits(trial.problem, device) and not kernel.obstacle(trial.problem):
                    yield trial, trial.kernel(name, device)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
