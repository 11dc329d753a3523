"""Loading a model without its routed experts, which stay in the host's memory or on disk for an expert cache."""

import bisect
import contextlib
import fcntl
import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoint.load import Loader
from moe_jax.checkpoint.reading.views import Converted
from moe_jax.errors import MoEJaxError
from moe_jax.files import Stamp, check_creatable, make_folder, writing
from moe_jax.kernels.grouped_matmul import Projection
from moe_jax.models.decoder import Model
from moe_jax.moe.experts import Gated, projections
from moe_jax.moe.layer import moe_layers
from moe_jax.moe.offload import OffloadedMoE, OffloadPlan
from moe_jax.moe.offload.disk import Piece, Record, whole_blocks
from moe_jax.moe.weights import values_of, variables_in
from moe_jax.progress import track

_MOST_THREADS = 8
_IN_MEMORY_SHARE = 1 / 64  # The most of an expert that may stay in memory, for the rest to be read where it lies.
_SEALED = 10**18  # The time of modification of a finished copy, in nanoseconds. Any later write shows.


def plan_offload(model: Model, size: int) -> OffloadPlan:
    """A cache of at most `size` bytes on each device. Each pool holds the same share of its layers' experts."""
    each = [
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), values_of(projections(layer.experts)))
        for _, layer in moe_layers(model)
    ]
    kinds, held = tuple(dict.fromkeys(each)), model.config.moe.num_experts // model.layout.ep
    pool_of = tuple(map(kinds.index, each))
    least = OffloadPlan(kinds, (1,) * len(kinds), pool_of, held)
    if size < least.size:
        raise MoEJaxError(
            f"expert_cache.size is {size:,} bytes, and this model needs {least.size:,} at least, for one expert of "
            "each format. Give a size such as '2GiB'."
        )
    others = np.bincount(pool_of) * held - 1
    share = min(1, (size - least.size) / max(1, int(others @ least.expert_bytes)))
    slots = tuple(1 + int(share * count) for count in others)
    return OffloadPlan(kinds, slots, pool_of, held)


def offloaded(model: Model, plan: OffloadPlan) -> Model:
    """A copy of the model, with the same arrays, whose MoE layers use a cache."""
    copy = jax.tree.map(lambda leaf: leaf, model)
    for index, (_, layer), pool in zip(model.moe_layer_ids, moe_layers(copy), plan.pool_of, strict=True):
        copy.layers[index].moe = OffloadedMoE(layer, plan, pool)
    return copy


def plan_of(model: Model) -> OffloadPlan | None:
    """The plan of a model that `offloaded` made, or else None."""
    layer = getattr(model.layers[model.moe_layer_ids[0]], "moe", None) if model.moe_layer_ids else None
    return layer.plan if isinstance(layer, OffloadedMoE) else None


def place_on_host(model: Model) -> None:
    """Move a placed skeleton's routed experts to the host's pinned memory."""
    partition = model.runtime.partition
    for variable in (one for _, layer in moe_layers(model) for one in variables_in(layer.experts)):
        sharding: Any = partition.sharding(*variable.dims)
        if sharding is None:
            sharding = jax.sharding.make_single_device_sharding(partition.device, memory_kind="pinned_host")
        else:  # Absent GPUs have no kinds of memory, but an abstract mesh may name one.
            mesh = sharding.mesh if partition.device in jax.local_devices() else sharding.mesh.abstract_mesh
            sharding = jax.NamedSharding(mesh, sharding.spec, memory_kind="pinned_host")
        variable.set_value(
            jax.tree.map(lambda x, s=sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), variable.get_value())
        )


class DiskLoader:
    """Finds a model's experts on disk: in the checkpoint's own files, or else in a converted copy, which it makes once.

    The constructor reads no weights, and refuses a copy that the disk has no room for.

    Args:
        settings: All that decides the experts' values, apart from the checkpoint's files.
        root: The folder under which copies are kept.

    Attributes:
        paths: Those of the model's weights that are left on disk.
        folder: Where this model's copy is, with a file for each layer.
        bytes_to_convert: The size of the files that are still to be made.
    """

    def __init__(self, loader: Loader, plan: OffloadPlan, settings: dict[str, str], root: Path) -> None:
        self._loader, self._plan, self._count = loader, plan, loader.model.config.moe.num_experts
        self._shapes = dict(zip(loader.model.moe_layer_ids, (plan.experts[pool] for pool in plan.pool_of), strict=True))
        self.paths = {path for layer in self._shapes for path in jax.tree.leaves(self._paths_in(layer))}
        self._maps = sorted((_address(np.frombuffer(file, np.uint8)), stamp) for file, stamp in loader.files.items())
        self._records = {layer: self._in_place(layer) for layer in self._shapes}

        stamps = sorted((os.path.realpath(stamp.path), stamp.state[:3]) for stamp in loader.files.values())
        self.folder = root / f"{loader.model.model_type}-{_digest([[path for path, _ in stamps], settings])}"
        # Another version of the checkpoint, or of the code that converts it, replaces this one's files.
        layouts = [self._layout(layer) for layer in self._shapes]
        version = _digest([stamps, layouts, _converting_code(), jax.__version__ * (not stamps)])
        copied = (layer for layer, records in self._records.items() if records is None)
        self._copies = {layer: self.folder / f"layer-{layer}-{version}.bin" for layer in copied}
        self.bytes_to_convert = self._check_space()

    def read(self, progress: bool) -> None:
        """Read the model's other weights, make any copy, and open the plan's files."""
        self._loader.read(self.paths)
        if self._unmade():
            with self._locked():  # Another process may have made some meanwhile.
                for layer in (unmade := self._unmade()):
                    for stale in self._older_copies(layer):
                        stale.unlink()
                self._check_space()
                for layer in track(unmade, "Converting experts", progress):
                    self._convert(layer)
        records = [one for layer, found in self._records.items() for one in found or self._in_copy(layer)]
        runtime, files = self._loader.model.runtime, self._plan.files
        assert files is not None
        files.open(records, self._loader.files.values(), runtime.layout.num_devices, direct=runtime.kernels.on_cpu)

    def _paths_in(self, layer: int) -> Gated:
        """The paths of a layer's stacks, arranged as an expert's arrays are."""
        moe = self._loader.model.config.moe
        paths = {name: f"layers.{layer}.moe.experts.{name}" for name in moe.projections}
        each = {
            name: Projection._make([path, f"{path}_bias" if moe.expert_bias else None]) for name, path in paths.items()
        }
        return Gated._make(map(each.get, Gated._fields))

    def _in_place(self, layer: int) -> list[Record] | None:
        """The layer's experts in the checkpoint, or None if a device cannot use them as they are stored there."""
        paths, arrangement = jax.tree.flatten(self._paths_in(layer))
        stacks: list[Any] = [self._loader.expert_views(path) for path in paths]
        if any(stack is None or any(isinstance(view, Converted) for view in stack) for stack in stacks):
            return None
        wanted, structure = jax.tree.flatten(self._shapes[layer])
        records, most_in_memory = [], _IN_MEMORY_SHARE * self._layout(layer)[-1]
        for views in zip(*stacks, strict=True):
            arrays, own_structure = jax.tree.flatten(jax.tree.unflatten(arrangement, views))
            if (own_structure, [array.shape for array in arrays]) != (structure, [like.shape for like in wanted]):
                return None
            pieces = [self._piece(array) or array.copy() for array in arrays]
            in_memory = sum(one.nbytes for one in pieces if isinstance(one, np.ndarray))
            # A transposed matrix would be slow to copy at every miss.
            if in_memory > most_in_memory or any(x.ndim == 2 and x.strides[1] > max(x.strides[0], 8) for x in arrays):
                return None
            records.append(Record(pieces, structure))
        return records

    def _piece(self, array: np.ndarray) -> Piece | None:
        """Where an array lies, if it is a view of one of the mapped files."""
        address = _address(array)
        start, file = self._maps[bisect.bisect_right(self._maps, address, key=lambda pair: pair[0]) - 1]
        is_inside = start <= address < start + file.state[0] and min(array.strides) >= 0
        return Piece(file, address - start, array.shape, array.dtype, array.strides) if is_inside else None

    def _layout(self, layer: int) -> list[int]:
        """Where each of an expert's arrays starts in its part of a copy, and then that part's size."""
        starts = [0]
        for like in jax.tree.leaves(self._shapes[layer]):
            starts.append(starts[-1] + math.ceil(like.size * like.dtype.itemsize / 64) * 64)
        return [*starts[:-1], whole_blocks(starts[-1])]

    def _in_copy(self, layer: int) -> list[Record]:
        file, (*starts, size) = Stamp.of(self._copies[layer]), self._layout(layer)
        if not self._is_made(layer):
            raise MoEJaxError(f"{file.path} was changed while the model was being loaded. Load it again.")
        first = [
            Piece(file, start, like.shape, like.dtype, np.empty(like.shape, like.dtype).strides)
            for start, like in zip(starts, jax.tree.leaves(self._shapes[layer]), strict=True)
        ]
        return [Record([one._replace(start=one.start + i * size) for one in first]) for i in range(self._count)]

    def _is_made(self, layer: int) -> bool:
        with contextlib.suppress(OSError):
            status = self._copies[layer].stat()
            return (status.st_size, status.st_mtime_ns) == (self._count * self._layout(layer)[-1], _SEALED)
        return False

    def _unmade(self) -> list[int]:
        return [layer for layer in self._copies if not self._is_made(layer)]

    def _older_copies(self, layer: int) -> list[Path]:
        """The files that earlier conversions of a layer have left, whole or not."""
        found = self.folder.glob(f"layer-{layer}-*")
        return [path for path in found if re.fullmatch(r"layer-\d+-[0-9a-f]{16}\.(bin|part)", path.name)]

    def _check_space(self) -> int:
        """The bytes that are still to be written."""
        if not (unmade := self._unmade()):
            return 0
        check_creatable(self._copies[unmade[0]])
        needed = sum(self._count * self._layout(layer)[-1] for layer in unmade)
        free = shutil.disk_usage(next(one for one in self._copies[unmade[0]].absolute().parents if one.exists())).free
        with contextlib.suppress(FileNotFoundError):  # Another process is converting them.
            free += sum(path.stat().st_size for layer in unmade for path in self._older_copies(layer))
        if needed > free:
            raise MoEJaxError(
                f"The experts need a converted copy of {needed / 1e9:,.1f} GB in {self.folder}, and its disk has "
                f"{free / 1e9:,.1f} GB free. Free some, or give expert_cache a path on another disk."
            )
        return needed

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        make_folder(self.folder)
        with writing(self.folder), open(self.folder / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _convert(self, layer: int) -> None:
        """Write a layer's file, whole or not at all. Each thread holds one matrix at a time."""
        readers = [self._loader.expert_reader(path) for path in jax.tree.leaves(self._paths_in(layer))]
        (*starts, size), draft = self._layout(layer), self._copies[layer].with_suffix(".part")
        types = [like.dtype for like in jax.tree.leaves(self._shapes[layer])]

        def write(expert: int) -> None:
            arrays = (array for read in readers for array in jax.tree.leaves(read(expert)))
            with open(draft, "r+b") as own:
                for start, dtype, array in zip(starts, types, arrays, strict=True):
                    own.seek(expert * size + start)
                    own.write(np.ascontiguousarray(array, dtype).view(np.uint8))

        try:
            with open(draft, "wb") as file, ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
                file.truncate(self._count * size)
                list(threads.map(write, range(self._count)))
                os.fsync(file.fileno())
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            for stamp in self._loader.files.values():
                if change := stamp.change():
                    raise MoEJaxError(f"{stamp.path} was {change} while the model was being loaded. Load it again.")
            os.utime(draft, ns=(_SEALED, _SEALED))
            draft.replace(self._copies[layer])
        finally:
            draft.unlink(missing_ok=True)
            self._loader.drop_pages()


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _converting_code() -> str:
    """A digest of the source that decides a copy's bytes."""
    here = Path(__file__).parent
    patterns = "reading/**/*.py", "../quant/*.py", "calibration.py", "skeleton.py", "stand_ins.py"
    files = sorted(path for pattern in patterns for path in here.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
