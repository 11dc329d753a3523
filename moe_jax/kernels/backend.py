"""Which implementation of a kernel runs."""

import dataclasses
import functools
import logging
from typing import Literal

import jax
from jax.typing import DTypeLike

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.trust import Trial, find_fault

logger = logging.getLogger(__name__)

type Backend = Literal["xla", "pallas", "interpret"]
CHOICES = ("auto", "xla", "pallas", "interpret")


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The user's choice of kernels, and the device that they will run on."""

    choice: str
    device: jax.Device

    def __post_init__(self) -> None:
        if self.choice == "pallas" and (obstacle := _obstacle(self.device)):
            raise MoEJaxError(
                f"kernels='pallas' cannot run: {obstacle}. Use 'auto' or 'xla', or 'interpret' to run the same "
                "kernels slowly on a CPU."
            )

    @property
    def on_cpu(self) -> bool:
        return self.device.platform == "cpu"

    def backend(self, trial: Trial, dtype: DTypeLike) -> Backend:
        """The backend for one kernel. A GPU kernel has to pass its trial first."""
        if self.choice == "interpret":
            return "interpret"
        if self.choice == "xla":
            return "xla"
        obstacle = _obstacle(self.device)
        reason = obstacle or find_fault(trial, dtype, self.device)
        if not reason:
            return "pallas"
        if self.choice == "pallas":
            raise MoEJaxError(f"kernels='pallas' cannot run: {reason}. Use 'auto' or 'xla'.")
        expected = obstacle and self.on_cpu
        _log_once(logging.INFO if expected else logging.WARNING, f"Using xla in place of Pallas: {reason}.")
        return "xla"


def _obstacle(device: jax.Device) -> str | None:
    capability = str(getattr(device, "compute_capability", ""))
    # AMD GPUs report a name such as gfx942 here.
    if device.platform == "gpu" and capability.replace(".", "").isdigit() and float(capability) >= 8:
        return None
    return f"the kernels need an NVIDIA GPU of compute capability 8.0 or later, and the device is {device.device_kind}"


@functools.cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)
