"""Finding devices, and simulating them on a CPU."""

import os

import jax

from moe_jax.errors import MoEJaxError, check_count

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
