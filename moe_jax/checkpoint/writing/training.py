"""Training checkpoints, with orbax. They hold logical experts, so they restore onto any layout and placement.

Users keep their own files in a run's folder too, so only what is recognised as a step is ever deleted. orbax's own
`CheckpointManager` takes every numbered folder for a step, and deletes it with whatever it holds.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock
import jax
import numpy as np
from flax import nnx

from moe_jax.checkpoint.copying import first_rows, has_token_rows, take_rows, vocabulary_rows
from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.errors import MoEJaxError, check_count, uninterrupted
from moe_jax.files import PathName, as_path, blaming, make_folder, read_json, writing
from moe_jax.models.block import moe_in
from moe_jax.models.decoder import Model
from moe_jax.models.layers import TokenTable
from moe_jax.models.lora import add_lora, lora_settings
from moe_jax.moe.layer import MoE, disabled_experts, moe_layers, slots_of
from moe_jax.moe.replicas import Table
from moe_jax.moe.routing import SelectionBias
from moe_jax.moe.weights import PackedWeight, is_callers
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

# orbax's layout on disk.
_META = "meta/metadata"
_UNFINISHED = ".orbax-checkpoint-tmp"
_ANY_UNFINISHED = re.escape(_UNFINISHED) + "(-[0-9]+)?"  # orbax 0.11.19 adds a number.
_CONTENTS = {"arrays", "meta", "_CHECKPOINT_METADATA", "commit_success.txt"}


class Checkpoints:
    """A folder of the last `keep` training checkpoints. Saves are asynchronous, and appear whole or not at all.

    Use it in a `with` block, or call `close`, which waits for the last save. From its first save until then, it is the
    folder's only writer. It deletes nothing that it did not write.

    It takes a model from `load` or `create`, or any module of your own that has `MoE` layers.

    With `read_only`, `folder` may be one step's own, such as `run/20`. That is then the only step.
    """

    def __init__(self, folder: PathName, *, keep: int = 2, read_only: bool = False) -> None:
        check_count("keep", keep)
        self.folder, self._keep, self._read_only = as_path(folder).absolute(), keep, read_only
        if found := re.search(r"[*?\[\\]", f"{self.folder}{os.path.realpath(self.folder)}"):
            raise MoEJaxError(
                f"orbax cannot read a path with {found[0]} in it, as {self.folder} has. Rename the folder."
            )
        if not read_only:
            make_folder(self.folder)
        elif not self.folder.is_dir():
            others = _steps_in(self.folder.parent)
            hint = f" The steps in {self.folder.parent} are {others}." if others else ""
            raise MoEJaxError(f"There is no folder {self.folder}.{hint}")
        self._only_step = _own_number(self.folder)
        if self._only_step is not None and not read_only:
            raise MoEJaxError(f"{self.folder} is one step of a run, and cannot take others. Name the run's folder.")
        self._lock = filelock.FileLock(self.folder / ".moe_jax.lock", blocking=False, thread_local=False)
        self._writer: Any = None  # orbax's `AsyncCheckpointer`, once this is the folder's writer.
        self._saving: int | None = None

    @property
    def latest_step(self) -> int | None:
        """The number of the last step, or None. That step may still be on its way to the disk."""
        return max(self._steps(), default=None) if self._saving is None else self._saving

    def _steps(self) -> list[int]:
        return _steps_in(self.folder) if self._only_step is None else [self._only_step]

    def _path(self, step: int) -> Path:
        return self.folder / str(step) if self._only_step is None else self.folder

    def start_writing(self) -> None:
        """Become the folder's only writer now, and not at the first save."""
        import orbax.checkpoint as ocp

        if self._read_only:
            raise MoEJaxError(f"{self.folder} was opened with read_only=True, so nothing can be saved.")
        if self._writer is None:
            hosts.require_one_folder(self.folder)  # Each host writes its own shards, and waits to see the first's.
            hosts.on_first(self._take_folder)
            self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    def _take_folder(self) -> None:
        with writing(self.folder):
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise MoEJaxError(f"Another run is writing {self.folder}. End it, or use a new folder.") from None
            _remove_unfinished(self.folder)

    def save(
        self,
        step: int,
        model: nnx.Module,
        optimizer: nnx.Optimizer | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Start saving a step in the background. `extra` is JSON data of your own, such as the position in the data."""
        from orbax.checkpoint import args

        step, extra = _as_step(step), _as_json(extra)
        _check_types(model, optimizer)
        self.start_writing()
        self._wait()
        hosts.on_first(lambda: self._check_next(step))
        arrays = {entry.name: entry.to_store() for entry in _arrays_of(model, optimizer) if entry.is_saved}
        lora, origin = (lora_settings(model), model.origin) if isinstance(model, Model) else (None, None)
        meta = {
            "format_version": FORMAT_VERSION,
            "lora": lora,
            "shapes": {name: array.shape for name, array in arrays.items()},
            "extra": extra,
            "base": origin and origin.sampled_digest,
            "base_digest": origin and origin.digest,
            "disabled_experts": {name: disabled_experts(layer) for name, layer in _moe_layers(model).items()},
        }
        self._saving = step
        with self._reporting_failure():
            items = args.Composite(arrays=args.PyTreeSave(arrays), meta=args.JsonSave(meta))
            self._writer.save(self._path(step), args=items)

    def _check_next(self, step: int) -> None:
        if (latest := self.latest_step) is not None and step <= latest:
            raise MoEJaxError(f"{self.folder} already has step {latest}, so it cannot take step {step}.")
        check_free(self.folder, step)

    def _wait(self) -> None:
        if self._saving is not None:
            with self._reporting_failure():
                self._writer.wait_until_finished()
            self._saving = None
            if jax.process_index() == 0:
                with writing(self.folder):
                    _remove_old(self.folder, self._keep)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # tensorstore raises the second for a full disk.
            step, self._saving = self._saving, None
            with contextlib.suppress(OSError):
                _remove_unfinished(self.folder)
            raise MoEJaxError(
                f"Cannot save step {step} in {self.folder}: {_cause(error)}. The earlier steps are whole."
            ) from None

    def extra(self, step: int | None = None) -> dict[str, Any]:
        return self._read(step, self._meta)["extra"]

    def lora(self) -> dict[str, Any] | None:
        """The last step's arguments of `add_lora`, or None if it holds a whole model."""
        return self._read(None, self._meta)["lora"]

    def saved_at(self, step: int | None = None) -> float:
        """When a step, by default the last, was saved, in seconds since 1970. Copying the folder does not change it."""
        metadata = self._read(step, lambda step: read_json(self._path(step) / "_CHECKPOINT_METADATA"))
        return metadata.get("init_timestamp_nsecs", 0) / 1e9

    def digest(self) -> str:
        """A hash that identifies the last step, wherever it is copied."""
        return hashlib.sha256(json.dumps([self.saved_at(), self._read(None, self._meta)]).encode()).hexdigest()[:12]

    def restore(
        self, model: nnx.Module, optimizer: nnx.Optimizer | None = None, step: int | None = None
    ) -> dict[str, Any]:
        """Read a step, by default the last, in place, and return its `extra`. Missing adapters are added.

        If it fails, the model and the optimiser are as they were.
        """
        _check_types(model, optimizer)
        if optimizer is None:
            self.expand_trained_tables(model, step)
        elif tables := self._packed_but_trained(model, step):
            raise MoEJaxError(
                f"{self.folder} has trained {tables[0].path}, which this model holds packed. Call restore(model) "
                "before you make the optimiser, and then restore both."
            )
        meta, values = self._read(step, lambda step: self._fetch(step, model, optimizer))
        with uninterrupted():
            if meta["lora"] and isinstance(model, Model) and model.lora is None:
                add_lora(model, **meta["lora"])
            for entry in _arrays_of(model, optimizer):
                if entry.name in values:
                    entry.variable.set_value(values[entry.name])
            for name, layer in _moe_layers(model).items():
                if (experts := meta.get("disabled_experts", {}).get(name)) not in (None, disabled_experts(layer)):
                    layer.router.disable_experts(experts)  # type: ignore[union-attr]
        origin = model.origin if isinstance(model, Model) else None
        base = {"base": origin and origin.sampled_digest, "base_digest": origin and origin.digest}
        if meta["lora"] and any(meta.get(name, digest) != digest for name, digest in base.items()):
            self._warn_of_base()
        return meta["extra"]

    def expand_trained_tables(self, model: nnx.Module, step: int | None = None) -> None:
        """Make trainable a packed head or embedding that the step has trained, as those of release 0.2.0 may have."""
        for site in self._packed_but_trained(model, step):
            site.expand(site.module.runtime)  # type: ignore[attr-defined]

    def _packed_but_trained(self, model: nnx.Module, step: int | None) -> list[Site]:
        tables = (site for site in sites(model) if site.kind in ("head", "embedding"))
        packed = [site for site in tables if isinstance(site.variable, PackedWeight)]
        if not packed or (meta := self._read(step, self._meta))["lora"]:  # `add_lora` expands its `modules_to_save`.
            return []
        return [site for site in packed if f"model.{site.path}" in meta["shapes"]]

    def check_base_by_fingerprint(self, fingerprint: Callable[[], str | None]) -> None:
        """Warn of other base weights, for a step whose `meta` has no `base`, but a digest among its settings."""
        match self._read(None, self._meta):
            case {"lora": dict(), "extra": {"settings": {"the weights' digest": digest}}} as meta:
                if "base" not in meta and digest != str(fingerprint()):
                    self._warn_of_base()

    def _warn_of_base(self) -> None:
        logger.warning("The adapter in %s was trained on other base weights than this model's.", self.folder)

    def _fetch(
        self, step: int, model: nnx.Module, optimizer: nnx.Optimizer | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """A step's `meta`, and its arrays as the model holds them."""
        import orbax.checkpoint as ocp

        meta = self._meta(step)
        if (lora := meta["lora"]) and isinstance(model, Model) and model.lora is None and optimizer is None:
            add_lora(model := nnx.clone(model), **lora)
        stored = lora and (lora["rank"], lora["alpha"], sorted(lora["targets"]))
        own = (*model.lora[:2], sorted(model.lora[2])) if isinstance(model, Model) and model.lora else None
        if stored != own:
            raise MoEJaxError(f"{self.folder} has LoRA's rank, alpha and targets {stored}, but the model has {own}.")
        settings = lora_settings(model) if isinstance(model, Model) else None
        for name in ("modules_to_save", "ensure_weight_tying"):
            if settings and (theirs := lora.get(name)) != (ours := settings.get(name)):
                raise MoEJaxError(f"{self.folder} has LoRA's {name} = {theirs}, but the model has {ours}.")
        entries = [entry for entry in _arrays_of(model, optimizer) if entry.is_needed or entry.name in meta["shapes"]]
        wanted = {entry.name: entry.logical_shape() for entry in entries}
        for name in sorted(wanted.keys() | {name for name in meta["shapes"] if optimizer or name.startswith("model.")}):
            theirs, ours = meta["shapes"].get(name, "absent"), list(wanted[name].shape) if name in wanted else "absent"
            if theirs != ours:
                raise MoEJaxError(
                    f"{name} is {theirs} in {self.folder}, but {ours} here. It is another model or optimiser."
                )
        restore_args = ocp.checkpoint_utils.construct_restore_args(wanted)
        item = ocp.args.PyTreeRestore(wanted, restore_args=restore_args, partial_restore=True)
        try:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
                arrays = dict(reader.restore(self._path(step), args=ocp.args.Composite(arrays=item))["arrays"])
        except Exception as error:  # tensorstore's faults come as many types.
            raise MoEJaxError(f"Step {step} in {self.folder} is damaged: {_cause(error)}.") from None
        return meta, {entry.name: entry.from_stored(arrays.pop(entry.name)) for entry in entries}

    def _meta(self, step: int) -> dict[str, Any]:
        with blaming(f"Step {step} in {self.folder} is damaged"):
            meta = read_json(self._path(step) / _META)
        if (version := meta.get("format_version")) != FORMAT_VERSION:
            raise MoEJaxError(f"{self.folder} has format version {version}, and this release reads {FORMAT_VERSION}.")
        if missing := {"lora", "shapes", "extra"} - meta.keys():
            raise MoEJaxError(f"Step {step} in {self.folder} is damaged: its meta has no {min(missing)!r}.")
        return meta

    def _read[T](self, step: int | None, read: Callable[[int], T]) -> T:
        """`read(step)`, by default of the last step. If a writer removes that one meanwhile, the new last is read."""
        self._wait()
        while present := self._steps():
            if (chosen := present[-1] if step is None else _as_step(step)) not in present:
                raise MoEJaxError(f"{self.folder} has no step {chosen}, only {present}.")
            try:
                return read(chosen)
            except MoEJaxError:
                if chosen in self._steps():
                    raise
        raise MoEJaxError(f"{self.folder} has no checkpoint.")

    def close(self) -> None:
        try:
            self._wait()
        finally:
            if self._writer is not None:
                with contextlib.suppress(OSError, ValueError):  # It would raise a failed save's error again.
                    self._writer.close()
            self._writer = None
            self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_free(folder: Path, step: int) -> None:
    if os.path.lexists(path := folder / str(step)):
        raise MoEJaxError(
            f"{path} is in the way of step {step}, and is not a checkpoint. Move it, or use a new folder."
        )


def _steps_in(folder: Path) -> list[int]:
    """The folder's step numbers, ascending. A damaged step is listed too, so that reading it can report the damage."""
    names = (name for name in (os.listdir(folder) if folder.is_dir() else ()) if re.fullmatch("0|[1-9][0-9]*", name))
    return sorted(int(name) for name in names if _is_step(folder / name))


def _is_step(path: Path) -> bool:
    return all((path / item).is_dir() for item in ("arrays", "meta"))


def _own_number(folder: Path) -> int | None:
    """The step number of a step's own folder, or None for any other. A copy under another name counts as step 0."""
    if not _is_step(folder) or not (folder / _META).exists():
        return None
    name = os.path.basename(os.path.realpath(folder))
    return int(name) if name.isdecimal() else 0


def _remove_old(folder: Path, keep: int) -> None:
    """Delete all but the last `keep` steps. A step that holds a user's files, or that is a link, stays."""
    for path in (folder / str(step) for step in _steps_in(folder)[:-keep]):
        with contextlib.suppress(MoEJaxError):
            is_ours = read_json(path / _META).keys() >= {"format_version", "lora", "shapes"}
            if is_ours and not path.is_symlink() and _CONTENTS.issuperset(os.listdir(path)):
                shutil.rmtree(path.rename(path.with_name(path.name + _UNFINISHED)))  # A reader sees all of it or none.


def _remove_unfinished(folder: Path) -> None:
    """Delete what a killed save, or a killed removal, left behind."""
    for path in folder.glob(f"*{_UNFINISHED}*"):
        is_step = re.fullmatch(f"[0-9]+{_ANY_UNFINISHED}", path.name) and path.is_dir() and not path.is_symlink()
        if is_step and _CONTENTS.issuperset(re.sub(f"{_ANY_UNFINISHED}$", "", name) for name in os.listdir(path)):
            shutil.rmtree(path)


def _moe_layers(model: nnx.Module) -> dict[str, MoE]:
    """The MoE layers, by block number in a model from `load`, and by path in any other module."""
    if isinstance(model, Model):
        return {str(index): moe for index, layer in enumerate(model.layers) if (moe := moe_in(layer)) is not None}
    return {".".join(map(str, path)): layer for path, layer in moe_layers(model, allow_stacked=True)}


def _as_step(step: Any) -> int:
    step = step.item() if getattr(step, "shape", None) == () else step
    check_count("step", step, 0)
    return step


def _as_json(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    """`extra` as plain JSON data. It is checked now, since a failure in the background would lose the step."""
    try:
        return json.loads(json.dumps(dict(extra or {}), default=lambda value: value.tolist()))
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise MoEJaxError(f"extra must be a mapping of JSON data: {error}.") from None


def _check_types(model: nnx.Module, optimizer: object) -> None:
    _moe_layers(model)  # It refuses a module that has none, unless that is a dense model from `load`.
    if not isinstance(optimizer, nnx.Optimizer | None):
        raise MoEJaxError(f"optimizer must be an nnx.Optimizer, not a {type(optimizer).__name__}.")


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    known = re.search("No space left on device|File too large|Disk quota exceeded|Permission denied", text)
    return known[0] if known else text[:300]


class _StoredArray(NamedTuple):
    """One variable of a model or an optimiser, as a training checkpoint sees it.

    Attributes:
        rows: The expert id or token id in each row, or None if they are simply in order.
        sharding: The variable's sharding. One on a single device beside sharded layers counts as replicated.
        is_saved: Whether training can have changed it. The rest comes from the published checkpoint.
        is_needed: Whether restoring a checkpoint that lacks this variable is an error.
    """

    name: str
    variable: nnx.Variable
    rows: np.ndarray | None
    sharding: jax.sharding.Sharding
    is_saved: bool = True
    is_needed: bool = True

    def logical_shape(self) -> jax.ShapeDtypeStruct:
        value, sharding = self.variable.get_value(), self.sharding
        shape, dtype = (array := _plain(value)).shape, array.dtype
        if self.rows is not None:
            shape, shares = (int(self.rows.max()) + 1, *shape[1:]), len(value) // sharding.shard_shape(shape)[0]
            if isinstance(sharding, jax.NamedSharding) and shape[0] % shares:
                sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def to_store(self) -> jax.Array:
        value = _plain(self.variable.get_value())
        return value if self.rows is None else take_rows(value, first_rows(self.rows), self.logical_shape().sharding)

    def from_stored(self, array: jax.Array) -> jax.Array:
        if _is_key(old := self.variable.get_value()):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(old))
        return array if self.rows is None else take_rows(array, self.rows, self.sharding)


def _is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _plain(value: jax.Array) -> jax.Array:
    return jax.random.key_data(value) if _is_key(value) else jax.numpy.asarray(value)


def _arrays_of(model: nnx.Module, optimizer: nnx.Optimizer | None) -> Iterator[_StoredArray]:
    """The variables of a model from `load`, or of any module that has `MoE` layers, and of its optimiser."""
    first = model if isinstance(model, Model) else moe_layers(model, allow_stacked=True)[0][1]
    whole = first.runtime.partition.sharding()
    trained = nnx.LoRAParam if isinstance(model, Model) and model.lora else nnx.Param

    def entry(name: str, variable: nnx.Variable, rows: np.ndarray | None) -> _StoredArray:
        sharding = _plain(variable.get_value()).sharding
        return _StoredArray(
            name, variable, rows, sharding if isinstance(sharding, jax.NamedSharding) else whole or sharding
        )

    tables, by_module = {}, dict(_rows_by_module(model))
    optimised = {} if optimizer is None else dict(_named(nnx.state(model, optimizer.wrt)))
    for name, variable in _named(model):
        if not isinstance(variable, Table | PackedWeight):
            rows = next((rows for start, rows in by_module.items() if name.startswith(start)), None)
            if variable.get_metadata("dims", ())[:1] != ("experts",) and not has_token_rows(variable):
                rows = None
            tables[name] = None if rows is None or np.array_equal(rows, np.arange(len(rows))) else rows
            is_needed = isinstance(variable, trained | SelectionBias)
            is_saved = is_needed or is_callers(variable) or name in optimised
            yield entry(f"model.{name}", variable, tables[name])._replace(is_saved=is_saved, is_needed=is_needed)
    for name, variable in () if optimizer is None else _named(nnx.state(optimizer)):
        endings = (name.split(".", start)[-1] for start in range(name.count(".") + 1))
        rows = next((tables[ending] for ending in endings if ending in tables), None)
        has_rows = rows is not None and variable.shape[:1] == rows.shape
        yield entry(f"optimizer.{name}", variable, rows if has_rows else None)


def _named(tree: nnx.Module | nnx.State) -> Iterator[tuple[str, nnx.Variable]]:
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        if isinstance(leaf, nnx.Variable) and jax.tree.leaves(leaf):  # A masked optimiser has empty placeholders.
            yield jax.tree_util.keystr(path, simple=True, separator="."), leaf


def _rows_by_module(model: nnx.Module) -> Iterator[tuple[str, np.ndarray]]:
    """For each expert stack and vocabulary: the prefix of its weights' names, and the id in each of its rows."""
    for path, module in nnx.iter_modules(model):
        start = "".join(f"{key}." for key in path)
        if isinstance(module, TokenTable):
            yield start, vocabulary_rows(module)
        elif isinstance(module, MoE) and module.slots is not None:
            if (slots := slots_of(module)).ndim > 1:
                raise MoEJaxError("Stacked MoE layers that have spare slots cannot be saved. Put them in an nnx.List.")
            yield f"{start}experts.", slots
