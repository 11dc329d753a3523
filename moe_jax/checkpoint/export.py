"""Writing a model as Hugging Face safetensors."""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from jax.typing import DTypeLike

from moe_jax.checkpoint.copying import first_rows, rows_of
from moe_jax.checkpoint.matching import Matcher, rows_of_part
from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.checkpoint.source import SMALL_FILES, open_source
from moe_jax.checkpoint.tensors import INDEX, open_tensors
from moe_jax.errors import MoEJaxError
from moe_jax.files import PathName, check_writable, make_folder, read_json, writing
from moe_jax.models.decoder import Model
from moe_jax.moe.routing import SelectionBias
from moe_jax.moe.runtime import as_dtype
from moe_jax.quant.packed import Packed, expand
from moe_jax.sharding import hosts


def check_exportable(source: Path | None, target: Path) -> None:
    """What can be refused before the model is trained."""
    if source is None:
        raise MoEJaxError("Only a model that was loaded from a checkpoint can be exported: its config.json is needed.")
    real = Path(os.path.realpath(target))
    with writing(target):
        if real.exists() and (not real.is_dir() or any(real.iterdir())):
            raise MoEJaxError(f"{target} already exists. Export to a new folder.")
    if real.is_mount() or real == Path.cwd():
        raise MoEJaxError(f"{target} is in use, so it cannot be replaced by the export. Name a new folder inside it.")
    check_writable(target)


def export(model: Model, folder: PathName, *, dtype: DTypeLike | None = None) -> None:
    """Write a folder that `load` and transformers read, with LoRA adapters merged in and packed weights expanded.

    It appears whole or not at all. Every host must call this, and the first writes.

    Args:
        dtype: By default, the model's `param_dtype`.
    """
    target, kind = Path(folder).expanduser(), model.runtime.param_dtype if dtype is None else as_dtype("dtype", dtype)
    check_exportable(model.folder, target)
    assert model.folder
    source = open_source(model.folder)
    matcher, writes = Matcher(source, open_tensors(source)), jax.process_index() == 0
    weights = [site for site in sites(model) if not isinstance(site.variable, nnx.LoRAParam)]
    make_folder(target.parent)
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            (draft := Path(scratch) / "model").mkdir()
            index: dict[str, str] = {}
            for number, (_, group) in enumerate(itertools.groupby(weights, lambda site: site.path.split(".")[:2]), 1):
                tensors, name = _as_stored(model, matcher, group, kind), f"model-{number:05}.safetensors"
                index |= dict.fromkeys(tensors, name)
                if writes:
                    safetensors.numpy.save_file(tensors, draft / name, {"format": "pt"})
            for path in (path for pattern in SMALL_FILES for path in model.folder.glob(pattern)):
                shutil.copyfile(path, draft / path.name)
            (draft / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}, indent=1))
            (draft / "config.json").write_text(
                json.dumps(_config(read_json(draft / "config.json"), model, kind.name), indent=1)
            )
            if writes:
                draft.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise MoEJaxError(f"Cannot write {target}: {error}.") from None


def _config(fields: dict[str, Any], model: Model, dtype: str) -> dict[str, Any]:
    layers = model.config.num_layers
    for section in (fields, fields.get("text_config") or {}):
        section.pop("quantization_config", None)
        section.pop("auto_map", None)  # It names the publisher's code, which is not copied.
        changes = {"num_hidden_layers": layers, "num_nextn_predict_layers": 0, "torch_dtype": dtype, "dtype": dtype}
        section |= {name: value for name, value in changes.items() if name in section}
        section |= {
            name: value[:layers]
            for name, value in section.items()
            if name.endswith("_types") and isinstance(value, list)
        }
    if fields["model_type"] == "kimi_k2":  # transformers knows this architecture only by DeepSeek's name.
        fields["model_type"] = "deepseek_v3"
    return fields


def _as_stored(model: Model, matcher: Matcher, group: Iterable[Site], dtype: np.dtype) -> dict[str, np.ndarray]:
    """Under the names, and in the arrangement, of the checkpoint that the model came from."""
    tensors, transposed = dict[str, np.ndarray](), set[str]()
    for site in group:
        place, values = matcher.find(site.path), _values(model, site)
        values = values if isinstance(site.variable, SelectionBias) else values.astype(dtype)
        if "{expert}" in place.name:
            tensors |= {place.name.replace("{expert}", str(expert)): matrix for expert, matrix in enumerate(values)}
            continue
        if place.part:
            whole = tensors.setdefault(
                place.name, np.empty((len(values), 2 * values.shape[1], *values.shape[2:]), dtype)
            )
            whole[:, rows_of_part(place.part, values.shape[1])] = values
        else:
            tensors[place.name] = values
        transposed |= {place.name} if place.transposed else set()
    return {name: np.ascontiguousarray(x.swapaxes(-1, -2) if name in transposed else x) for name, x in tensors.items()}


def _values(model: Model, site: Site) -> np.ndarray:
    value, lora = site.variable.get_value(), getattr(site.module, "lora", None)
    adapter = (
        lora if site.name == "weight" else lora[site.name] if isinstance(lora, nnx.Dict) and site.name in lora else None
    )
    value, factors = jax.device_get(hosts.start_fetch((value, adapter and (adapter.b[...], adapter.a[...]))))
    if isinstance(value, Packed):
        each = [value[i] for i in range(len(value))] if len(value.shape) == 3 else [value]
        value = np.stack([jax.jit(expand, static_argnums=1)(one, np.float32) for one in each]).reshape(value.shape)
    if adapter:
        value = value.astype(np.float32) + adapter.scale * (factors[0] @ factors[1])
    return value if (rows := rows_of(model, site)) is None else value[first_rows(rows)]
