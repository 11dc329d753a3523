"""The devices' memory, and refusing what would not fit in it before any weights are read."""

import contextlib
import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from moe_jax.errors import MoEJaxError
from moe_jax.models.decoder import Model
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

_JAX_FRACTION = 0.75  # The share of a GPU that JAX takes unless it is told otherwise.
_MAX_PERCENT = 97  # CUDA and NCCL need the rest.
_SPARE_PERCENT = 2  # For a step's temporaries, whose size is known only once it is compiled.


class GpuMemory(NamedTuple):
    """The bytes of one GPU."""

    limit: int  # JAX's fraction of the card.
    in_use: int

    @property
    def free(self) -> int:
        return self.limit - self.in_use

    @property
    def most_free(self) -> int:
        """What would be free if JAX were given as much of the card as it can have."""
        return max(self.limit, int(self.limit / _fraction() * _MAX_PERCENT / 100)) - self.in_use


def gpu_memory(devices: Iterable[jax.Device]) -> GpuMemory | None:
    """The memory of the fullest GPU among these local devices. None with no GPU, or if its allocator keeps no count."""
    reports = [device.memory_stats() for device in devices if device.platform == "gpu"]
    found = [GpuMemory(own["bytes_limit"], own["bytes_in_use"]) for own in reports if own and own.get("bytes_limit")]
    return min(found, key=lambda memory: memory.free, default=None)


def fraction_variable() -> str:
    """The environment variable that sets JAX's memory fraction: the deprecated one if set, as JAX refuses both."""
    deprecated = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    return deprecated if os.environ.get(deprecated) else "XLA_CLIENT_MEM_FRACTION"


def _fraction() -> float:
    return float(os.environ.get(fraction_variable()) or _JAX_FRACTION)


def device_memory() -> int:
    """All the bytes of one GPU that JAX may use, or all the host's, which CPU devices share."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_host_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take. The page cache, which holds the weights' files, counts as free."""

    def entry(path: Path, name: str) -> int:
        return next(int(line.split()[1]) for line in path.read_text().splitlines() if line.split()[0] == name)

    free, top = 1024 * entry(root / "proc/meminfo", "MemAvailable:"), root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):  # A container's or a Slurm job's limit is on some control group above ours.
        own = top / (root / "proc/self/cgroup").read_text().partition("0::/")[2].strip()
        for group in (own, *own.parents):
            if (file := group / "memory.max").exists() and (limit := file.read_text().strip()).isdecimal():
                free = min(free, int(limit) - entry(group / "memory.stat", "anon"))
    return free


def check_room(model: Model) -> None:
    """Refuse newly made weights that exceed all the memory, since no file bounds their size. GPUs are skipped."""
    if gpu_memory(jax.local_devices()):
        return  # `check_gpu_room` knows each GPU's share, and the fix.
    needed = total_bytes(model)
    memory = device_memory() * (jax.process_count() if jax.default_backend() == "cpu" else model.layout.num_devices)
    if needed > memory:
        raise MoEJaxError(
            f"The weights take {needed / 1e9:,.1f} GB, but layout {model.layout} has {memory / 1e9:,.1f} GB of memory. "
            "Use more devices, or keep fewer layers with num_layers (--num-layers)."
        )


def check_gpu_room(model: Model, cache_bytes: int = 0, expert_cache_bytes: int = 0) -> None:
    """Refuse weights, and caches of so many bytes on each device, that JAX's fraction of the GPUs cannot hold."""
    with hosts.refusing_together() if model.runtime.partition.spans_hosts else contextlib.nullcontext():
        _check_own_gpus(model, cache_bytes, expert_cache_bytes)


def _check_own_gpus(model: Model, cache_bytes: int, expert_cache_bytes: int) -> None:
    mesh = model.layout.mesh
    if not (memory := gpu_memory([model.runtime.partition.device] if mesh is None else mesh.local_devices)):
        return
    leaves = jax.tree.leaves(model)
    weights = sum(bytes_on_a_device(leaf) for leaf in leaves if not _is_on_host(leaf))
    parts = {"the weights": weights, "the expert cache": expert_cache_bytes, "the cache": cache_bytes}
    # A loaded model's weights are among the arrays in use, and the others may be gone before its cache is made.
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        parts["arrays that are there already"] = memory.in_use
    needed, fraction = sum(parts.values()), _fraction()
    if needed <= memory.limit * (1 - _SPARE_PERCENT / 100):
        return
    uses = ", ".join(f"{size / 1e9:,.1f} GB for {name}" for name, size in parts.items() if size)
    percent = math.ceil(100 * fraction * needed / memory.limit) + _SPARE_PERCENT
    fix = "Use more devices, quantize, or keep fewer layers with num_layers."
    if expert_cache_bytes:
        fix = "Give expert_cache a smaller size."
    if percent <= _MAX_PERCENT:
        fix = f"Set {fraction_variable()}={percent / 100} or more in the environment, before JAX starts."
    message = f"A GPU needs {uses}, and JAX may use {memory.limit / 1e9:,.1f} GB, {fraction:.0%} of it. {fix}"
    if cache_bytes:
        message += " A lower kv_cache.max_tokens takes less."
    if needed > memory.limit:
        raise MoEJaxError(message)
    logger.warning("Little memory is left for the steps. %s", message)


def _is_on_host(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return getattr(getattr(leaf, "sharding", None), "memory_kind", None) == "pinned_host"


def total_bytes(tree: PyTree) -> int:
    """The bytes of all the arrays in a tree, over all devices. They may be only shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def bytes_on_a_device(leaf: jax.Array | jax.ShapeDtypeStruct) -> int:
    sharding = getattr(leaf, "sharding", None)
    return math.prod(sharding.shard_shape(leaf.shape) if sharding else leaf.shape) * leaf.dtype.itemsize
