"""Writing a model as Hugging Face safetensors, in a new folder that appears whole or not at all."""

import contextlib
import dataclasses
import fcntl
import functools
import itertools
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.checkpoint.copying import first_rows, rows_of
from moe_jax.checkpoint.reading.formats import SETTINGS_FILES, add_settings_file, settings_of
from moe_jax.checkpoint.reading.hub import INDEX, SMALL_FILES, tokenizer_code
from moe_jax.checkpoint.reading.matching import WeightFinder, as_published
from moe_jax.checkpoint.reading.ngrams import files_of, table_paths
from moe_jax.checkpoint.reading.shards import values_of_view
from moe_jax.checkpoint.reading.source import Source, config_of, source_of_fields
from moe_jax.checkpoint.reading.tensors import FLOATS, open_tensors, tensors_under
from moe_jax.checkpoint.reading.views import count_parts, rows_of_part
from moe_jax.checkpoint.reading.weights import StoredWeights
from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.checkpoint.stand_ins import as_stand_in, scaled
from moe_jax.checkpoint.writing.packed import PackedWriter
from moe_jax.errors import MoEJaxError
from moe_jax.files import PathName, as_path, blaming, check_creatable, make_folder, writing
from moe_jax.models import parts
from moe_jax.models.block import TokenRoutes
from moe_jax.models.decoder import Model
from moe_jax.models.families import Family, Stored
from moe_jax.models.lora import is_added
from moe_jax.moe.layer import disabled_experts
from moe_jax.moe.runtime import as_dtype
from moe_jax.moe.weights import Adapter, adapter_of
from moe_jax.progress import track
from moe_jax.quant.packed import Packed
from moe_jax.sharding import hosts

logger = logging.getLogger(__name__)

_PREFIX, _LOCK = ".moe_jax.", ".lock"  # Of the hidden folder of an export in progress, and of its lock file.
_NOTICEABLE = 0.05  # A rounding error, as a share of what the adapters add to the weights.


def check_ordinary(model: Model, action: str) -> None:
    """Refuse a model that holds one of the caller's own modules."""
    for path, module in nnx.iter_modules(model):
        if path and not type(module).__module__.startswith("moe_jax.") and not isinstance(module, nnx.List | nnx.Dict):
            raise MoEJaxError(
                f"{'.'.join(map(str, path))} is a {type(module).__name__}, which a config.json cannot describe, so the "
                f"model cannot be {action}. Put the original back first."
            )


def export(
    model: Model, folder: PathName, *, dtype: DTypeLike | None = None, packed: bool = False, progress: bool = True
) -> None:
    """Write a folder that `load` and transformers read, with LoRA adapters merged in.

    The folder appears whole or not at all. Every host must call this, and the first writes.

    Args:
        dtype: By default the model's `param_dtype`, or float32 if that would round away some of the adapters' change.
        packed: Keep quantised weights packed, in compressed-tensors' layout. By default they are expanded.
        progress: Show a bar on stderr, if that is a terminal.
    """
    write_model(model, folder, dtype=dtype, packed=packed, progress=progress)


def write_model(
    model: Model,
    folder: PathName,
    *,
    dtype: DTypeLike | None = None,
    packed: bool = False,
    progress: bool = True,
    loaded: Callable[[list[Site]], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> None:
    """`export`, for a model whose weights may be only shapes.

    Args:
        loaded: Is given each group of weights, such as a layer or a table. They are fetched and written inside it.
    """
    if not isinstance(model, Model):
        raise MoEJaxError(f"export takes a model from moe_jax.load, not a {type(model).__name__}.")
    target, given = as_path(folder), None if dtype is None else as_dtype("dtype", dtype)
    fields = config_of(model)
    hosts.on_first(lambda: check_target(target))
    check_ordinary(model, "exported")
    for index, block in enumerate(model.layers):
        if block.moe is not None and (experts := disabled_experts(block.moe)):
            raise MoEJaxError(
                f"Layer {index} has the disabled experts {experts}, which a config.json cannot say. Enable them with "
                "disable_experts([]), or keep the model with Checkpoints."
            )
    source = source_of_fields(fields, model.folder, model.config.num_layers)
    weights = [site for site in sites(model) if not is_added(site.path)]
    groups = [list(group) for _, group in itertools.groupby(weights, lambda site: site.path.split(".")[:2])]
    quantised = [site for site in weights if packed and isinstance(site.variable.get_value(), Packed)]
    if adapted := next(filter(_adapter_of, quantised), None):
        raise MoEJaxError(
            f"{adapted.path} is packed, so its LoRA adapter cannot be merged into it. Export without packed=True and "
            "then quantise that folder, or write the adapter alone with export_adapter."
        )
    progress = progress and jax.process_index() == 0
    kind = _type_to_write(model, weights, given, progress)
    # Random weights have no origin.
    find = model.origin.places.__getitem__ if model.origin else WeightFinder(source, open_tensors(source)).find
    if source.config.tie_embeddings and model.head is not None:  # `add_lora` has untied it.
        find = functools.partial(_with_new_head, find, source.family.new_place("head.weight", source.config))
    config, factors = _config(fields, model, source.family, kind.name), dict[str, float]()
    if source.family.stand_in and any(site.kind == "experts" for site in quantised):
        stand_in = source.family.stand_in(source_of_fields(config).fields, model.config)  # With its family's defaults.
        config, factors = as_stand_in(config, stand_in), stand_in.factors
        logger.info("So that transformers can read it, it is saved as an equivalent %s.", config["model_type"])
        find = functools.partial(_first_place, source_of_fields(config))
    writer = PackedWriter(model, quantised, source_of_fields(config).family, find) if quantised else None
    with contextlib.closing(NewFolder(target)) as draft:
        if model.vision is None and source.family.skipped:  # First, so that a missing shard is found at once.
            hosts.on_first(lambda: draft.add(_unloaded_tensors(model, source, kind)))
        for group in track(groups, "Exporting", progress):
            with loaded(group):
                hosts.on_first(functools.partial(draft.add, as_stored(model, group, find, kind, writer, factors)))
        hosts.on_first(lambda: _add_ngram_tables(model, find, kind, draft))
        if writer:
            config["quantization_config"] = writer.settings()
        if (origin := model.folder) is not None:
            hosts.on_first(lambda: draft.copy_small_files(origin))
        hosts.on_first(lambda: draft.finish({INDEX: draft.index, "config.json": config}))
    if writer and jax.process_index() == 0 and (obstacle := writer.obstacle_to_transformers()):
        logger.warning(
            "transformers cannot read %s, so do not load this folder with it. It reads an export that is not packed.",
            obstacle,
        )


def _add_ngram_tables(model: Model, find: Callable[[str], Stored], dtype: np.dtype, draft: "NewFolder") -> None:
    for index, block in enumerate(model.layers):
        if block.ngrams is not None and block.ngrams.table is not None:
            names = [find(path).name for path in table_paths(index)]
            for tensors in files_of(block.ngrams.table, block.ngrams.config, names, dtype):
                draft.add(tensors)


def _with_new_head(find: Callable[[str], Stored], head: Stored, path: str) -> Stored:
    return head if path == "head.weight" else find(path)


def _first_place(source: Source, path: str) -> Stored:
    return source.family.places(path, source.config)[0]


def _type_to_write(model: Model, weights: list[Site], given: np.dtype | None, progress: bool) -> np.dtype:
    """The export's dtype. A bfloat16 model widens to float32, never to float16, in which readers may overflow."""
    kind, wide = model.runtime.param_dtype if given is None else given, np.dtype("float32")
    if kind == wide or model.lora is None:
        return kind
    if (loss := _rounding_loss(track(weights, "Choosing the type", progress), kind)) <= _NOTICEABLE:
        return kind
    message = f"Rounding to {kind.name} moves the weights by {loss:.0%} of what the adapters add to them."
    if given is None:
        logger.info("%s So the export is in float32.", message)
        return wide
    logger.warning("%s Export as float32 to keep it all.", message)
    return kind


def _unloaded_tensors(model: Model, source: Source, dtype: np.dtype) -> dict[str, np.ndarray]:
    """The tensors that the family skips, such as Qwen's MTP layer, to export too. Packed ones are dequantised."""
    folder, origin = model.folder, model.origin
    if folder is None or (model.config_json and not any(folder.glob("*.safetensors"))):
        return {}  # The model was created from a config alone.
    if origin and origin.hub_id:  # A model with fewer layers did not fetch them.
        source = dataclasses.replace(source, hub_id=origin.hub_id)
    names = ", ".join(f"{prefix}*" for prefix in source.family.skipped)
    with blaming(f"The export copies the tensors {names} from {folder}, and cannot read them"):
        tensors = tensors_under(source, source.family.skipped)
        add_settings_file(source.fields, folder)
        stored, found = StoredWeights(tensors, settings_of(source.fields)), {}
        for name, shape in stored.packed_shapes().items():
            views = stored.views(name, shape) if len(shape) == 3 else [stored.view(name, shape)]
            found[name] = np.stack([values_of_view(view).astype(dtype) for view in views]).reshape(shape)
        left = (tensors[name] for name in sorted(tensors.keys() - stored.used))
        return found | {one.name: stored.array(one.name, one.shape, [*FLOATS, "I32", "I64"]) for one in left}


def _config(fields: dict[str, Any], model: Model, family: Family, dtype: str) -> dict[str, Any]:
    layers = model.config.num_layers
    for section in (fields, fields.get("text_config") or {}):
        section.pop("quantization_config", None)
        section.pop("expert_dtype", None)
        section.pop("auto_map", None)  # It names the publisher's code, which is not copied.
        changes = {"num_nextn_predict_layers": 0, "torch_dtype": dtype, "dtype": dtype}
        changes["tie_word_embeddings"] = model.config.tie_embeddings
        section |= {name: value for name, value in changes.items() if name in section}
        section |= {
            name: value[:layers]
            for name, value in section.items()
            if name.endswith(("_types", "_pattern")) and isinstance(value, list | str)
        }
    fields |= {"dtype": dtype, "tie_word_embeddings": model.config.tie_embeddings}
    (text := fields.get("text_config") or fields)["num_hidden_layers"] = layers
    if family.cut_fields:
        family.cut_fields(text, layers)
    parts.cut(fields, layers)
    if fields["model_type"] == "kimi_k2":  # transformers knows this architecture only by DeepSeek's name.
        fields["model_type"] = "deepseek_v3"
    if (written := source_of_fields(fields).config).num_layers != layers:
        raise MoEJaxError(f"A config of {model.model_type} cannot say {layers} layers: it must read num_hidden_layers.")
    if written.window_of(layers - 1) != model.config.window_of(layers - 1):
        raise MoEJaxError(f"A config of {model.model_type} cannot end with layer {layers - 1}. Keep other num_layers.")
    return fields


def _expanded(weight: Packed) -> np.ndarray:
    """A packed weight's values in float32, dequantised a matrix at a time."""
    each = [weight[i] for i in range(len(weight))] if len(weight.shape) == 3 else [weight]
    return np.stack([values_of_view(one) for one in each]).reshape(weight.shape)


def _adapter_of(site: Site) -> Adapter | None:
    return adapter_of(site.module, site.name)


def _on_host(variable: nnx.Variable) -> np.ndarray:
    """A weight's values, dequantised if it is packed. Every host must call this."""
    value = jax.device_get(hosts.start_fetch(variable.get_value()))
    return _expanded(value) if isinstance(value, Packed) else value


def _merged(site: Site) -> tuple[np.ndarray, np.ndarray | None]:
    """A weight on the host with its LoRA merged in, and the change that made or None. Every host must call this."""
    value, adapter = _on_host(site.variable), _adapter_of(site)
    if adapter and (change := adapter.scale * (_on_host(adapter.b) @ _on_host(adapter.a))).any():
        return value.astype(np.float32) + change, change
    return value, None


def _changed(weights: Iterable[Site]) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """As `_merged`, for each weight that has an adapter or is one of `modules_to_save`."""
    for site in weights:
        if isinstance(site.variable, nnx.LoRAParam):
            value = _on_host(site.variable)
            yield value, value - _on_host(site.module.frozen[site.name])  # type: ignore[attr-defined]
        elif _adapter_of(site):
            yield _merged(site)


def _rounding_loss(weights: Iterable[Site], dtype: np.dtype) -> float:
    """The norm of what rounding would do to the merged weights, over the norm of what their adapters add to them."""
    lost = added = 0.0
    for value, change in _changed(weights):
        if change is not None:
            added += float(np.square(change).sum())
            lost += float(np.square(value.astype(dtype).astype(np.float32) - value).sum())
    return (lost / added) ** 0.5 if added else 0.0


def as_stored(
    model: Model,
    group: list[Site],
    find: Callable[[str], Stored],
    dtype: np.dtype,
    writer: PackedWriter | None = None,
    factors: Mapping[str, float] = MappingProxyType({}),
) -> dict[str, np.ndarray]:
    """The tensors for a group of weights, by name, each times any factor for its path. Every host must call this."""
    tensors, transposed, packed = dict[str, np.ndarray](), set[str](), dict[str, Packed]()
    for site in group:
        if writer and isinstance(weight := site.variable.get_value(), Packed):
            weight = jax.device_get(hosts.start_fetch(weight))
            packed[site.path] = scaled(weight, factors.get(site.path, 1))
            continue
        values = scaled(_values(model, site, dtype), factors.get(site.path, 1))
        if (tower := model.config.vision) and site.path.startswith("vision."):
            tensors.update([as_published(tower, site.path.removeprefix("vision."), values)])
            continue
        place = find(site.path)
        if "{expert}" in place.name:
            tensors |= {place.name.replace("{expert}", str(expert)): matrix for expert, matrix in enumerate(values)}
            continue
        if place.part:
            axis = int(site.variable.dims[0] == "experts")  # That of the outputs.
            shape = (*values.shape[:axis], count_parts(place.part) * values.shape[axis], *values.shape[axis + 1 :])
            whole = tensors.setdefault(place.name, np.empty(shape, dtype))
            whole.swapaxes(0, axis)[rows_of_part(place.part, values.shape[axis])] = values.swapaxes(0, axis)
        else:
            tensors[place.name] = values.reshape(place.shape or values.shape)
        if place.transposed:
            transposed.add(place.name)
    tensors |= writer.tensors(packed) if writer else {}
    return {name: np.ascontiguousarray(x.swapaxes(-1, -2) if name in transposed else x) for name, x in tensors.items()}


def _values(model: Model, site: Site, dtype: np.dtype) -> np.ndarray:
    value, _ = _merged(site)
    if isinstance(site.variable, TokenRoutes):
        return value.astype(np.int64)
    if not site.variable.get_metadata("exact", False):
        value = value.astype(dtype)
    return value if (rows := rows_of(model, site)) is None else value[first_rows(rows)]


def check_target(target: Path) -> None:
    """Raise unless a `NewFolder` could take this name."""
    real = Path(os.path.realpath(target))
    with writing(target):
        if real.exists() and (not real.is_dir() or any(real.iterdir())):
            raise MoEJaxError(f"{target} already exists. Export to a new folder.")
    if real.is_mount() or real == Path.cwd():
        raise MoEJaxError(f"{target} is in use, so it cannot be replaced by the export. Name a new folder inside it.")
    check_creatable(target)


class NewFolder:
    """An export in progress: a hidden, locked folder beside the target, which `finish` renames to the target."""

    def __init__(self, target: Path) -> None:
        self._target = Path(os.path.realpath(target))
        self._folder = self._target.with_name(_PREFIX + uuid.uuid4().hex)
        self._lock: IO[bytes] | None = None
        self._files = 0
        self.index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}  # Of the tensors so far.

    def add(self, tensors: dict[str, np.ndarray], name: str | None = None) -> None:
        """Write the tensors as one safetensors file, which by default is named by its number."""
        if not tensors:
            return
        if not self._files:
            _remove_abandoned(self._folder.parent)
            make_folder(self._folder)
            with contextlib.suppress(OSError):  # Where a file system has no locks, nobody removes the folder either.
                self._lock = _locked(self._folder)
        self._files += 1
        name = name or f"model-{self._files:05}.safetensors"
        self.index["weight_map"] |= dict.fromkeys(tensors, name)
        self.index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
        try:
            safetensors.numpy.save_file(tensors, self._folder / name, {"format": "pt"})
        except (OSError, safetensors.SafetensorError) as error:
            raise MoEJaxError(f"Cannot write {self._target}: {error}.") from None

    def copy_small_files(self, source: Path) -> None:
        """Copy what goes beside the weights, but for the source's quantisation settings."""
        paths = (path for pattern in (*SMALL_FILES, *tokenizer_code(source)) for path in source.glob(pattern))
        with writing(self._target):
            for path in paths:
                if path.is_file() and path.name not in SETTINGS_FILES:
                    (copy := self._folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, copy)

    def finish(self, json_files: dict[str, Any]) -> None:
        folder = self._folder
        with writing(self._target):
            for name, content in json_files.items():
                (folder / name).write_text(json.dumps(content, indent=1))
            for path in folder.glob("*.safetensors"):  # The library makes them private, whatever the umask.
                shutil.copymode(folder / name, path)
            if self._target.exists():
                shutil.copymode(self._target, folder)
            folder.replace(self._target)
            (self._target / _LOCK).unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._lock is not None:
            self._lock.close()


def _locked(folder: Path) -> IO[bytes]:
    """The folder's lock file, open and locked. It raises if another process holds the lock; a kill releases it."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(folder / _LOCK, "ab"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.pop_all()
    return file


def _remove_abandoned(parent: Path) -> None:
    """Remove the hidden folders of killed exports. An empty one is left, since it may still be taking its lock."""
    for folder in parent.glob(_PREFIX + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError):
            if not folder.is_symlink() and set(os.listdir(folder)) - {_LOCK}:
                with _locked(folder):
                    shutil.rmtree(folder)
