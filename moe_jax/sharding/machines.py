"""Which ranks share a machine. A machine is an NVLink domain: usually 8 GPUs, but a GB200 rack is one of 72."""

import functools
import math

import jax
import numpy as np

from moe_jax.errors import MoEJaxError
from moe_jax.sharding.layout import Layout, mesh_shape


def machine_of(device: jax.Device) -> int:
    """The number of a device's machine: a GPU's NVLink domain, which XLA calls its slice, or a CPU's process."""
    return getattr(device, "slice_index", device.process_index)


def machines_along(layout: Layout, axes: tuple[str, ...]) -> np.ndarray:
    """`[groups, ranks]`: the machine of every rank, in each group of devices that a collective over `axes` joins."""
    shape = mesh_shape(layout)
    if layout.ranks_per_machine is not None:
        machines = np.arange(math.prod(shape.values())) // layout.ranks_per_machine
    else:
        machines = np.array([0] if layout.mesh is None else [machine_of(device) for device in layout.mesh.devices.flat])
    positions = [list(shape).index(axis) for axis in axes]
    machines = np.moveaxis(machines.reshape(list(shape.values())), positions, range(-len(axes), 0))
    return machines.reshape(-1, math.prod(shape[axis] for axis in axes))


@functools.cache
def ranks_per_machine(layout: Layout, axes: tuple[str, ...]) -> int:
    """The largest `n` for which the ranks along `axes`, cut into runs of `n`, have each run on one machine."""
    machines = machines_along(layout, axes)
    _, last_of_a_run = np.nonzero(machines[:, :-1] != machines[:, 1:])
    return math.gcd(machines.shape[1], *(last_of_a_run + 1).tolist())


def check_machines(layout: Layout) -> None:
    """Refuse a `ranks_per_machine` that puts networked GPUs on one machine."""
    if layout.ranks_per_machine is None or layout.mesh is None:
        return
    devices = list(layout.mesh.devices.flat)
    for rank, device in enumerate(devices):
        first = rank - rank % layout.ranks_per_machine
        if device.platform == "gpu" and machine_of(device) != machine_of(devices[first]):
            raise MoEJaxError(
                f"ranks_per_machine is {layout.ranks_per_machine}, but the GPUs of ranks {first} and {rank} do not "
                "share an NVLink domain. Leave it out, and it is read from the devices."
            )
