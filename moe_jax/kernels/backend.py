"""Which implementation of a kernel runs."""

import dataclasses
import functools
import importlib.util
import logging
from pathlib import Path
from typing import Literal

import jax
from jax.typing import DTypeLike

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.trust import Trial, find_fault

logger = logging.getLogger(__name__)

type Backend = Literal["xla", "pallas", "mosaic", "triton", "interpret"]
CHOICES = ("auto", "xla", "pallas", "mosaic", "triton", "interpret")
_GPU_BACKENDS: tuple[Backend, ...] = ("pallas", "mosaic", "triton")

# A GPU with fewer programs than this to run leaves cores idle: an H100 has 132, and each can hold two.
PROGRAMS_TO_FILL_A_GPU = 256


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The user's choice of kernels, and the device that they will run on.

    `mosaic` has only a grouped matmul and `triton` only a router. Their other kernels are those of `pallas`.
    """

    choice: str
    device: jax.Device

    def __post_init__(self) -> None:
        if self.choice in _GPU_BACKENDS and (obstacle := _obstacle(self.choice, self.device)):
            raise MoEJaxError(
                f"kernels={self.choice!r} cannot run: {obstacle}. Use 'auto' or 'xla', or 'interpret' to run the "
                "Pallas kernels slowly on a CPU."
            )

    @property
    def on_cpu(self) -> bool:
        return self.device.platform == "cpu"

    @property
    def on_hopper(self) -> bool:
        return _capability(self.device) == 9

    def fault(self, backend: Backend, trial: Trial, dtype: DTypeLike) -> str | None:
        """Why a GPU backend may not be used, or None."""
        return _obstacle(backend, self.device) or find_fault(trial, backend, dtype, self.device)

    def backend(self, trial: Trial, dtype: DTypeLike, special: Backend | None = None) -> Backend:
        """The backend for one kernel, which also exists in `special`. A GPU kernel has to pass its trial first."""
        if self.choice == "interpret":
            return "interpret"
        if self.choice == "xla":
            return "xla"
        wanted: Backend = special if special is not None and self.choice == special else "pallas"
        if not (reason := self.fault(wanted, trial, dtype)):
            return wanted
        if self.choice != "auto":
            raise MoEJaxError(f"kernels={self.choice!r} cannot run: {reason}. Use 'auto' or 'xla'.")
        expected = self.on_cpu and _obstacle(wanted, self.device)
        _log_once(logging.INFO if expected else logging.WARNING, f"Using xla in place of Pallas: {reason}.")
        return "xla"


def _capability(device: jax.Device) -> float:
    text = str(getattr(device, "compute_capability", ""))  # AMD GPUs report a name such as gfx942 here.
    return float(text) if device.platform == "gpu" and text.replace(".", "").isdigit() else 0


def _obstacle(backend: str, device: jax.Device) -> str | None:
    capability = _capability(device)
    if capability < 8 or (backend == "mosaic" and capability != 9):
        needed = "9.0" if backend == "mosaic" else "8.0 or later"
        return f"the kernels need an NVIDIA GPU of compute capability {needed}, and the device is {device.device_kind}"
    if backend == "triton" and (jax.__version_info__ >= (0, 12) or not importlib.util.find_spec("jax_triton")):
        return "it needs this package's triton extra, which installs jax-triton and a JAX older than 0.12"
    return None


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether Linux lists bfloat16 instructions for this CPU. Only speed depends on the answer."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "bf16" in info.read_text()
