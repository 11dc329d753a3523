"""The engine's expert cache: whether a model gets one, its size, loading the model for it, and its buffers."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pydantic

from moe_jax.checkpoint.load import Loader
from moe_jax.checkpoint.memory import free_host_memory
from moe_jax.checkpoint.offloading import DiskLoader, offloaded, place_on_host, plan_of, plan_offload
from moe_jax.engine.config import ExpertCacheConfig
from moe_jax.engine.runner.tables import on_ranks
from moe_jax.engine.stats import Stats
from moe_jax.errors import MoEJaxError
from moe_jax.files import cache_folder
from moe_jax.models.decoder import Model
from moe_jax.moe.offload import ExpertCache, OffloadPlan
from moe_jax.moe.offload.disk import ExpertFiles

_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # In GiB. XLA pins no more than this, by default 64.
_PINNED_SHARE = 0.9  # Of the host's free memory.


def expert_cache_shapes(model: Model) -> list[ExpertCache]:
    """The shapes of a model's expert cache over all its devices, as a list of one, or of none if it has none."""
    if (plan := plan_of(model)) is None:
        return []
    partition = model.runtime.partition
    count, sharding = partition.size("devices"), partition.sharding("devices")
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((count * len(x), *x.shape[1:]), x.dtype, sharding=sharding),
        [jax.eval_shape(lambda: plan.empty(model.runtime.kernels))],
    )


def expert_cache_bytes(model: Model) -> int:
    """The bytes of a model's expert cache on each device."""
    return plan.size if (plan := plan_of(model)) else 0


class OffloadingLoader:
    """Loads a model for an expert cache. The constructor checks everything, and reads no weights.

    Args:
        describe: Gives all that decides the experts' values, apart from the checkpoint's files.
    """

    def __init__(
        self, loader: Loader, options: ExpertCacheConfig, describe: Callable[[], dict[str, str]], progress: bool
    ) -> None:
        if options.size is None:
            raise MoEJaxError("This device does not report its free memory, so expert_cache needs a size.")
        self._loader, self._progress, self._disk = loader, progress, None
        self.plan = plan_offload(loader.model, options.size)
        if options.tier == "host" or (options.tier == "auto" and _fits_on_host(loader.model, self.plan)):
            place_on_host(loader.model)
        else:
            self.plan = dataclasses.replace(self.plan, files=ExpertFiles())
            root = Path(options.path) if options.path else cache_folder() / "experts"
            self._disk = DiskLoader(loader, self.plan, describe(), root)

    @property
    def model(self) -> Model:
        """A new copy of the model, with shapes for its weights until they are read."""
        return offloaded(self._loader.model, self.plan)

    def read(self) -> None:
        if self._disk:
            self._disk.read(self._progress)
        else:
            self._loader.read()

    def summary(self) -> str:
        """What the cache holds, and what a token may cost."""
        plan, top_k = self.plan, self._loader.model.config.moe.top_k
        experts = int(plan.layer_bytes.sum())
        text = (
            f"{_shown(plan.size)} on each device caches {plan.size / (experts * plan.held):.0%} of its experts, "
            f"and a token reads up to {_shown(experts * top_k)} from "
            f"{'disk' if self._disk else 'the host'}, which then sets the speed."
        )
        if self._disk and (size := self._disk.bytes_to_convert):
            text += f" First they are converted once, to {_shown(size)} in {self._disk.folder}."
        return text


def _shown(size: int) -> str:
    return pydantic.ByteSize(size).human_readable(decimal=True, separator=" ")


def _fits_on_host(model: Model, plan: OffloadPlan) -> bool:
    """Whether GPUs' experts can all be pinned. XLA pins memory in pieces that double in size, up to its limit."""
    if model.runtime.kernels.on_cpu:
        return False
    needed = int(plan.layer_bytes.sum()) * plan.held * model.layout.num_devices
    given = os.environ.get(_PINNED_LIMIT, "")
    limit = (int(given) if given.isdecimal() else 64) * 2**30
    return needed <= 0.95 * limit and min(1 << needed.bit_length(), limit) <= _PINNED_SHARE * free_host_memory()


class DeviceExperts:
    """An engine's expert cache on the devices. For a model that has none, `buffers` is empty and the rest do nothing.

    Attributes:
        buffers: The `ExpertCache`, in a list, while it is allocated.
    """

    def __init__(self, model: Model) -> None:
        self._plan, self._runtime = plan_of(model), model.runtime
        self._files = self._plan.files if self._plan else None
        self._filled = 0  # Bytes, over all devices.
        self.buffers: list[ExpertCache] = []
        if self._plan:
            partition, empty = self._runtime.partition, functools.partial(self._plan.empty, self._runtime.kernels)
            self._empty = on_ranks(partition, empty, (), partition.spec("devices"))

    def allocate(self) -> None:
        if self._plan and not self.buffers:
            self.buffers, self._filled = [self._empty()], 0

    @property
    def bytes_to_come(self) -> int:
        """The memory that it has still to take on each device. On a CPU, a slot takes none until it is first filled."""
        if not self._plan or not self.buffers:
            return self._plan.size if self._plan else 0
        return max(0, self._plan.size - self._filled // self._runtime.layout.num_devices) * self._runtime.kernels.on_cpu

    def check(self) -> None:
        """Raise if a step that has ended may have used wrong experts."""
        if self._files:
            self._files.check()

    def count(self, lookups: np.ndarray, stats: Stats) -> None:
        """Add a step's hits and misses, which have a row for each layer of each device."""
        assert self._plan is not None
        hits, misses = lookups.reshape(-1, len(self._plan.pool_of), 2).sum(0).T
        wasted = sum(reader.take_wasted_bytes() for reader in self._files.readers) if self._files else 0
        stats.expert_cache_hits += int(hits.sum())
        stats.expert_cache_misses += int(misses.sum())
        stats.expert_bytes_read += (brought := int(misses @ self._plan.layer_bytes)) + wasted
        self._filled += brought

    def close(self) -> None:
        self.buffers = []
        if self._files:
            self._files.close()
