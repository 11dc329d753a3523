"""`Layout`: the degrees of data, fully sharded, expert and tensor parallelism (DP, FSDP, EP, TP), and their mesh."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from moe_jax.errors import MoEJaxError, check_choice, check_count, suggest

# Slowest to fastest, so that `tp`, which talks the most, joins neighbouring devices.
ROLES = ("dp", "fsdp", "ep", "tp")
_FIELDS = (*ROLES, "attention_dp", "ranks_per_machine")

_NAME = re.compile(
    r"(?:dp(?P<dp>\d{1,18})-)?(?:fsdp(?P<fsdp>\d{1,18})-)?(?:(?P<attention>[dt])(?=[te])(?:tp(?P<tp>\d{1,18}))?(?:ep(?P<ep>\d{1,18}))?-)?"
)

type AxisNames = str | Sequence[str] | None


class _Binding(NamedTuple):
    """A user's own mesh, and which of its axes play each role."""

    mesh: Mesh
    axes: tuple[tuple[str, ...], ...]  # The mesh axes of each role, in the order of ROLES.


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a model is spread over `dp * fsdp * ep * tp` devices. `Layout()` is one device and makes no mesh.

    Attributes:
        dp: Data parallelism: replicas of the whole model, each with its own tokens.
        fsdp: Fully sharded data parallelism: as `dp`, but the weights are split too, and gathered for each use.
        ep: Expert parallelism: ranks that each hold some of the experts.
        tp: Tensor parallelism: ranks that each hold a slice of every expert's width.
        attention_dp: If true, every device has its own tokens and all attention heads. If false, the `ep * tp`
            devices of a replica share their tokens and split the heads.
        ranks_per_machine: How many devices, in the mesh's order, share an NVLink domain. By default the devices say.
            Give it to simulate machines on a CPU.
    """

    dp: int = 1
    fsdp: int = 1
    ep: int = 1
    tp: int = 1
    attention_dp: bool = True
    ranks_per_machine: int | None = None
    _binding: _Binding | None = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for role in ROLES:
            check_count(f"Layout's {role}", getattr(self, role))
        if not isinstance(self.attention_dp, bool):
            raise MoEJaxError(f"Layout's attention_dp must be True or False, not {self.attention_dp!r}.")
        if self.ranks_per_machine is not None:
            check_count("Layout's ranks_per_machine", self.ranks_per_machine)

    @classmethod
    def parse(cls, name: str) -> Self:
        """Read a name such as `dep8`, `tep8`, `dtp8`, `ttp8`, `dtp2ep4`, `ttp2ep4`, `dp2-dep4` or `single`.

        The first letter says whether attention is data-parallel or tensor-parallel; the rest sizes the experts' axes.
        """
        text = str(name).strip().lower()
        if text == "single":
            return cls()
        if not (match := _NAME.fullmatch(text + "-")):
            raise MoEJaxError(
                f"Unknown layout {name!r}. Write one like dep8, tep8, dtp8, ttp8, dtp2ep4, ttp2ep4, dp2-dep4 or single."
            )
        dp, fsdp, ep, tp = (int(match[role] or 1) for role in ROLES)
        return cls(dp, fsdp, ep, tp, attention_dp=match["attention"] != "t")

    @classmethod
    def from_mesh(
        cls,
        mesh: Mesh,
        *,
        dp: AxisNames = None,
        fsdp: AxisNames = None,
        ep: AxisNames = None,
        tp: AxisNames = None,
        attention_dp: bool = True,
        ranks_per_machine: int | None = None,
    ) -> Self:
        """Give roles to the axes of your own mesh, Auto or Explicit. Axes with no role hold copies."""
        if not isinstance(mesh, Mesh):
            raise MoEJaxError(f"from_mesh needs a jax.sharding.Mesh with devices, not a {type(mesh).__name__}.")
        axes = tuple((names,) if isinstance(names, str) else tuple(names or ()) for names in (dp, fsdp, ep, tp))
        used = [name for names in axes for name in names]
        for name in used:
            if name not in mesh.axis_names:
                raise MoEJaxError(f"The mesh has no axis {name!r}. {suggest(name, mesh.axis_names)}")
            if used.count(name) > 1:
                raise MoEJaxError(f"Mesh axis {name!r} is given two roles. Give each axis at most one.")
        sizes = {role: math.prod(mesh.shape[name] for name in names) for role, names in zip(ROLES, axes, strict=True)}
        layout = cls(**sizes, attention_dp=attention_dp, ranks_per_machine=ranks_per_machine)
        object.__setattr__(layout, "_binding", _Binding(mesh, axes))
        return layout

    @property
    def num_devices(self) -> int:
        return self.dp * self.fsdp * self.ep * self.tp

    @property
    def mesh(self) -> Mesh | None:
        """The caller's mesh, or one with Auto axes `dp`, `fsdp`, `ep` and `tp` over the first devices."""
        if self._binding:
            return self._binding.mesh
        return _own_mesh(self, first_devices(self.num_devices, f"Layout {self}")) if self.num_devices > 1 else None

    def __str__(self) -> str:
        parts = [f"{role}{size}" for role in ("dp", "fsdp") if (size := getattr(self, role)) > 1]
        if experts := "".join(f"{role}{size}" for role in ("tp", "ep") if (size := getattr(self, role)) > 1):
            parts.append(("d" if self.attention_dp else "t") + experts)
        return "-".join(parts) or "single"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It is immutable, and devices cannot be copied.


def _own_mesh(layout: Layout, devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices).reshape([getattr(layout, role) for role in ROLES]), ROLES)


def on_devices(layout: Layout, devices: Sequence[jax.Device]) -> Layout:
    """The same layout over the given devices."""
    return Layout.from_mesh(
        _own_mesh(layout, devices),
        **{role: role for role in ROLES},
        attention_dp=layout.attention_dp,
        ranks_per_machine=layout.ranks_per_machine,
    )


def mesh_shape(layout: Layout) -> dict[str, int]:
    """The size of each axis of the layout's mesh. It needs no devices."""
    return dict(layout._binding.mesh.shape) if layout._binding else {role: getattr(layout, role) for role in ROLES}


def role_axes(layout: Layout, role: str) -> tuple[str, ...]:
    """The mesh axes that play a role. A role of size one has none, so it costs no collective."""
    if getattr(layout, role) == 1:
        return ()
    return layout._binding.axes[ROLES.index(role)] if layout._binding else (role,)


def as_layout(layout: Layout | str | Mapping[str, Any] | None) -> Layout:
    """A layout from its name, or from its fields as a YAML file gives them."""
    if isinstance(layout, Layout):
        return layout
    if isinstance(layout, Mapping):
        for name in layout:
            check_choice("layout field", name, _FIELDS)
        return Layout(**layout)
    return Layout() if layout is None else Layout.parse(layout)


def as_option(layout: Layout) -> str | dict[str, Any]:
    """What `as_layout` reads back: the name, or the fields if the name would leave out the machines."""
    if layout.ranks_per_machine is None:
        return str(layout)
    return {name: getattr(layout, name) for name in _FIELDS}


MAX_SIMULATED_DEVICES = 256  # Each has threads of its own.

# Simulated devices share a few cores, so one can reach a collective minutes after another. XLA would abort at 60 s.
_PATIENCE = {
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 600,
    "xla_cpu_collective_call_terminate_timeout_seconds": 3600,
}


def reserve_cpu_devices(count: int) -> bool:
    """Ask that the CPU, should JAX end up on it, appear as `count` devices. False if JAX has already started."""
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        return False
    flags = os.environ.get("XLA_FLAGS", "")
    added = [f"--{name}={value}" for name, value in _PATIENCE.items() if name not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()
    return True


def simulate_devices(count: int) -> None:
    """Run JAX on `count` simulated CPU devices. Call it before anything else uses JAX."""
    check_count("The device count", count)
    if count > MAX_SIMULATED_DEVICES:
        raise MoEJaxError(f"At most {MAX_SIMULATED_DEVICES} devices can be simulated, not {count}.")
    if reserve_cpu_devices(count):
        jax.config.update("jax_platforms", "cpu")
    if jax.default_backend() != "cpu" or jax.device_count() < count:
        raise MoEJaxError(
            f"JAX has already started with {jax.device_count()} {jax.default_backend()} device(s). Call "
            f"moe_jax.simulate_devices({count}) before anything else uses JAX; in a notebook, restart the kernel first."
        )


def first_devices(count: int, purpose: str) -> list[jax.Device]:
    devices = jax.devices()
    if len(devices) < count:
        raise MoEJaxError(
            f"{purpose} needs {count} devices, but JAX has {len(devices)} ({jax.default_backend()}). Choose a smaller "
            f"layout, or call moe_jax.simulate_devices({count}) before anything else uses JAX."
        )
    if devices[count - 1].process_index < devices[-1].process_index:
        raise MoEJaxError(f"{purpose} leaves a process with no device. Choose one for all {len(devices)} devices.")
    return devices[:count]
