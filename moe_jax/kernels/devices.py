"""What the kernels need to know of a device. A `needs_` function says why a target will not do, or returns None."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax

# A GPU with fewer programs than this to run leaves cores idle: an H100 has 132, and each can hold two.
PROGRAMS_TO_FILL_A_GPU = 256


class Target(NamedTuple):
    """What a kernel is made for.

    Attributes:
        capability: An NVIDIA GPU's compute capability, and 0 for any other device.
        interpret: Whether GPU kernels run in their interpreters. `capability` is then that of the GPU imitated.
    """

    device: Any = None
    capability: float = 0
    interpret: bool = False

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        text = str(getattr(device, "compute_capability", ""))  # AMD GPUs report a name such as gfx942 here.
        return cls(device, float(text) if device.platform == "gpu" and text.replace(".", "").isdigit() else 0)

    @property
    def is_cpu(self) -> bool:
        return self.device is not None and self.device.platform == "cpu"

    @property
    def is_hopper(self) -> bool:
        return self.capability == 9

    @property
    def cores(self) -> int:
        """A GPU's streaming multiprocessors. An interpreter imitates an H100's."""
        return getattr(self.device, "core_count", 132)

    @property
    def mosaic_interpreter(self) -> Any:
        """The `interpret` argument of a Mosaic kernel."""
        from jax.experimental.pallas import mosaic_gpu  # It takes a second to import, and a CPU seldom needs it.

        return mosaic_gpu.InterpretGPUParams(detect_races=True) if self.interpret else None


@functools.cache
def cpu_has(feature: str) -> bool:
    """Whether Linux lists a feature of this name, or with this in its name. Only speed depends on the answer."""
    info = Path("/proc/cpuinfo")
    return info.exists() and feature in info.read_text()


def anywhere(target: Target) -> None:
    return None


def needs_ampere(target: Target) -> str | None:
    return None if target.capability >= 8 else _wrong_device("8.0 or later", target)


def needs_ampere_at_hand(target: Target) -> str | None:
    """For cuDNN, which asks the GPU itself when it compiles."""
    absent = None if target.device in jax.devices() else "they cannot be compiled for a GPU that is not there"
    return needs_ampere(target) or absent


def needs_hopper(target: Target) -> str | None:
    if target.is_hopper and target.interpret and jax.__version_info__ < (0, 12):
        return f"Mosaic's interpreter can run them from JAX 0.12 on, and this is {jax.__version__}"
    return None if target.is_hopper else _wrong_device("9.0", target)


def needs_hopper_or_later(target: Target) -> str | None:
    return None if target.capability >= 9 else _wrong_device("9.0 or later", target)


def _wrong_device(needed: str, target: Target) -> str:
    return (
        f"the kernels need an NVIDIA GPU of compute capability {needed}, and the device is {target.device.device_kind} "
        "(on a CPU, 'interpret' runs the Triton kernels slowly, and 'mosaic,interpret' Hopper's)"
    )
