"""Writing LoRA adapters in PEFT's format."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoint.copying import first_rows, rows_of
from moe_jax.checkpoint.reading.gguf.names import TENSOR_INDEX
from moe_jax.checkpoint.reading.peft_names import (
    CONFIG,
    DOWN,
    FIRST_VERSION,
    GATE_UP,
    HEAD,
    IN_A_TOWER,
    PREFIX,
    WEIGHTS,
    Pair,
    full_names,
    layer_of,
    places_of,
    stacked,
)
from moe_jax.checkpoint.reading.views import rows_of_part
from moe_jax.checkpoint.skeleton import Site, sites
from moe_jax.checkpoint.writing.export import NewFolder, as_stored, check_ordinary, check_target
from moe_jax.errors import MoEJaxError
from moe_jax.files import PathName, as_path
from moe_jax.models.decoder import Model
from moe_jax.models.families import Stored
from moe_jax.models.lora import is_added, lora_settings
from moe_jax.models.lora_targets import weights_of
from moe_jax.moe.routing import Router
from moe_jax.moe.weights import adapter_of
from moe_jax.sharding import hosts


def export_adapter(model: Model, folder: PathName) -> None:
    """Write the adapters and any `modules_to_save`, in float32, for `peft.PeftModel.from_pretrained` or `load`.

    The folder appears whole or not at all. Every host must call this, and the first writes.
    """
    if not isinstance(model, Model) or model.lora is None:
        raise MoEJaxError("export_adapter takes a model that has LoRA adapters. Give it some with add_lora.")
    check_ordinary(model, "exported")
    target = as_path(folder)
    hosts.on_first(lambda: check_target(target))
    weights = [site for site in sites(model) if not is_added(site.path) and not site.path.startswith("vision.")]
    places = {site.path: places_of(model, site.path)[0] for site in weights}

    # PEFT saves a module whole, with all that is in it. Any adapters in there are merged.
    saved = {places[weight.path].name.rpartition(".")[0] for weight in weights_of(model) if weight.is_saved}
    saved = {module for module in saved if not module.startswith(_insides(saved))}
    is_whole = {path: place.name.startswith(_insides(saved)) for path, place in places.items()}
    whole = [site for site in weights if is_whole[site.path]]
    tensors = as_stored(model, whole, places.__getitem__, np.dtype("float32"))

    adapted = collections.defaultdict[str, list[Site]](list)
    for site in weights:
        if adapter_of(site.module, site.name) and not is_whole[site.path]:
            adapted[places[site.path].name].append(site)
    modules, parameters = set[str](), set[str]()
    for key, parts in adapted.items():
        a, b = _factors(model, parts, places.__getitem__)
        module = key.removesuffix(".weight")
        if a.ndim == 3:  # Each parameter of the experts has a wrapper, and that of `down_proj` is the outer one.
            module, (a, b) = key.rpartition(".")[0] + ".base_layer" * (not key.endswith(DOWN)), stacked(a, b)
        if parts[0].path == "embedding.weight":
            tensors |= {f"{module}.lora_embedding_A": b.T, f"{module}.lora_embedding_B": a.T}
        else:
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        if key.endswith(".weight") and not isinstance(parts[0].module, Router):
            modules.add(module)
        else:
            parameters.add(key)
        if parts[0].path == "embedding.weight" and model.head is None:
            tensors |= {f"{HEAD}.lora_A.weight": a, f"{HEAD}.lora_B.weight": b}
            modules.add(HEAD)
    if model.head is None and is_whole["embedding.weight"]:
        tensors[f"{HEAD}.weight"] = tensors[places["embedding.weight"].name]
        saved.add(HEAD)

    named = {PREFIX + name: np.ascontiguousarray(x) for key, x in tensors.items() for name in full_names(model, key)}
    with contextlib.closing(NewFolder(target)) as draft:
        hosts.on_first(lambda: draft.add(named, WEIGHTS))
        hosts.on_first(lambda: draft.finish({CONFIG: _config(model, modules, parameters, saved)}))


def _insides(modules: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{module}." for module in modules)


def _factors(model: Model, parts: list[Site], place_of: Callable[[str], Stored]) -> Pair:
    """The factors for one of transformers' matrices. If it is a gate and an up projection, theirs are side by side."""
    pairs = []
    for site in sorted(parts, key=lambda site: site.name):
        adapter, rows = adapter_of(site.module, site.name), rows_of(model, site)
        assert adapter is not None
        a, b = jax.device_get(hosts.start_fetch((adapter.a[...], adapter.b[...])))
        if rows is not None:
            a, b = a[first_rows(rows)] if a.ndim == 3 else a, b[first_rows(rows)]
        if part := place_of(site.path).part:
            both = np.zeros((*b.shape[:-2], 2 * b.shape[-2], b.shape[-1]), np.float32)
            both[..., rows_of_part(part, b.shape[-2]), :], b = b, both
        pairs.append((a, b))
    return np.concatenate([a for a, _ in pairs], -2), np.concatenate([b for _, b in pairs], -1)


def _config(model: Model, modules: set[str], parameters: set[str], saved: set[str]) -> dict[str, Any]:
    def in_full(keys: set[str]) -> list[str]:
        return sorted(name for key in keys for name in full_names(model, key))

    def targets(keys: set[str]) -> list[str]:
        """One name serves for all the layers, unless some layers may have that module saved whole."""
        if any(layer_of(module) is not None for module in saved):
            return in_full(keys)
        return sorted({key if layer_of(key) is None else key.partition(".")[2] for key in keys})

    settings, is_fused = lora_settings(model) or {}, any(key.endswith(GATE_UP) for key in modules | parameters)
    hub_id, folder = model.origin and model.origin.hub_id, None if model.config_json else model.folder
    if folder and (folder / TENSOR_INDEX).exists():  # PEFT cannot load a GGUF as the base.
        hub_id = folder = None
    return {
        "base_model_name_or_path": hub_id or (folder and str(folder)),
        "revision": folder.name if hub_id and folder else None,  # The hub's cache names a snapshot by its commit.
        "peft_type": "LORA",
        "peft_version": ".".join(map(str, FIRST_VERSION)),
        "task_type": "CAUSAL_LM",
        "r": settings["rank"],
        "lora_alpha": settings["alpha"],
        "lora_dropout": 0.0,
        "target_modules": targets(modules),
        "exclude_modules": IN_A_TOWER,
        "target_parameters": targets(parameters) or None,
        "modules_to_save": in_full(saved) or None,
        "ensure_weight_tying": settings.get("ensure_weight_tying", False),
        "rank_pattern": {GATE_UP: 2 * settings["rank"]} if is_fused else {},
        "alpha_pattern": {GATE_UP: 2 * settings["alpha"]} if is_fused else {},
    }
