"""The only table of partition specs: which roles split each kind of dimension, and the helpers that apply it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from moe_jax.errors import MoEJaxError, divisors
from moe_jax.sharding.layout import Layout, mesh_shape, role_axes

type Dim = Literal[
    "tokens",
    "senders",
    "experts",
    "expert_width",
    "replica",
    "dense",
    "stored",
    "scattered",
    "scattered_expert",
    "devices",
]
type Dims = tuple[Dim | None, ...]

# For each dimension, the roles that split it: (with attention DP, without).
_SPLIT_OVER: dict[Dim, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "tokens": (("dp", "fsdp", "ep", "tp"), ("dp", "fsdp")),  # Also sequences and cache pages.
    "senders": (("ep", "tp"), ()),  # The ranks of one replica that hold different tokens.
    "experts": (("ep",), ("ep",)),
    "expert_width": (("tp",), ("tp",)),
    "replica": (("ep", "tp"), ("ep", "tp")),  # All the ranks that hold one copy of the experts.
    "dense": ((), ("ep", "tp")),  # Attention heads, the vocabulary, and the width of dense MLPs.
    "stored": (("fsdp",), ("fsdp",)),  # A weight's hidden dimension: split at rest, whole in use.
    # In training, `stored` may be split further, over all the ranks that would otherwise each hold a copy.
    "scattered": (("dp", "fsdp", "ep", "tp"), ("dp", "fsdp")),
    "scattered_expert": (("dp", "fsdp"), ("dp", "fsdp")),
    "devices": (("dp", "fsdp", "ep", "tp"), ("dp", "fsdp", "ep", "tp")),  # Each device has its own expert cache.
}
_WHOLE_IN_USE = ("stored", "scattered", "scattered_expert")


@dataclasses.dataclass(frozen=True)
class Partition:
    """The mesh axes, specs and `shard_map` helpers of a layout, by kind of dimension. On one device, all are no-ops."""

    layout: Layout

    def _roles(self, dim: Dim) -> tuple[str, ...]:
        return _SPLIT_OVER[dim][not self.layout.attention_dp]

    def axes(self, dim: Dim) -> tuple[str, ...]:
        return tuple(axis for role in self._roles(dim) for axis in role_axes(self.layout, role))

    def size(self, dim: Dim) -> int:
        return math.prod(getattr(self.layout, role) for role in self._roles(dim))

    def ranks_per_machine(self, dim: Dim) -> int:
        """Of the ranks that split `dim`, each run of this many is on one machine. It divides `size(dim)`."""
        if self.size(dim) == 1:
            return 1
        machines = _machines_along(self.layout, self.axes(dim))
        _, last_of_a_run = np.nonzero(machines[:, :-1] != machines[:, 1:])
        return math.gcd(self.size(dim), *(last_of_a_run + 1).tolist())

    def spec(self, *dims: Dim | None) -> PartitionSpec:
        return PartitionSpec(*((self.axes(dim) or None) if dim else None for dim in dims))

    def spec_in_use(self, dims: Dims) -> PartitionSpec:
        """A weight's spec while it is computed with."""
        return self.spec(*(None if dim in _WHOLE_IN_USE else dim for dim in dims))

    def sharding(self, *dims: Dim | None) -> NamedSharding | None:
        mesh = self.layout.mesh
        return None if mesh is None else NamedSharding(mesh, self.spec(*dims))

    @property
    def local_devices(self) -> Sequence[jax.Device]:
        """This process's share of the layout's devices."""
        mesh = self.layout.mesh
        return [self.device] if mesh is None else mesh.local_devices

    @property
    def device(self) -> jax.Device:
        """A device that stands for the whole mesh: one of this process's, unless the program is for absent devices."""
        mesh, local = self.layout.mesh, jax.local_devices()
        if mesh is not None:
            return next((device for device in mesh.devices.flat if device in local), mesh.devices.flat[0])
        chosen = jax.config.jax_default_device
        return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen or local[0]

    @property
    def spans_hosts(self) -> bool:
        mesh = self.layout.mesh
        return mesh is not None and jax.process_count() > 1 and mesh.is_multi_process

    def check_divides(self, dim: Dim, size: int, what: str) -> None:
        if size % self.size(dim):
            roles = " x ".join(role for role in self._roles(dim) if getattr(self.layout, role) > 1)
            raise MoEJaxError(
                f"Layout {self.layout} cannot split {what} = {size} over {roles} = {self.size(dim)} ranks. "
                f"Choose {roles} from: {divisors(size)}."
            )

    def rank(self, dim: Dim) -> jax.Array:
        """Which share of `dim` this device holds. For use under `per_rank`."""
        return jax.lax.axis_index(axes) if (axes := self.axes(dim)) else jnp.int32(0)

    def send(self, x: jax.Array, dim: Dim, source: int, target: int) -> jax.Array:
        """One rank's `x` on another, and zeros on the rest. For use under `per_rank`."""
        shape, axes = mesh_shape(self.layout), self.axes(dim)
        in_mesh_order = [axis for axis in shape if axis in axes]  # `ppermute` takes no other.
        places = np.arange(self.size(dim)).reshape([shape[axis] for axis in in_mesh_order])
        places = places.transpose([in_mesh_order.index(axis) for axis in axes]).ravel()
        return jax.lax.ppermute(x, tuple(in_mesh_order), [(int(places[source]), int(places[target]))])

    def pad_tokens(self, x: jax.Array, fill: int = 0) -> jax.Array:
        """Lengthen the first axis until every token-holding rank gets the same number of rows, at least one."""
        extra = -len(x) % self.size("tokens") if len(x) else self.size("tokens")
        return jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1), constant_values=fill) if extra else x

    def constrain(self, x: jax.Array, *dims: Dim | None) -> jax.Array:
        """Pin the sharding of `x`. For use under `automatic`."""
        mesh = self._mesh_to_split()
        return x if mesh is None else jax.lax.with_sharding_constraint(x, NamedSharding(mesh, self.spec(*dims)))

    def typed(self, x: jax.Array, *dims: Dim | None) -> jax.Array:
        """`x`, with its sharding in its type on an Explicit mesh. Under a trace, `out_shardings` does not set that."""
        mesh = self._mesh_in_context() if isinstance(x, jax.core.Tracer) else None
        if mesh is None or not jax.sharding.get_abstract_mesh().explicit_axes:
            return x
        return jax.sharding.reshard(x, _restricted(self.spec(*dims), mesh.explicit_axes))

    def per_rank(self, fn: Callable[..., Any], in_specs: PyTree, out_specs: PyTree) -> Callable[..., Any]:
        """`fn` under `shard_map`, so that each rank runs it on its own shards. For use under `automatic`.

        Under another `per_rank` the arrays are a rank's shards already, so `fn` is called as it is.
        """
        mesh = self._mesh_to_split()
        if mesh is None:
            return fn
        # GPU kernels cannot be interpreted with the varying-axes check on.
        return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def automatic(self, fn: Callable[..., Any], out_specs: PyTree) -> Callable[..., Any]:
        """`fn`, traced with every mesh axis Auto, whatever the caller's are. For use under `jit`.

        Over Explicit axes, the results take `out_specs`.
        """

        def run(*args: Any) -> Any:
            mesh = self._callers_mesh(args)
            if not mesh.explicit_axes:
                return fn(*args)
            specs = jax.tree.map(lambda spec: _restricted(spec, mesh.explicit_axes), out_specs)
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=specs)(*args)

        return run

    def _callers_mesh(self, args: PyTree) -> AbstractMesh:
        if (mesh := self._mesh_in_context()) is not None:
            return mesh.abstract_mesh
        context = jax.sharding.get_abstract_mesh()
        typed = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
        return next((mesh for mesh in typed if mesh.explicit_axes), context) if context.empty else context

    def _mesh_to_split(self) -> Mesh | None:
        """None on one device, and under `per_rank`."""
        mesh = self._mesh_in_context()
        return None if mesh is None or set(mesh.axis_types) == {jax.sharding.AxisType.Manual} else mesh

    def _mesh_in_context(self) -> Mesh | None:
        mesh, context = self.layout.mesh, jax.sharding.get_abstract_mesh()
        if mesh is None or context.empty:
            return mesh
        if context.shape_tuple != mesh.shape_tuple:
            raise MoEJaxError(
                f"Layout {self.layout} is on a mesh with axes {dict(mesh.shape)}, but the call is under one with axes "
                f"{dict(context.shape)}. Build the layout with Layout.from_mesh(that mesh, ...)."
            )
        return mesh.update(axis_types=context.axis_types)


def _restricted(spec: PartitionSpec, axes: tuple[str, ...]) -> PartitionSpec:
    entries = ((entry,) if isinstance(entry, str) else entry or () for entry in spec)
    return PartitionSpec(*(tuple(axis for axis in entry if axis in axes) or None for entry in entries))


def leading_spec(x: jax.Array, ndim: int) -> PartitionSpec:
    """How Explicit axes split the first `ndim` dimensions of `x`, for results that should follow it."""
    return PartitionSpec(*tuple(jax.typeof(x).sharding.spec)[:ndim])


def machine_of(device: jax.Device) -> int:
    """The number of a device's machine: a GPU's NVLink domain, which XLA calls its slice, or a CPU's process."""
    return getattr(device, "slice_index", device.process_index)


def _machines_along(layout: Layout, axes: tuple[str, ...]) -> np.ndarray:
    """`[groups, ranks]`: the machine of every rank, in each group of devices that a collective over `axes` joins."""
    shape = mesh_shape(layout)
    if layout.ranks_per_machine is not None:
        machines = np.arange(math.prod(shape.values())) // layout.ranks_per_machine
    else:
        machines = np.array([0] if layout.mesh is None else [machine_of(device) for device in layout.mesh.devices.flat])
    positions = [list(shape).index(axis) for axis in axes]
    machines = np.moveaxis(machines.reshape(list(shape.values())), positions, range(-len(axes), 0))
    return machines.reshape(-1, math.prod(shape[axis] for axis in axes))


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
