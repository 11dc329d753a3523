"""What the kernels need to know of a device. A `needs_` function says why a device will not do, or returns None."""

import functools
import importlib.util
from pathlib import Path

import jax

# A GPU with fewer programs than this to run leaves cores idle: an H100 has 132, and each can hold two.
PROGRAMS_TO_FILL_A_GPU = 256


def capability(device: jax.Device) -> float:
    """An NVIDIA GPU's compute capability, and 0 for any other device."""
    text = str(getattr(device, "compute_capability", ""))  # AMD GPUs report a name such as gfx942 here.
    return float(text) if device.platform == "gpu" and text.replace(".", "").isdigit() else 0


def is_hopper(device: jax.Device) -> bool:
    return capability(device) == 9


@functools.cache
def cpu_has(feature: str) -> bool:
    """Whether Linux lists a feature of this name, or with this in its name. Only speed depends on the answer."""
    info = Path("/proc/cpuinfo")
    return info.exists() and feature in info.read_text()


def anywhere(device: jax.Device) -> None:
    return None


def needs_ampere(device: jax.Device) -> str | None:
    return None if capability(device) >= 8 else _wrong_device("8.0 or later", device)


def needs_hopper(device: jax.Device) -> str | None:
    return None if is_hopper(device) else _wrong_device("9.0", device)


def needs_tokamax(device: jax.Device) -> str | None:
    if capability(device) < 9:
        return _wrong_device("9.0 or later", device)
    return None if importlib.util.find_spec("tokamax") else "it needs tokamax, which this package's CUDA extras install"


def needs_jax_triton(device: jax.Device) -> str | None:
    if obstacle := needs_ampere(device):
        return obstacle
    if jax.__version_info__ >= (0, 12) or not importlib.util.find_spec("jax_triton"):
        return "it needs this package's triton extra, which installs jax-triton and a JAX older than 0.12"
    return None


def _wrong_device(needed: str, device: jax.Device) -> str:
    return (
        f"the kernels need an NVIDIA GPU of compute capability {needed}, and the device is {device.device_kind} "
        "(on a CPU, 'interpret' runs the Pallas kernels slowly)"
    )
