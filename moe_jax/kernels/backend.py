"""Reading the `kernels` option, and picking from the table the kernel that runs a call."""

import dataclasses
import functools
import importlib
import logging
import pkgutil
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.kernels import ranking, table
from moe_jax.kernels.devices import Target
from moe_jax.kernels.table import BACKENDS, OPERATIONS, REFERENCE, Kernel, backends_of, kernel_class
from moe_jax.kernels.timing import CLASS_SIZES, Workload
from moe_jax.kernels.trust import Trial, find_fault, summary

logger = logging.getLogger(__name__)

AUTO, RULES, INTERPRET = "auto", "rules", "interpret"
CHOICES = (AUTO, RULES, *BACKENDS, INTERPRET)


class KernelChoice(NamedTuple):
    """The `kernels` option, such as `mosaic`, `mosaic,interpret` or `auto,paged_attention=xla`.

    Attributes:
        by_operation: The exceptions: a backend for an operation, or for one of its workloads, by name.
        measures: Whether measured times choose the rest, where there are any, and not rules of thumb alone.
    """

    backend: str
    interpret: bool
    by_operation: dict[str, str]
    measures: bool

    @property
    def any_derivative(self) -> bool:
        return self.backend != AUTO and BACKENDS[self.backend].any_derivative


def read_choice(text: str) -> KernelChoice:
    if not isinstance(text, str):
        raise MoEJaxError(f"kernels must be a string, such as 'auto' or 'auto,router=xla', not {text!r}.")
    names, by_operation = list[str](), dict[str, str]()
    for part in text.split(","):
        *operation, name = (word.strip() for word in part.split("=", 1))
        if successor := table.SUCCESSORS.get(name):
            raise MoEJaxError(f"The {name!r} kernels are gone, since JAX removed their compiler. Use {successor!r}.")
        if not operation:
            check_choice("kernels", name, CHOICES)
            names.append(name)
            continue
        kind, *workload = operation[0].split("/", 1)
        check_choice("operation in kernels", kind, OPERATIONS)
        check_choice(f"kernels for {kind}", name, backends_of(kind))
        if workload and not re.fullmatch(rf"[^/\s]+/b?float(16|32)/({'|'.join(map(str, CLASS_SIZES))})", workload[0]):
            raise MoEJaxError(f"In kernels, {operation[0]!r} is no workload's name. `moe-jax tune` prints those.")
        if by_operation.setdefault(operation[0], name) != name:
            raise MoEJaxError(f"kernels={text!r} gives {operation[0]} two backends. Give it one.")
    backend, *others = [name for name in dict.fromkeys(names) if name not in (RULES, INTERPRET)] or [AUTO]
    if others:
        raise MoEJaxError(f"kernels={text!r} names two backends. Name one, and exceptions such as 'router=xla'.")
    return KernelChoice(backend, INTERPRET in names, by_operation, set(names) <= {AUTO})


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
        for name in self._named():
            if obstacle := self.obstacle(name):
                raise self._refusal(obstacle)

    def __str__(self) -> str:
        """Such as `native (avx2)`."""
        details = [BACKENDS[self.backend].detail(), "interpreted" * self.target.interpret]
        details += (f"{what}={name}" for what, name in self._choice.by_operation.items() if what in OPERATIONS)
        return f"{self.backend} ({', '.join(filter(None, details))})" if any(details) else self.backend

    @functools.cached_property
    def _choice(self) -> KernelChoice:
        return read_choice(self.choice)

    @functools.cached_property
    def target(self) -> Target:
        """Interpreters imitate the oldest GPU that has every backend that is named."""
        if not self._choice.interpret:
            return Target.of(self.device)
        names = self._choice.backend, *self._choice.by_operation.values()
        imitated = (BACKENDS[name].imitates or 0 for name in names if name != AUTO)
        return Target(self.device, max(8, *imitated, 0), interpret=True)

    @property
    def backend(self) -> str:
        """The one that is used wherever it has a kernel, unless an operation is given another."""
        return next(name for name in self._chain() if not self.obstacle(name))

    @property
    def on_cpu(self) -> bool:
        return self.device.platform == "cpu"

    def by_rules_alone(self) -> "Kernels":
        """The same choice, for work that only this host does, with nothing timed."""
        return Kernels(f"{self.choice},{RULES}", self.device)

    def pick(self, trial: Trial, dtype: DTypeLike, problem: Any = None, workload: Workload | None = None) -> Any:
        """The kernel for a trial's operation, with its default settings.

        It is that of the first backend in `_order` that has one for the problem. One that cannot run is an error if the
        user named its backend. Otherwise the next runs, with a warning.
        """
        exceptions = self._choice.by_operation
        exception = exceptions.get(workload.name if workload else "", exceptions.get(trial.operation))
        for name in self._order(trial.operation, problem, exception, workload):
            if kernel_class(trial.operation, name).suits(problem, self.target):
                if not (fault := self.fault(name, trial, dtype, problem)):
                    break
                if name == (exception or self._choice.backend):
                    raise self._refusal(fault)
                _warn_once(f"A {name} kernel is left out, which costs speed: {fault}.")
        kernel = kernel_class(trial.operation, name).default(problem, self.target)
        # An interpreter runs one program at a time, so few cost it no more, and their outer loops then get to turn.
        return kernel.with_few_programs() if self.target.interpret else kernel

    def _order(self, operation: str, problem: Any, exception: str | None, workload: Workload | None) -> Iterator[str]:
        """The backends to try, of which the last is the reference: by their times, or else by the rules."""
        if workload and self._choice.measures and not exception and self.device in jax.local_devices():
            names = dict.fromkeys([*self._by_rules(operation, workload.problem, None), *backends_of(operation)])
            candidates = [name for name in names if self.can_run(operation, name, workload.problem)]
            if len(candidates) > 1:
                choice = ranking.choose(workload, candidates, self.target, self.spans_hosts)
                if fault := choice.faults.get(candidates[0]):
                    _warn_once(f"A {candidates[0]} kernel is left out, which costs speed: in {choice.name}, {fault}.")
                if choice.seconds:
                    yield from [*choice.ranking, REFERENCE]
        yield from self._by_rules(operation, problem, exception)

    def _by_rules(self, operation: str, problem: Any, exception: str | None) -> Iterator[str]:
        """The wanted backend and its bases, without those that cannot run or are thought slower than the next."""
        for name in self._chain(exception):
            if name not in backends_of(operation):
                continue
            if obstacle := self.obstacle(name):
                if BACKENDS[name].imitates or not self.target.interpret:  # Or it was never to be had.
                    _warn_once(f"The {name} kernels are left out, which costs speed: {obstacle}.")
            elif name == exception or kernel_class(operation, name).is_likely_faster(problem):
                yield name

    def can_run(self, operation: str, name: str, problem: Any) -> bool:
        """Whether a backend has a kernel for a problem, and all that it needs."""
        if self.obstacle(name):
            return False
        kind = kernel_class(operation, name)
        return kind.suits(problem, self.target) and not kind.obstacle(problem)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        """An array that may hold anything."""
        return (BACKENDS[self.backend].empty or jax.lax.empty)(shape, dtype)

    def obstacle(self, name: str) -> str | None:
        """Why none of a backend's kernels can run, or None."""
        backend = BACKENDS[name]
        if self.target.interpret and backend.on_trial and not backend.imitates:
            return "they have no interpreter"
        modules = backend.imports[:1] if self.target.interpret else backend.imports
        return backend.obstacle(self.target) or next(filter(None, map(_import_fault, modules)), None)

    def fault(self, name: str, trial: Trial, dtype: DTypeLike, problem: Any = None) -> str | None:
        """Why a backend's kernel may not be used for a problem, or None. It is tried with that problem's settings."""
        if obstacle := self.obstacle(name) or kernel_class(trial.operation, name).obstacle(problem):
            return obstacle
        if self.target.interpret or not BACKENDS[name].on_trial:
            return None
        kernel = kernel_class(trial.operation, name).default(problem, self.target)
        return find_fault(trial, kernel, dtype, self.spans_hosts)

    def rivals(self, trial: Trial, dtype: DTypeLike, problem: Any) -> list[str]:
        """The backends among whose tiles the autotuner may choose."""
        if self.target.interpret or self._choice.by_operation.get(trial.operation, self._choice.backend) != AUTO:
            return [self.pick(trial, dtype, problem).backend]
        usable = (name for name in backends_of(trial.operation) if self.can_run(trial.operation, name, problem))
        return [name for name in usable if not self.fault(name, trial, dtype, problem)]

    def on_trial(self) -> Iterator[tuple[Trial, Kernel]]:
        """Every operation's typical trials, each with every kernel that would have to pass it here."""
        for operation, names in OPERATIONS.items():
            for trial in pkgutil.resolve_name(f"moe_jax.kernels.{operation}:TRIALS").values():
                for name in names:
                    if BACKENDS[name].on_trial and self.can_run(operation, name, trial.problem):
                        yield trial, trial.kernel(name, self.target)

    def _named(self) -> list[str]:
        """The backends that must be able to run. To interpret is to ask for the default one."""
        first = self._choice.backend
        if first == AUTO and self.target.interpret:
            first = table.default_backend(self.target)
        return [name for name in (first, *self._choice.by_operation.values()) if name != AUTO]

    def _chain(self, first: str | None = None) -> Iterator[str]:
        """A backend, by default the one that was chosen, then its base, and so on down to the reference."""
        name: str | None = first or self._choice.backend
        if name == AUTO:
            name = table.default_backend(self.target)
        while name:
            yield name
            name = BACKENDS[name].base

    def _refusal(self, reason: str) -> MoEJaxError:
        return MoEJaxError(f"kernels={self.choice!r} cannot run: {reason}. Use {AUTO!r} or {REFERENCE!r}.")


@functools.cache
def _import_fault(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # A package that does not fit the installed JAX can raise anything.
        return f"they need what this package's CUDA extras or `triton` extra install, and got {summary(error)}"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
