"""Several processes that join into one program, and agree on its values, its errors and how it is compiled.

With one process, nothing is sent. `_bind_cpu_collectives` and `coordinator_client` hold all the package's uses of JAX's
private distributed runtime.
"""

import contextlib
import errno
import functools
import itertools
import json
import logging
import os
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.extend.backend import register_backend_factory
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import PyTree

from moe_jax.errors import MoEJaxError
from moe_jax.files import make_folder, writing
from moe_jax.sharding.slurm import read_task

logger = logging.getLogger(__name__)

_PEER_TIMEOUT = 30  # Seconds of silence after which a peer counts as lost.
_JOIN_TIMEOUT = 300


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise MoEJaxError(f"{address!r} is not an address. Write HOST:PORT, such as 127.0.0.1:8476.")
    return host, int(port)


def cannot_listen(host: str, port: int, error: Exception, port_flag: str, host_flag: str = "--bind") -> MoEJaxError:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return MoEJaxError(f"Port {port} on {host} is taken. End what listens there, or give another with {port_flag}.")
    return MoEJaxError(
        f"Cannot listen on {host}:{port} ({error}). {host_flag} must be an address of this host, and {port_flag} must "
        "give a port that you may use."
    )


def join(coordinator: str | None, num_processes: int | None, process_id: int | None, bind: str, *, slurm: bool) -> int:
    """Start `jax.distributed`, and return the number of processes. Everything listens on the host `bind`."""
    gpus = None
    if slurm:
        task = read_task(os.environ)
        coordinator = task.coordinator if coordinator is None else coordinator
        num_processes = task.num_processes if num_processes is None else num_processes
        process_id = task.process_id if process_id is None else process_id
        gpus = task.gpus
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
    _check_can_listen(bind, port if process_id == 0 else 0)
    # The preemption service would take SIGTERM for itself, and leave the process running.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        local_device_ids=gpus,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{bind}:{port}",
        initialization_timeout=_JOIN_TIMEOUT,
        heartbeat_timeout_seconds=_PEER_TIMEOUT,
        shutdown_timeout_seconds=_PEER_TIMEOUT,
    )
    if bind != "0.0.0.0":
        _bind_cpu_collectives(bind)
    return num_processes


def _check_can_listen(host: str, port: int) -> None:
    """Refuse an address that cannot be bound. JAX's own error names neither the address nor the cause."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host.strip("[]"), port), family=family).close()
    except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
        raise cannot_listen(host, port, error, "--coordinator") from None


def _bind_cpu_collectives(host: str) -> None:
    """Make Gloo listen on `host`, and not wherever the machine's name resolves to. JAX has no public setting."""
    from jax._src.lib import _jax
    from jax._src.xla_bridge import make_cpu_client

    gloo = _jax.make_gloo_tcp_collectives(coordinator_client(), hostname=host)
    register_backend_factory("cpu", lambda: make_cpu_client(gloo), priority=0, fail_quietly=False)


def coordinator_client() -> Any:
    """This process's client of the coordinator, which has a key-value store. JAX has no public name for it."""
    from jax._src import distributed

    return distributed.global_state.client


def put(tree: PyTree, sharding: Sharding | None) -> PyTree:
    """`device_put` for NumPy arrays that are equal on every host, without its comparison across hosts."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)


def as_arguments(tree: PyTree, sharding: Sharding | None) -> PyTree:
    """`put`, for a compiled program's arguments. On one host they stay NumPy arrays, which is faster."""
    return tree if sharding is None or sharding.is_fully_addressable else put(tree, sharding)


def in_turn(results: PyTree) -> PyTree:
    """Wait for `results` on several CPU hosts, which run programs in any order and would deadlock in collectives."""
    return jax.block_until_ready(results) if jax.process_count() > 1 and jax.default_backend() == "cpu" else results


def start_fetch(tree: PyTree) -> PyTree:
    """Start copying arrays to every host, and return them for `jax.device_get` to finish the fetch."""
    leaves = jax.tree.leaves(tree)
    if not all(leaf.is_fully_addressable or leaf.is_fully_replicated for leaf in leaves):
        tree = in_turn(_replicator(leaves[0].sharding.mesh)(tree))
    return jax.copy_to_host_async(tree)


@functools.cache
def _replicator(mesh: Mesh) -> Callable[[PyTree], PyTree]:
    return jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, PartitionSpec()))


def in_a_new_thread[T](work: Callable[[], T]) -> T:
    """Run `work` outside any trace or mesh of the caller's. JAX keeps those per thread, so a new one has none."""
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(work).result()


def gather(value: object) -> list[Any]:
    """Every process's value, which must be JSON data, in the order of their ids. All of them must call this."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    longest = int(_gather_rows(np.array([len(data)], np.int32)).max())
    width = max(256, 1 << (longest - 1).bit_length())  # Few widths, so few compilations.
    return [json.loads(row.tobytes()) for row in _gather_rows(np.frombuffer(data.ljust(width), np.uint8))]


def any_host(flag: bool) -> bool:
    """Whether `flag` is true on any host. Every host must call this."""
    return flag if jax.process_count() == 1 else bool(_gather_rows(np.array([flag], np.int32)).any())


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
    """Run `work` on the first host, which alone writes files. Every host gets its JSON result or `MoEJaxError`."""
    result = fault = None
    try:
        result = work() if jax.process_index() == 0 else None
    except MoEJaxError as error:
        fault = str(error)
    result, fault = gather([result, fault])[0]
    if fault:
        raise MoEJaxError(fault)
    return result


@contextlib.contextmanager
def refusing_together() -> Iterator[None]:
    """If any host raises `MoEJaxError` in the block, all do. The block must hold no collective."""
    try:
        yield
    except MoEJaxError as error:
        gather(str(error))
        raise
    for process, fault in enumerate(gather(None)):
        if fault is not None:
            raise MoEJaxError(f"On process {process}: {fault}")


def require_one_folder(folder: Path) -> None:
    """Raise on every host unless all find a file that the first writes in `folder`. Their names for it may differ."""
    if jax.process_count() == 1:
        return

    def leave_marker() -> list[str]:
        make_folder(folder)
        with writing(folder):
            (marker := folder / f".moe_jax.{uuid.uuid4().hex}").touch()
        return [str(folder), marker.name]

    first_folder, name = on_first(leave_marker)
    try:
        views = gather([str(folder), os.path.exists(folder / name)])
    finally:
        if jax.process_index() == 0:
            (folder / name).unlink(missing_ok=True)
    for process, (own_folder, found) in enumerate(views):
        if not found:
            raise MoEJaxError(
                f"{first_folder} on process 0 and {own_folder} on process {process} are not one folder. Name one on a "
                "file system that all hosts share."
            )


_channels = itertools.count()
_MESSAGES_KEPT = 64  # The steps between them are collectives, so no host lags further.
_WAIT_MILLISECONDS = 5000  # Between chances for Ctrl-C.


class Channel:
    """A broadcast of JSON messages through JAX's coordinator. Every host must make its channels in the same order."""

    def __init__(self) -> None:
        self._store = coordinator_client()
        self._prefix, self._count = f"moe_jax/channel{next(_channels)}/", 0

    def send(self, message: object) -> None:
        self._store.key_value_set(f"{self._prefix}{self._count}", json.dumps(message))
        if self._count >= _MESSAGES_KEPT:
            self._store.key_value_delete(f"{self._prefix}{self._count - _MESSAGES_KEPT}")
        self._count += 1

    def receive(self) -> Any:
        """The next message. There is no timeout."""
        while True:
            try:
                text = self._store.blocking_key_value_get(f"{self._prefix}{self._count}", _WAIT_MILLISECONDS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            else:
                self._count += 1
                return json.loads(text)


def compile_alike(mesh: Mesh | None = None) -> None:
    """Make the hosts compile alike. Every host must call this first. It does nothing if `mesh` leaves a host out."""
    if jax.process_count() == 1:
        return
    if mesh is None or len({device.process_index for device in mesh.devices.flat}) == jax.process_count():
        _choose_compilation_cache(jax.default_backend())


@functools.cache
def _choose_compilation_cache(platform: str) -> None:
    folder = jax.config.jax_compilation_cache_dir if jax.config.jax_enable_compilation_cache else None
    _use_cache(False)  # Asking the other hosts takes a program too.
    if platform == "cpu":
        jax.config.update("jax_traceback_in_locations_limit", 0)
        return
    _use_cache(in_a_new_thread(lambda: _is_shared_cache(folder)))


def _is_shared_cache(folder: str | None) -> bool:
    folders = gather(folder)
    if not any(folders):
        return False
    try:
        if all(name and "://" not in name for name in folders):
            require_one_folder(Path(str(folder)))
        else:  # A bucket is the same wherever its URL is.
            require_same({"their compilation cache": folder})
    except MoEJaxError as error:
        if jax.process_index() == 0:
            logger.warning(
                "Compiled programs are not kept, since every host would have to find them. %s The commands keep them "
                "in JAX_COMPILATION_CACHE_DIR, or else in MOE_JAX_CACHE.",
                error,
            )
        return False
    return True


def _use_cache(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()  # JAX otherwise reads that option only at its first compilation.
