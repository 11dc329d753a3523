"""Writing a model's LoRA adapters as a folder that PEFT loads."""

import contextlib
from typing import Any

import jax
import numpy as np

from moe_jax.checkpoint import peft_names as names
from moe_jax.checkpoint.copying import first_rows
from moe_jax.checkpoint.export import check_ordinary
from moe_jax.checkpoint.new_folder import NewFolder, check_target
from moe_jax.errors import MoEJaxError
from moe_jax.files import PathName, as_path
from moe_jax.models.decoder import Model
from moe_jax.models.linear import Linear
from moe_jax.moe.finding import slots_of
from moe_jax.moe.layer import MoE
from moe_jax.moe.weights import Adapter
from moe_jax.sharding import hosts

type Factors = tuple[np.ndarray, np.ndarray]

# transformers holds a multimodal model's decoder one module deeper. But `AutoModelForCausalLM` makes Qwen3.5's decoder
# alone, so its adapters are written under both names. PEFT passes over the ones that its model lacks.
_LAYERS, _DEEPER = "model.layers.", "model.language_model.layers."
_STARTS = {"kimi_k25": [_DEEPER], "qwen3_5_moe": [_LAYERS, _DEEPER]}


def export_adapter(model: Model, folder: PathName) -> None:
    """Write the adapters, in float32, for `peft.PeftModel.from_pretrained` or `load(adapter=folder)`.

    The folder appears whole or not at all. Every host must call this, and the first writes.
    """
    if not isinstance(model, Model) or model.lora is None:
        raise MoEJaxError("export_adapter takes a model that has LoRA adapters. Give it some with add_lora.")
    check_ordinary(model, "exported")
    target = as_path(folder)
    hosts.on_first(lambda: check_target(target))
    factors, modules, parameters = dict[str, Factors](), set[str](), set[str]()
    for index, block in enumerate(model.layers):
        for name, linear in vars(block.attention).items():
            if isinstance(linear, Linear) and linear.lora is not None:
                module = names.module_at(model, f"layers.{index}.attention.{name}.weight")
                factors[module] = _on_host(linear.lora)
                modules.add(module.partition(".")[2])
        if block.moe is not None and block.moe.experts.lora is not None:
            module, interleaved = names.fused_experts(model, index)
            factors[f"{module}.base_layer"], factors[module] = _fused_factors(block.moe, interleaved)
            parameters |= {f"{module.partition('.')[2]}.{name}" for name in (names.GATE_UP, names.DOWN)}

    tensors = {
        f"{names.PREFIX}{start}{module}.lora_{letter}.weight": np.ascontiguousarray(factor)
        for start in _STARTS.get(model.model_type or "", [_LAYERS])
        for module, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    with contextlib.closing(NewFolder(target)) as draft:
        hosts.on_first(lambda: draft.add(tensors, names.WEIGHTS))
        hosts.on_first(lambda: draft.finish({names.CONFIG: _config(model, modules, parameters)}))


def _on_host(adapter: Adapter) -> Factors:
    return jax.device_get(hosts.start_fetch((adapter.a[...], adapter.b[...])))


def _fused_factors(layer: MoE, interleaved: bool) -> tuple[Factors, Factors]:
    """The factors of `gate_up_proj`, with the gate's and the up projection's side by side, and of `down_proj`."""
    assert layer.experts.lora is not None
    experts = first_rows(slots_of(layer))
    (gate_a, gate_b), (up_a, up_b), (down_a, down_b) = (
        [factor[experts] for factor in _on_host(layer.experts.lora[name])] for name in ("gate", "up", "down")
    )
    count, width, rank = gate_b.shape
    b, (gate_rows, up_rows) = (
        np.zeros((count, 2 * width, 2 * rank), np.float32),
        names.gate_and_up_rows(width, interleaved),
    )
    b[:, gate_rows, :rank], b[:, up_rows, rank:] = gate_b, up_b
    return names.stacked(np.concatenate([gate_a, up_a], 1), b), names.stacked(down_a, down_b)


def _config(model: Model, modules: set[str], parameters: set[str]) -> dict[str, Any]:
    assert model.lora is not None
    rank, alpha, _ = model.lora
    hub_id, folder = model.origin and model.origin.hub_id, None if model.config_json else model.folder
    return {
        "base_model_name_or_path": hub_id or (folder and str(folder)),
        "revision": folder.name if hub_id and folder else None,  # The hub's cache names a snapshot by its commit.
        "peft_type": "LORA",
        "peft_version": ".".join(map(str, names.FIRST_VERSION)),
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
        "rank_pattern": {names.GATE_UP: 2 * rank} if parameters else {},
        "alpha_pattern": {names.GATE_UP: 2 * alpha} if parameters else {},
    }
