"""The table of kernels: the backends, what each needs, and which operations each implements.

To add a backend, write a `Kernel` for an operation, and give it a row here. The first-use trial, the autotuner, the
commands and the shared tests all read these rows.
"""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax

from moe_jax.kernels import devices, native
from moe_jax.kernels.devices import Target


class Backend(NamedTuple):
    """A set of kernels that are written in one language.

    Attributes:
        obstacle: Why it cannot run on a target, or None.
        base: The backend that is tried next, for whatever this one leaves out or cannot run.
        imports: The optional packages that it needs. Only the first is needed to interpret it.
        imitates: If it has an interpreter, the compute capability that it is interpreted for.
        on_trial: Whether its kernels are compared with the reference on the user's device before they are used.
        detail: What to say of it after its name.
        empty: Its own `lax.empty`, if it has one.
        any_derivative: Whether the layer avoids all that has only a first reverse-mode gradient: sorting tokens by
            expert or by rank.
    """

    obstacle: Callable[[Target], str | None]
    base: str | None = "xla"
    imports: tuple[str, ...] = ()
    imitates: float | None = None
    on_trial: bool = False
    detail: Callable[[], str] = str
    empty: Callable[..., jax.Array] | None = None
    any_derivative: bool = False


BACKENDS = {
    "xla": Backend(devices.anywhere, base=None),
    "native": Backend(native.obstacle, detail=lambda: native.paths()[0], empty=native.empty),
    "triton": Backend(
        devices.needs_ampere, imports=("triton", "moe_jax.kernels.triton_compiler"), imitates=8, on_trial=True
    ),
    "tokamax": Backend(
        devices.needs_hopper_or_later,
        base="triton",
        imports=("tokamax", "moe_jax.kernels.tokamax_internals"),
        on_trial=True,
    ),
    "mosaic": Backend(devices.needs_hopper, base="tokamax", imitates=9, on_trial=True),
    "cudnn": Backend(devices.needs_ampere_at_hand, base="triton", on_trial=True),
    "unsorted": Backend(devices.anywhere, any_derivative=True),
}
REFERENCE = "xla"
DEFAULT_ON_PLATFORM = {"cpu": "native", "gpu": "triton"}
DEFAULT_ON_GENERATION = {9: "mosaic", 10: "tokamax"}  # Hopper and Blackwell, by their major compute capability.
SUCCESSORS = {"pallas": "triton"}  # Of backends that are gone, for the error's sake.

# Each operation's backends, besides the reference. Backend `b` is class `B` in the file `b.py` of the operation's
# folder, which is imported only when it is needed.
OPERATIONS = {
    "router": ("native", "triton"),
    "permute": ("native", "triton"),
    "grouped_matmul": ("native", "triton", "tokamax", "mosaic"),
    "low_rank": ("triton",),
    "linear": ("native", "triton", "mosaic"),
    "split": ("triton",),
    "add_norm": ("native", "mosaic"),
    "latent_projection": ("triton",),
    "cache_write": ("native", "triton"),
    "paged_attention": ("native", "triton", "mosaic"),
    "flash_attention": ("native", "triton", "tokamax", "mosaic", "cudnn"),
    "gated_delta": ("native", "triton"),
    "sinkhorn": ("triton",),
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One backend's way of running one operation on a target. Its other fields are its tuning record.

    A `problem` is the operation's description of a call's sizes and types, or None if it needs none.
    """

    backend: ClassVar[str] = REFERENCE
    target: Target = dataclasses.field(default=Target(), kw_only=True, repr=False)

    @classmethod
    def obstacle(cls, problem: Any) -> str | None:
        """Why it cannot run this problem, or None."""
        return None

    @classmethod
    def suits(cls, problem: Any, target: Target) -> bool:
        """False for a problem that it leaves to its backend's base."""
        return True

    @classmethod
    def is_likely_faster(cls, problem: Any) -> bool:
        """A rule of thumb: False where its base is thought faster. A measurement overrules it."""
        return True

    @classmethod
    def default(cls, problem: Any, target: Target) -> Self:
        """The settings to use until some are tuned."""
        return cls(target=target)

    @property
    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}

    def variants(self) -> list[Self]:
        """One for each separate body of code that it can run on this machine."""
        return [self]

    def with_few_programs(self) -> Self:
        """The same code in so few programs that even a small problem takes each through its outer loop again."""
        return self


def backends_of(operation: str) -> tuple[str, ...]:
    return REFERENCE, *OPERATIONS[operation]


def kernel_class(operation: str, backend: str) -> Any:
    module = operation if backend == REFERENCE else f"{operation}.{backend}"
    return pkgutil.resolve_name(f"moe_jax.kernels.{module}:{backend.title()}")


def default_backend(target: Target) -> str:
    on_platform = DEFAULT_ON_PLATFORM.get("gpu" if target.interpret else target.device.platform, REFERENCE)
    return DEFAULT_ON_GENERATION.get(int(target.capability), on_platform)
