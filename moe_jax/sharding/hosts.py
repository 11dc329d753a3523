"""Several processes that run one program: joining them, and agreeing on values. With one process, nothing is sent."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from moe_jax.errors import MoEJaxError

PEER_TIMEOUT = 30  # Seconds of silence after which a peer counts as lost.
JOIN_TIMEOUT = 300


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise MoEJaxError(f"{address!r} is not an address. Write HOST:PORT, such as 127.0.0.1:8476.")
    return host, int(port)


def join(coordinator: str | None, num_processes: int | None, process_id: int | None, bind: str, *, slurm: bool) -> int:
    """Start `jax.distributed`, and return the number of processes. Everything listens on the host `bind`."""
    if slurm:
        from jax._src.clusters import ClusterEnv, SlurmCluster

        if not SlurmCluster.is_env_present():
            raise MoEJaxError("--slurm is for a task that srun started, and Slurm's variables are not set.")
        found = ClusterEnv.auto_detect_unset_distributed_params(
            coordinator, num_processes, process_id, None, "slurm", None
        )
        coordinator, num_processes, process_id, _ = found  # Its choice of one GPU for each task is not wanted.
    if coordinator is None or num_processes is None or process_id is None:
        raise MoEJaxError("Several hosts need all of --coordinator, --num-processes and --process-id, or --slurm.")
    if not 0 <= process_id < num_processes:
        raise MoEJaxError(f"--process-id must be from 0 to {num_processes - 1}, not {process_id}.")
    host, port = split_address(coordinator)
    if bind == "127.0.0.1" and host not in ("127.0.0.1", "localhost"):
        raise MoEJaxError(
            f"The coordinator {host} would listen only on loopback. Give --bind with this host's address on a private "
            "network, or 0.0.0.0."
        )
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{bind}:{port}",
        initialization_timeout=JOIN_TIMEOUT,
        heartbeat_timeout_seconds=PEER_TIMEOUT,
        shutdown_timeout_seconds=PEER_TIMEOUT,
    )
    if bind != "0.0.0.0":
        _bind_cpu_collectives(bind)
    return num_processes


def _bind_cpu_collectives(host: str) -> None:
    """Gloo would listen wherever the machine's name resolves to, and JAX has no public setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    assert distributed.global_state.client is not None
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=host)
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(gloo), priority=0, fail_quietly=False)


def put(tree: Any, sharding: Sharding | None) -> Any:
    """NumPy arrays that every host has alike, onto the devices. `device_put` would compare them across hosts first."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)


def in_turn(results: Any) -> Any:
    """Wrap a call that has collectives. CPU hosts run independent programs in any order, and would deadlock."""
    return jax.block_until_ready(results) if jax.process_count() > 1 and jax.default_backend() == "cpu" else results


def start_fetch(tree: Any) -> Any:
    """The same arrays, on their way to every host. `jax.device_get` finishes the fetch."""
    leaves = jax.tree.leaves(tree)
    if not all(leaf.is_fully_addressable for leaf in leaves):
        tree = in_turn(_replicator(leaves[0].sharding.mesh)(tree))
    return jax.copy_to_host_async(tree)


@functools.cache
def _replicator(mesh: Mesh) -> Any:
    return jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, PartitionSpec()))


def gather(value: Any) -> list[Any]:
    """Every process's value, which must be JSON data, in the order of their ids. All of them must call this."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    longest = int(_gather_rows(np.array([len(data)], np.int32)).max())
    width = max(256, 1 << (longest - 1).bit_length())  # Few widths, so few compilations.
    return [json.loads(row.tobytes()) for row in _gather_rows(np.frombuffer(data.ljust(width), np.uint8))]


def _gather_rows(row: np.ndarray) -> np.ndarray:
    # One device of each process, so that it works even between hosts that were started with different layouts.
    mesh = Mesh([jax.local_devices(process)[0] for process in range(jax.process_count())], "hosts")
    with jax.set_mesh(None):
        rows = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("hosts")), row[None])
        return np.asarray(_replicator(mesh)(rows))


def first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    names = (name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name))
    return next(((name, ours.get(name), theirs.get(name)) for name in names), None)


def require_same(description: Mapping[str, Any]) -> None:
    """Raise on every host if any two differ."""
    first, *others = gather(description)
    for process, other in enumerate(others, 1):
        if difference := first_difference(first, other):
            name, ours, theirs = difference
            raise MoEJaxError(f"The hosts differ in {name}: process 0 has {ours}, and process {process} has {theirs}.")


def on_first(work: Callable[[], Any]) -> Any:
    """Run `work` on the first host, which alone writes files. Every host gets its JSON result or its error."""
    result = fault = None
    try:
        result = work() if jax.process_index() == 0 else None
    except MoEJaxError as error:
        fault = str(error)
    result, fault = gather([result, fault])[0]
    if fault:
        raise MoEJaxError(fault)
    return result
