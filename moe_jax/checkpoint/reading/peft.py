"""Reading LoRA adapters in PEFT's format.

A model's adapters all have one rank and one scale. So the file's are padded with zeros to the largest of its ranks, and
any other scale goes into `b`. Adapters that the file lacks start as new ones, and change nothing.
"""

import collections
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from flax import nnx

from moe_jax.checkpoint.reading.peft_names import (
    CONFIG,
    DOWN,
    FIRST_VERSION,
    GATE_UP,
    PREFIX,
    UP,
    WEIGHTS,
    key_of,
    layer_of,
    places_of,
    shown,
    unstacked,
)
from moe_jax.checkpoint.reading.shards import read_weight, values_of_view
from moe_jax.checkpoint.reading.tensors import FLOATS, Tensor, digest_of, read_file
from moe_jax.checkpoint.reading.views import count_parts, rows_of_part
from moe_jax.errors import MoEJaxError
from moe_jax.files import blaming, read_json
from moe_jax.models.block import TokenRoutes
from moe_jax.models.decoder import Model
from moe_jax.models.families import Stored
from moe_jax.models.families.family import Fields
from moe_jax.models.layers import TokenTable
from moe_jax.models.lora import attach_lora
from moe_jax.models.lora_targets import LINEAR, TABLES, Weight, shortest_names, weights_of
from moe_jax.moe.layer import slots_of
from moe_jax.moe.replicas import Table
from moe_jax.quant.packed import Packed
from moe_jax.sharding import hosts

_FACTOR = re.compile(r"(.*)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_OF_THE_BASE = re.compile(r"\.(base_layer|original_module)(?=\.)")
_SAVED = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_EMBEDDING, _HEAD = "embedding.weight", "head.weight"

# Settings that are applied, only affect training, or show in the tensors. Any other must be off.
_ACCEPTED = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "bias", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("inference_mode", "eva_config", "megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config"),
    *("modules_to_save", "modules_to_tie", "target_modules_to_tie"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other initialisations change the base's weights.


class _Factors(NamedTuple):
    """A LoRA's factors, `a` of `[..., rank, in]` and `b` of `[..., out, rank]`. It adds `scale * b @ a`."""

    a: np.ndarray
    b: np.ndarray
    scale: float


class _Contents(NamedTuple):
    """What an adapter has for a model, by the paths of its weights.

    Attributes:
        whole: The values of `modules_to_save`.
        of_the_base: The tables that the adapter was trained over, which PEFT saves if either has an adapter.
    """

    factors: dict[str, _Factors]
    whole: dict[str, np.ndarray]
    of_the_base: dict[str, np.ndarray]


class PeftAdapter:
    """A memory-mapped adapter in PEFT's format, with the `digest` and `restore` of `Checkpoints`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._fields = folder, Fields(read_json(folder / CONFIG))
        if not (folder / WEIGHTS).exists():
            raise MoEJaxError(f"{folder} has no {WEIGHTS}. Pickle files are never read: convert it to that.")
        self._tensors = {tensor.name: tensor for tensor in read_file(folder / WEIGHTS)}
        with blaming(f"The adapter in {folder} cannot be used"):
            self._fields.require("peft_type", "LORA")
            self._fields.require("bias", "none")
            self._fields.require("init_lora_weights", *_KEEP_THE_BASE)
            self._fields.refuse(*(name for name in self._fields if name not in _ACCEPTED))
            self._rank, self._scale = self._rank_and_scale()
            self._wants_tying = self._fields.flag("ensure_weight_tying")
            self._modules = dict(self._read_modules())
            self._whole, self._of_the_base = self._read_whole()

    def lora(self, model: Model) -> dict[str, Any]:
        """`add_lora`'s arguments for a model, which may be shapes."""
        return self._settings(model, self._match(model))

    def digest(self, of_tensors: Callable[[dict[str, Tensor]], str] = digest_of) -> str:
        scales = sorted((name, own.scale) for name, own in self._modules.items())
        tensors = of_tensors(self._tensors)
        return hashlib.sha256(repr((tensors, scales)).encode()).hexdigest()[: len(tensors)]

    def check(self, model: Model, stored_layers: int) -> None:
        """Refuse an adapter that does not fit. The model may be shapes, and may be cut short of `stored_layers`."""
        if (last := max(layer_of(key) or 0 for key in (*self._modules, *self._whole))) >= stored_layers:
            raise MoEJaxError(
                f"The adapter in {self._folder} has layer {last}, and the checkpoint only {stored_layers} layers."
            )
        self._match(model)

    def restore(self, model: Model) -> None:
        found = self._match(model)
        _keep_changed_tables(model, found)
        settings = self._settings(model, found)
        attach_lora(model, **settings, rngs=nnx.Rngs(0))
        for weight in weights_of(model):
            if weight.path in found.whole:
                _assign(weight, weight.variable, found.whole[weight.path])
            elif weight.path in found.factors and weight.adapter:
                a, b, scale = found.factors[weight.path]
                spare, whole = (0, settings["rank"] - a.shape[-2]), [(0, 0)] * (a.ndim - 2)
                _assign(weight, weight.adapter.a, np.pad(a.astype(np.float32), [*whole, spare, (0, 0)]))
                b = b.astype(np.float32) * (scale / self._scale)
                _assign(weight, weight.adapter.b, np.pad(b, [*whole, (0, 0), spare]))

    def _settings(self, model: Model, found: _Contents) -> dict[str, Any]:
        weights = _weights_of(model)
        rank = max((own.a.shape[-2] for own in found.factors.values()), default=self._rank)
        saved = [weight for weight in weights if weight.path in found.whole and weight.can_be_trained]
        # PEFT's tied copies part when they move to another device, so the flag alone does not say that they are one.
        tables = [jax.tree.leaves([own.get(path) for own in found[:2]]) for path in (_EMBEDDING, _HEAD)]
        are_one = len(tables[0]) == len(tables[1]) and all(map(np.array_equal, *tables))
        return {
            "rank": rank,
            "alpha": rank * self._scale,
            "targets": sorted({weight.group or "" for weight in weights if weight.path in found.factors}),
            "modules_to_save": shortest_names(saved, weights),
            "ensure_weight_tying": self._wants_tying and are_one,
        }

    def _read_modules(self) -> Iterator[tuple[str, _Factors]]:
        """Each module's key, such as `3.self_attn.q_proj`, and its factors. Fused experts' get an expert axis."""
        found = collections.defaultdict[str, dict[str, np.ndarray]](dict)
        for name, tensor in self._tensors.items():
            if parts := _FACTOR.fullmatch(name):
                if tensor.kind not in FLOATS:
                    raise MoEJaxError(f"{name} must hold floats, not {tensor.kind}.")
                own, array = found[parts[1].removeprefix(PREFIX)], tensor.array()
                # An embedding's factors are those of its table's transpose.
                own |= {parts[2]: array} if parts[2] else {"B" if parts[3] == "A" else "A": array.T}
        if not found:
            raise MoEJaxError(f"{WEIGHTS} is empty{' of adapters' * bool(self._tensors)}.")
        for module, own in found.items():
            if is_fused := module.endswith((".experts", ".experts.base_layer")):
                module = self._wrapped_parameter(module, has_inner=f"{module}.base_layer" in found)
            parameter = f"{module}.weight"  # A router's is one of `target_parameters`, and patterns match that name.
            rank, scale = self._rank_and_scale(parameter if self._lists("target_parameters", parameter) else module)
            a, b = own.get("A", np.empty(0)), own.get("B", np.empty(0))
            count, rest = divmod(len(a) if a.ndim else 0, rank)
            if a.ndim != 2 or b.shape[1:] != a.shape[:1] or rest or not count or (count > 1 and not is_fused):
                raise MoEJaxError(f"{module} needs a lora_A and a lora_B of rank {rank}, not {a.shape} and {b.shape}.")
            yield key_of(module), _Factors(*(unstacked(a, b, count) if is_fused else (a, b)), scale)

    def _read_whole(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """By key, the tensors of `modules_to_save`, and any others that are not factors."""
        saved, others = dict[str, Tensor](), dict[str, Tensor]()
        listed = tuple(self._names("modules_to_save") + self._names("modules_to_tie"))
        for name, tensor in self._tensors.items():
            if not _FACTOR.fullmatch(name):
                parts = _SAVED.sub("", name).split(".")
                is_saved = any(".".join(parts[:end]).endswith(listed) for end in range(1, len(parts)))
                key = key_of(_OF_THE_BASE.sub("", ".".join(parts)))
                (saved if is_saved and not _OF_THE_BASE.search(name) else others)[key] = tensor
        return saved, others

    def _names(self, setting: str) -> list[str]:
        names = self._fields.get(setting) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise MoEJaxError(f"{setting} must be a list of names, not {names!r}.")
        return names

    def _lists(self, setting: str, name: str) -> bool:
        """As in PEFT, a setting has the ends of names, so an entry may stand for one layer or for all."""
        return f".{name}".endswith(tuple(f".{ending}" for ending in self._names(setting)))

    def _rank_and_scale(self, module: str | None = None) -> tuple[int, float]:
        """The rank and scale of a module or parameter, by its full name. With None, those that no pattern overrides."""
        rank = self._for(module, "r", "rank_pattern").count("r", default=8)
        alpha = self._for(module, "lora_alpha", "alpha_pattern").number("lora_alpha", default=8, above=0)
        return rank, alpha / (math.sqrt(rank) if self._fields.flag("use_rslora") else rank)

    def _wrapped_parameter(self, wrapper: str, *, has_inner: bool) -> str:
        """The name of the parameter that a PEFT wrapper of the experts adapts. Of two, the outer has `down_proj`."""
        if tuple(map(int, re.findall(r"\d{1,9}", str(self._fields.get("peft_version"))))) < FIRST_VERSION:
            first = ".".join(map(str, FIRST_VERSION))
            raise MoEJaxError(f"Its peft_version is before {first}, which changed the layout of the experts' factors.")
        experts = wrapper.removesuffix(".base_layer")
        inner = next((name for name in (GATE_UP, UP) if self._lists("target_parameters", f"{experts}.{name}")), None)
        if wrapper != experts:
            return f"{experts}.{inner or GATE_UP}"
        return f"{experts}.{inner if inner and not has_inner else DOWN}"

    def _for(self, module: str | None, name: str, patterns: str) -> Fields:
        for pattern, value in self._fields.section(patterns).items() if module else ():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module or ""):
                    return Fields({name: value})
            except re.error as error:
                raise MoEJaxError(f"{patterns} has {pattern!r}, which is no regular expression: {error}.") from None
        return self._fields

    def _match(self, model: Model) -> _Contents:
        """Layers past the model's last are left out."""
        found, used = _Contents({}, {}, {}), set[str]()
        with blaming(f"The adapter in {self._folder} does not fit this model"):
            for weight in _weights_of(model):
                for place in places_of(model, weight.path):
                    if place.name in self._whole:
                        found.whole[weight.path] = _values(weight, place, self._whole[place.name])
                        used.add(place.name)
                    if place.name in self._of_the_base and weight.group in TABLES:
                        found.of_the_base[weight.path] = _values(weight, place, self._of_the_base[place.name])
                        used.add(place.name)
                    keys = _modules_at(weight, place) if weight.group in (*LINEAR, *TABLES) else []
                    if keys and self._modules.keys() >= set(keys):
                        found.factors[weight.path] = self._factors(weight, place, keys)
                        used.update(keys)
            left = {*self._modules, *self._whole, *self._of_the_base} - used
            if left := {key for key in left if (layer_of(key) or 0) < len(model.layers)}:
                raise MoEJaxError(f"It has {shown(min(left))}, which has no place in the model's decoder.")
            if both := found.factors.keys() & found.whole.keys():
                raise MoEJaxError(f"It has an adapter for {min(both)}, which is in modules_to_save too.")
        for own in cast(list[dict], found[:2]) if self._wants_tying and model.head is None else ():
            if _EMBEDDING in own:  # The head's copy may have been left out.
                own.setdefault(_HEAD, own[_EMBEDDING])
        return found

    def _factors(self, weight: Weight, place: Stored, keys: list[str]) -> _Factors:
        *lead, outputs, inputs = _shape_of(weight)
        each, by_expert = [self._modules[key] for key in keys], "{expert}" in place.name
        wanted = (*(() if by_expert else lead), count_parts(place.part) * outputs, inputs)
        for key, (a, b, _) in zip(keys, each, strict=True):
            if (shape := (*b.shape[:-1], a.shape[-1])) != wanted:
                raise MoEJaxError(
                    f"The factors of {shown(key)} make a weight of shape {shape}, and the model's is {wanted}."
                )
        if by_expert:
            if len({(own.a.shape, own.scale) for own in each}) > 1:
                raise MoEJaxError(f"The adapters of {shown(place.name)} must all have one rank and one alpha.")
            return _Factors(np.stack([own.a for own in each]), np.stack([own.b for own in each]), each[0].scale)
        if place.part is None:
            return each[0]
        # A `gate_up_proj` may have an adapter for each of the two, side by side, as `export_adapter` writes it.
        (a, b, scale), rank = each[0], self._rank
        parts = ("even", "odd") if place.part in ("even", "odd") else ("first_half", "second_half")
        gate, up = (b[..., rows_of_part(part, outputs), :] for part in parts)
        is_gate, share = place.part == parts[0], slice(None)
        if b.shape[-1] == 2 * rank and not gate[..., rank:].any() and not up[..., :rank].any():
            share = slice(rank) if is_gate else slice(rank, None)
        return _Factors(a[..., share, :], (gate if is_gate else up)[..., share], scale)


def _weights_of(model: Model) -> list[Weight]:
    """The weights that a checkpoint has, and a head even if it is tied."""
    weights = weights_of(model, model.head or model.embedding)
    return [weight for weight in weights if not isinstance(weight.variable, Table)]


def _shape_of(weight: Weight) -> tuple[int, ...]:
    """With no replicas of experts, and no padding of the vocabulary."""
    shape = weight.variable.get_value().shape
    if weight.layer and weight.variable.dims[0] == "experts":
        return weight.layer.config.num_experts, *shape[1:]
    return (weight.module.size, *shape[1:]) if isinstance(weight.module, TokenTable) else shape


def _modules_at(weight: Weight, place: Stored) -> list[str]:
    """The keys that its factors would have. Before transformers 5, each expert had modules of its own."""
    key, count = place.name.removesuffix(".weight"), _shape_of(weight)[0] if "{expert}" in place.name else 1
    return [key.replace("{expert}", str(expert)) for expert in range(count)]


def _values(weight: Weight, place: Stored, tensor: Tensor) -> np.ndarray:
    """A weight's part of a whole tensor, in the model's shape."""
    if tensor.kind not in (("I32", "I64") if isinstance(weight.variable, TokenRoutes) else FLOATS):
        raise MoEJaxError(f"{shown(place.name)} cannot be of type {tensor.kind}.")
    array, shape, axis = tensor.array(), _shape_of(weight), int(weight.variable.dims[0] == "experts")
    whole = (*shape[:axis], count_parts(place.part) * shape[axis], *shape[axis + 1 :])
    array = array.mT if place.transposed and array.ndim > 1 else array.reshape(-1) if place.shape else array
    if array.shape != whole:
        resized = " A vocabulary that was resized needs a base model of that size." * (weight.group in TABLES)
        raise MoEJaxError(f"{shown(place.name)} has shape {array.shape}, and the model's is {whole}.{resized}")
    return array if place.part is None else array[(*[slice(None)] * axis, rows_of_part(place.part, shape[axis]))]


def _assign(weight: Weight, variable: nnx.Variable, values: np.ndarray) -> None:
    if weight.layer and variable.dims[0] == "experts":
        values = values[slots_of(weight.layer)]
    variable.set_value(read_weight(values, variable.get_value(), weight.path))


def _keep_changed_tables(model: Model, found: _Contents) -> None:
    """Make a table one of `modules_to_save`, with its adapter merged in, if it was trained over other values.

    That is so where rows were given to new tokens. PEFT overwrites the base, but then no export would have those rows.
    """
    for path, table in ((_EMBEDDING, model.embedding), (_HEAD, model.head or model.embedding)):
        values = found.of_the_base.get(path)
        if values is None and model.head is None:
            values = next(iter(found.of_the_base.values()), None)
        if values is not None and path not in found.whole and _differs(values, table):
            found.whole[path] = values = values.astype(np.float32)
            if own := found.factors.pop(path, None):
                values += own.scale * own.b.astype(np.float32) @ own.a.astype(np.float32)


def _differs(values: np.ndarray, table: TokenTable) -> bool:
    """Whether any row is further from the table's than rounding or packing would take it."""
    held = jax.device_get(hosts.start_fetch(table.weight.get_value()))
    own = values_of_view(held)[: table.size].astype(np.float32)
    lengths, tolerance = np.linalg.norm(own, axis=1), 0.5 if isinstance(held, Packed) else 2**-7
    own -= values
    return bool((np.linalg.norm(own, axis=1) > tolerance * (lengths + 0.1 * lengths.mean())).any())
