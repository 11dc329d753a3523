"""The quantisation format that a checkpoint's configs declare, and the weights that it applies to."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import blaming
from moe_jax.models.families.family import Family, Fields

_IN_A_LAYER = "layers.{layer}."
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
_NVFP4 = {"type": "float", "num_bits": 4, "group_size": 16}


class SelectiveFormat(str):
    """A quantisation format's name, together with the weights that it applies to.

    Attributes:
        layers: For each of the model's layers, and then for its draft layer, the paths inside it of the weights that
            are not excluded. These include weights that can never be packed, such as a norm's.
    """

    layers: tuple[frozenset[str], ...]

    def __new__(cls, name: str, layers: Iterable[frozenset[str]] = ()) -> Self:
        format = super().__new__(cls, name)
        format.layers = tuple(layers)
        return format


def selected_in(format: str | None, layer: int) -> frozenset[str]:
    """The paths that a selective format packs in a layer. Empty for a format that treats all layers alike."""
    return format.layers[layer] if isinstance(format, SelectiveFormat) else frozenset()


def for_layers(format: str | None, layers: Iterable[frozenset[str]]) -> str | None:
    """The format of a model that is made of only some layers, each given by `selected_in`."""
    return SelectiveFormat(format, layers) if isinstance(format, SelectiveFormat) else format


def declared_format(fields: Fields, family: Family, num_layers: int) -> str | None:
    """`fp8`, `mxfp4`, `nvfp4`, `int4` or None, by `config.json`, for a model that keeps so many layers.

    Where there are tensors, they tell which weights are packed, since configs often misstate it.
    """
    if not (section := fields.section("quantization_config")):
        return None
    method = section.get("quant_method", "modelopt" if "quant_algo" in section else None)
    check_choice("quantisation", method, ["fp8", "mxfp4", "compressed-tensors", "modelopt"])
    with blaming(f"Unsupported {method} quantisation"):
        if method == "modelopt":
            return modelopt_format(section, fields, family, num_layers)
        if method == "fp8":
            section.require("fmt", "e4m3", "float8_e4m3fn")
            if (block := section.get("weight_block_size", [128, 128])) != [128, 128]:
                raise MoEJaxError(f"weight_block_size is {block!r}, not [128, 128].")
        elif method == "compressed-tensors":
            section.require("format", "pack-quantized")
            section.refuse("transform_config")  # Rotations of the activations, which the weights were packed to expect.
            _check_groups(section, _INT4)
    return "int4" if method == "compressed-tensors" else method


def modelopt_format(settings: Fields, fields: Fields, family: Family, num_layers: int) -> SelectiveFormat | None:
    """The NVFP4 format that ModelOpt's settings declare, or None. They come from its own file or `config.json`."""
    section = settings.section("quantization") or settings
    if "quant_algo" not in section:
        raise MoEJaxError("The field 'quant_algo' is missing. It must be 'NVFP4'.")
    if section["quant_algo"] is None:  # Only the KV cache was calibrated.
        return None
    section.require("quant_algo", "NVFP4", "W4A16_NVFP4", "nvfp4", "w4a16_nvfp4")
    section.require("group_size", _NVFP4["group_size"])
    section.refuse("pre_quant_scale", "has_zero_point", "quantized_layers")
    _check_groups(section, _NVFP4)
    excluded = []
    for name in ("exclude_modules", "ignore"):
        patterns = [] if section.get(name) is None else section[name]
        if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
            raise MoEJaxError(f"{name} must be a list of modules' names, such as ['lm_head'].")
        excluded += patterns
    return _select("nvfp4", excluded, family, num_layers, fields.count("num_hidden_layers", default=num_layers))


def _check_groups(section: Fields, wanted: dict[str, object]) -> None:
    groups = section.section("config_groups")
    for name in groups:
        weights = groups.section(name).section("weights")
        for field, supported in wanted.items():
            weights.require(field, supported)
        weights.require("actorder", "weight", "static", False)  # These leave the stored order alone.


def _select(name: str, excluded: Sequence[str], family: Family, num_layers: int, draft_layer: int) -> SelectiveFormat:
    """Format `name`, for all but the `excluded` modules. `draft_layer` is the checkpoint's number for its MTP layer."""
    is_excluded = _matcher(excluded)
    table = {**family.tensors, **family.draft_tensors}

    def in_layer(number: int) -> Iterable[str]:
        for path, places in table.items():
            # A layer's experts are all stored alike, so the first stands for them.
            tensors = (place.name.replace("{layer}", str(number)).replace("{expert}", "0") for place in places)
            names = (name for tensor in tensors for name in family.spellings(tensor))
            if path.startswith(_IN_A_LAYER) and not any(map(is_excluded, names)):
                yield path.removeprefix(_IN_A_LAYER)

    return SelectiveFormat(name, (frozenset(in_layer(number)) for number in (*range(num_layers), draft_layer)))


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A test of whether any pattern, with shell wildcards, matches a run of whole parts of a tensor's dotted name.

    So a module's name covers all that is inside it, with or without a prefix, but `mlp.gate` is not `mlp.gate_proj`.
    """
    exact = {pattern for pattern in patterns if not set(pattern) & set("*?[")}
    wild = re.compile("|".join(map(fnmatch.translate, set(patterns) - exact)))

    def matches(tensor: str) -> bool:
        parts = tensor.split(".")
        runs = (".".join(parts[start:end]) for start, end in itertools.combinations(range(len(parts) + 1), 2))
        return any(run in exact or wild.fullmatch(run) for run in runs)

    return matches
