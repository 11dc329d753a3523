"""Reading and writing LoRA adapters in PEFT's format.

A model's adapters all have one rank and one scale. So on reading, the file's are padded with zeros to the largest of
its ranks, and any other scale goes into `b`. Adapters that the file lacks start as new ones, and change nothing.
"""

import collections
import contextlib
import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from moe_jax.checkpoint.copying import first_rows
from moe_jax.checkpoint.reading.gguf.names import TENSOR_INDEX
from moe_jax.checkpoint.reading.shards import read_weight
from moe_jax.checkpoint.reading.tensors import FLOATS, Tensor, digest_of, read_file
from moe_jax.checkpoint.reading.views import rows_of_part
from moe_jax.checkpoint.writing.export import NewFolder, check_ordinary, check_target
from moe_jax.errors import MoEJaxError
from moe_jax.files import PathName, as_path, blaming, read_json
from moe_jax.models import families
from moe_jax.models.block import projections_of
from moe_jax.models.decoder import Model
from moe_jax.models.families import Stored
from moe_jax.models.families.family import Fields
from moe_jax.models.lora import add_lora
from moe_jax.moe.layer import MoE, slots_of
from moe_jax.moe.weights import Adapter
from moe_jax.sharding import hosts

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_GATE_UP, _UP, _DOWN = "gate_up_proj", "up_proj", "down_proj"  # Experts with no gate have the second for the first.
_FIRST_VERSION = (0, 19, 1)  # The oldest PEFT whose layout this is. Older ones transpose the experts' factors.
_IN_A_TOWER = r"(.*\.)?(vision_tower|visual|audio_tower)\..*"  # Its modules may be named as the decoder's are.
_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")

# Settings that are applied, only affect training, or show in the tensors. Any other must be off.
_ACCEPTED = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "bias", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("inference_mode", "eva_config", "megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other initialisations change the base's weights.

type _Pair = tuple[np.ndarray, np.ndarray]  # The factors `a` and `b`, with no scale.


class _Factors(NamedTuple):
    """A LoRA's factors, `a` of `[..., rank, in]` and `b` of `[..., out, rank]`. It adds `scale * b @ a`."""

    a: np.ndarray
    b: np.ndarray
    scale: float


class PeftAdapter:
    """A memory-mapped adapter in PEFT's format, with the `lora`, `digest` and `restore` of `Checkpoints`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._fields = folder, Fields(read_json(folder / CONFIG))
        if not (folder / _WEIGHTS).exists():
            raise MoEJaxError(f"{folder} has no {_WEIGHTS}. Pickle files are never read: convert it to that.")
        self._tensors = {tensor.name: tensor for tensor in read_file(folder / _WEIGHTS)}
        with blaming(f"The adapter in {folder} cannot be used"):
            self._fields.require("peft_type", "LORA")
            self._fields.require("bias", "none")
            self._fields.require("init_lora_weights", *_KEEP_THE_BASE)
            self._fields.refuse(*(name for name in self._fields if name not in _ACCEPTED))
            self._rank, self._scale = self._rank_and_scale()
            self._modules = dict(self._read_modules())

    def lora(self) -> dict[str, Any]:
        """`add_lora`'s arguments."""
        rank = max(
            self._rank if self._is_two_adapters(name) else own.a.shape[-2] for name, own in self._modules.items()
        )
        targets = {"experts" if ".experts." in name else "attention" for name in self._modules}
        return {"rank": rank, "alpha": rank * self._scale, "targets": sorted(targets)}

    def digest(self, of_tensors: Callable[[dict[str, Tensor]], str] = digest_of) -> str:
        scales = sorted((name, own.scale) for name, own in self._modules.items())
        tensors = of_tensors(self._tensors)
        return hashlib.sha256(repr((tensors, scales)).encode()).hexdigest()[: len(tensors)]

    def check(self, model: Model, stored_layers: int) -> None:
        """Refuse an adapter that does not fit. The model may be shapes, and may be cut short of `stored_layers`."""
        if (last := max(int(name.partition(".")[0]) for name in self._modules)) >= stored_layers:
            raise MoEJaxError(
                f"The adapter in {self._folder} has layer {last}, and the checkpoint only {stored_layers} layers."
            )
        self._match(model)

    def restore(self, model: Model) -> None:
        settings, found = self.lora(), self._match(model)
        add_lora(model, **settings)
        for (index, target, name), (a, b, scale) in found.items():
            block: Any = model.layers[index]
            if target == "experts":
                adapter, a, b = block.moe.experts.lora[name], a[slots_of(block.moe)], b[slots_of(block.moe)]
            else:
                adapter = getattr(block.attention, name).lora
            spare, whole = (0, settings["rank"] - a.shape[-2]), [(0, 0)] * (a.ndim - 2)
            a = np.pad(a.astype(np.float32), [*whole, spare, (0, 0)])
            b = np.pad(b.astype(np.float32) * (scale / self._scale), [*whole, (0, 0), spare])
            for variable, values in ((adapter.a, a), (adapter.b, b)):
                variable.set_value(read_weight(values, variable.get_value()))

    def _read_modules(self) -> Iterator[tuple[str, _Factors]]:
        """Each module's name, such as `3.self_attn.q_proj`, and its factors. Fused experts' get an expert axis."""
        found = collections.defaultdict[str, dict[str, np.ndarray]](dict)
        for name, tensor in self._tensors.items():
            if not (parts := _FACTOR.fullmatch(name)) or not _from_layer_on(name) or tensor.kind not in FLOATS:
                raise MoEJaxError(_no_place(name))
            found[parts[1].removeprefix(_PREFIX)][parts[2]] = tensor.array()
        if not found:
            raise MoEJaxError(f"{_WEIGHTS} is empty.")
        for module, own in found.items():
            if is_fused := module.endswith((".experts", ".experts.base_layer")):
                module = self._wrapped_parameter(module, has_inner=f"{module}.base_layer" in found)
            rank, scale = self._rank_and_scale(module)
            a, b = own.get("A", np.empty(0)), own.get("B", np.empty(0))
            count, rest = divmod(len(a) if a.ndim else 0, rank)
            if a.ndim != 2 or b.shape[1:] != a.shape[:1] or rest or not count or (count > 1 and not is_fused):
                raise MoEJaxError(f"{module} needs a lora_A and a lora_B of rank {rank}, not {a.shape} and {b.shape}.")
            yield _from_layer_on(module), _Factors(*(_unstacked(a, b, count) if is_fused else (a, b)), scale)

    def _rank_and_scale(self, module: str | None = None) -> tuple[int, float]:
        """The rank and scale of a module or parameter, by its full name. With None, those that no pattern overrides."""
        rank = self._for(module, "r", "rank_pattern").count("r", default=8)
        alpha = self._for(module, "lora_alpha", "alpha_pattern").number("lora_alpha", default=8, above=0)
        return rank, alpha / (math.sqrt(rank) if self._fields.flag("use_rslora") else rank)

    def _wrapped_parameter(self, wrapper: str, *, has_inner: bool) -> str:
        """The name of the parameter that a PEFT wrapper of the experts adapts. Of two, the outer has `down_proj`."""
        if tuple(map(int, re.findall(r"\d{1,9}", str(self._fields.get("peft_version"))))) < _FIRST_VERSION:
            first = ".".join(map(str, _FIRST_VERSION))
            raise MoEJaxError(f"Its peft_version is before {first}, which changed the layout of the experts' factors.")
        experts, targets = wrapper.removesuffix(".base_layer"), self._fields.get("target_parameters")
        # As in PEFT, a target is the end of a parameter's name, so it may name one layer or all.
        endings = tuple(f".{target}" for target in (targets if isinstance(targets, list) else ()))
        inner = next((name for name in (_GATE_UP, _UP) if f".{experts}.{name}".endswith(endings)), None)
        if wrapper != experts:
            return f"{experts}.{inner or _GATE_UP}"
        return f"{experts}.{inner if inner and not has_inner else _DOWN}"

    def _for(self, module: str | None, name: str, patterns: str) -> Fields:
        for pattern, value in self._fields.section(patterns).items() if module else ():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module or ""):
                    return Fields({name: value})
            except re.error as error:
                raise MoEJaxError(f"{patterns} has {pattern!r}, which is no regular expression: {error}.") from None
        return self._fields

    def _is_two_adapters(self, name: str) -> bool:
        """Whether a `gate_up_proj` has one adapter for each of the two, side by side, as `export_adapter` writes it."""
        b, rank = self._modules[name].b, self._rank
        if not name.endswith(_GATE_UP) or b.shape[2] != 2 * rank:
            return False
        layouts = (_gate_and_up_rows(b.shape[1] // 2, interleaved) for interleaved in (False, True))
        return any(not b[:, gate, rank:].any() and not b[:, up, :rank].any() for gate, up in layouts)

    def _match(self, model: Model) -> dict[tuple[int, str, str], _Factors]:
        """The factors by (block number, target, projection). Layers past the model's last are left out."""
        left = {name: own for name, own in self._modules.items() if int(name.partition(".")[0]) < len(model.layers)}
        found = {}
        with blaming(f"The adapter in {self._folder} does not fit this model"):
            for index, block in enumerate(model.layers):
                for name, linear in projections_of(block).items():
                    if (module := _module_at(model, f"layers.{index}.attention.{name}.weight")) in left:
                        found[index, "attention", name] = _take(left, module, linear.weight.get_value().shape)
                if block.moe is not None:
                    found |= {(index, "experts", name): own for name, own in self._of_experts(model, index, left)}
            if left:
                raise MoEJaxError(_no_place(f"layers.{min(left)}"))
        return found

    def _of_experts(self, model: Model, index: int, left: dict[str, _Factors]) -> Iterator[tuple[str, _Factors]]:
        moe, (fused, interleaved) = model.config.moe, _fused_experts(model, index)
        experts, hidden, width = moe.num_experts, moe.routed_size, moe.intermediate_size
        if "gate" not in moe.projections and (module := f"{fused}.{_UP}") in left:
            yield "up", _take(left, module, (experts, width, hidden))
        if "gate" in moe.projections and (module := f"{fused}.{_GATE_UP}") in left:
            a, b, scale = _take(left, module, (experts, 2 * width, hidden))
            shares = (np.s_[: self._rank], np.s_[self._rank :]) if self._is_two_adapters(module) else (np.s_[:],) * 2
            for name, rows, share in zip(("gate", "up"), _gate_and_up_rows(width, interleaved), shares, strict=True):
                yield name, _Factors(a[:, share], b[:, rows, share], scale)
        if (module := f"{fused}.{_DOWN}") in left:
            yield "down", _take(left, module, (experts, hidden, width))
        # Before transformers 5, each expert had modules of its own.
        for name in moe.projections:
            shape = (hidden, width) if name == "down" else (width, hidden)
            pattern = _module_at(model, f"layers.{index}.moe.experts.{name}")
            modules = [pattern.replace("{expert}", str(expert)) for expert in range(experts)]
            if "{expert}" in pattern and left.keys() >= set(modules):
                each = [_take(left, module, shape) for module in modules]
                if len({(own.a.shape, own.scale) for own in each}) > 1:
                    raise MoEJaxError(f"The adapters of layers.{pattern} must all have one rank and one alpha.")
                a, b = np.stack([own.a for own in each]), np.stack([own.b for own in each])
                yield name, _Factors(a, b, each[0].scale)


def _take(left: dict[str, _Factors], module: str, shape: tuple[int, ...]) -> _Factors:
    factors = left.pop(module)
    if (found := (*factors.b.shape[:-1], factors.a.shape[-1])) != shape:
        raise MoEJaxError(f"The factors of layers.{module} make a weight of shape {found}, and the model's is {shape}.")
    return factors


def _no_place(name: str) -> str:
    return f"It has {name}, but only attention's projections and the routed experts take adapters here."


def export_adapter(model: Model, folder: PathName) -> None:
    """Write the adapters, in float32, for `peft.PeftModel.from_pretrained` or `load(adapter=folder)`.

    The folder appears whole or not at all. Every host must call this, and the first writes.
    """
    if not isinstance(model, Model) or model.lora is None:
        raise MoEJaxError("export_adapter takes a model that has LoRA adapters. Give it some with add_lora.")
    check_ordinary(model, "exported")
    target = as_path(folder)
    hosts.on_first(lambda: check_target(target))
    factors, modules, parameters = dict[str, _Pair](), set[str](), set[str]()
    for index, block in enumerate(model.layers):
        for name, linear in projections_of(block).items():
            if linear.lora is not None:
                module = _module_at(model, f"layers.{index}.attention.{name}.weight")
                factors[module] = _on_host(linear.lora)
                modules.add(module.partition(".")[2])
        if block.moe is not None and block.moe.experts.lora is not None:
            module, interleaved = _fused_experts(model, index)
            factors[f"{module}.base_layer"], factors[module] = _fused_factors(block.moe, interleaved)
            first = _UP if block.moe.experts.gate is None else _GATE_UP
            parameters |= {f"{module.partition('.')[2]}.{name}" for name in (first, _DOWN)}

    tensors = {
        f"{_PREFIX}{start}{module}.lora_{letter}.weight": np.ascontiguousarray(factor)
        for start in families.get(model.model_type or "").adapter_prefixes
        for module, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    with contextlib.closing(NewFolder(target)) as draft:
        hosts.on_first(lambda: draft.add(tensors, _WEIGHTS))
        hosts.on_first(lambda: draft.finish({CONFIG: _config(model, modules, parameters)}))


def _on_host(adapter: Adapter) -> _Pair:
    return jax.device_get(hosts.start_fetch((adapter.a[...], adapter.b[...])))


def _fused_factors(layer: MoE, interleaved: bool) -> tuple[_Pair, _Pair]:
    """The factors of `gate_up_proj`, with the gate's and the up projection's side by side, and of `down_proj`."""
    assert layer.experts.lora is not None
    experts = first_rows(slots_of(layer))
    *gate, (up_a, up_b), (down_a, down_b) = (
        [factor[experts] for factor in _on_host(layer.experts.lora[name])] for name in layer.config.projections
    )
    if not gate:
        return _stacked(up_a, up_b), _stacked(down_a, down_b)
    gate_a, gate_b = gate[0]
    count, width, rank = gate_b.shape
    b = np.zeros((count, 2 * width, 2 * rank), np.float32)
    gate_rows, up_rows = _gate_and_up_rows(width, interleaved)
    b[:, gate_rows, :rank], b[:, up_rows, rank:] = gate_b, up_b
    return _stacked(np.concatenate([gate_a, up_a], 1), b), _stacked(down_a, down_b)


def _config(model: Model, modules: set[str], parameters: set[str]) -> dict[str, Any]:
    assert model.lora is not None
    (rank, alpha, _), is_fused = model.lora, any(name.endswith(_GATE_UP) for name in parameters)
    hub_id, folder = model.origin and model.origin.hub_id, None if model.config_json else model.folder
    if folder and (folder / TENSOR_INDEX).exists():  # PEFT cannot load a GGUF as the base.
        hub_id = folder = None
    return {
        "base_model_name_or_path": hub_id or (folder and str(folder)),
        "revision": folder.name if hub_id and folder else None,  # The hub's cache names a snapshot by its commit.
        "peft_type": "LORA",
        "peft_version": ".".join(map(str, _FIRST_VERSION)),
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "target_modules": sorted(modules),
        "exclude_modules": _IN_A_TOWER,
        "target_parameters": sorted(parameters) or None,
        "rank_pattern": {_GATE_UP: 2 * rank} if is_fused else {},
        "alpha_pattern": {_GATE_UP: 2 * alpha} if is_fused else {},
    }


def _from_layer_on(name: str) -> str:
    """A tensor's name from its layer number on, such as `3.self_attn.q_proj`. Empty if it is in no decoder layer."""
    found = re.fullmatch(r"(?:.*\.)?(?:layers|blocks)\.(\d{1,9}\..*)", name)
    return found[1] if found and not re.fullmatch(_IN_A_TOWER, name) else ""


def _module_at(model: Model, path: str) -> str:
    """The transformers module that holds the weight at `path`, named as by `_from_layer_on`, with any `{expert}`."""
    places = _places(model, path)
    return _from_layer_on(next((place for place in places if place.is_module), places[0]).name).removesuffix(".weight")


def _fused_experts(model: Model, layer: int) -> tuple[str, bool]:
    """The experts' module as transformers holds it, and whether its gate and up rows are interleaved."""
    place = [one for one in _places(model, f"layers.{layer}.moe.experts.up") if one.name.endswith(_UP)][-1]
    return _from_layer_on(place.name).rpartition(".")[0], place.part == "odd"


def _gate_and_up_rows(width: int, interleaved: bool) -> list[slice]:
    return [rows_of_part(part, width) for part in (("even", "odd") if interleaved else ("first_half", "second_half"))]


def _stacked(a: np.ndarray, b: np.ndarray) -> _Pair:
    """From `[experts, rank, in]` and `[experts, out, rank]`, to `[experts * rank, in]` and `[out, rank * experts]`."""
    return a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)


def _unstacked(a: np.ndarray, b: np.ndarray, experts: int) -> _Pair:
    return a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)


def _places(model: Model, path: str) -> list[Stored]:
    family = dataclasses.replace(families.get(model.model_type or ""), names_by_path=True)  # For any added parts.
    return family.places(path, model.config)
