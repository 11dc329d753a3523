"""Several processes that run one program, and agree on its values, its errors and how it is compiled.

With one process, nothing is sent.
"""

import contextlib
import functools
import itertools
import json
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import PyTree

from moe_jax.errors import MoEJaxError
from moe_jax.files import make_folder, writing
from moe_jax.sharding.joining import coordinator_client

logger = logging.getLogger(__name__)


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
    if not all(leaf.is_fully_addressable for leaf in leaves):
        tree = in_turn(_replicator(leaves[0].sharding.mesh)(tree))
    return jax.copy_to_host_async(tree)


@functools.cache
def _replicator(mesh: Mesh) -> Callable[[PyTree], PyTree]:
    return jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, PartitionSpec()))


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
    with ThreadPoolExecutor(1) as worker:  # The caller may be tracing, and a new thread is not.
        _use_cache(worker.submit(_is_shared_cache, folder).result())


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
