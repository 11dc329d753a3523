"""Joining several processes into one JAX program, and the addresses that they listen on.

The last two functions hold all the package's uses of JAX's private distributed runtime.
"""

import errno
import os
import socket
from typing import Any

import jax
from jax.extend.backend import register_backend_factory

from moe_jax.errors import MoEJaxError
from moe_jax.sharding.slurm import read_task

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
