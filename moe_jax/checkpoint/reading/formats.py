"""The quantisation format that a checkpoint's configs declare, and the weights that it applies to."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Sequence

from moe_jax.checkpoint.packing import FormatMap, Packing, format_map
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.files import blaming
from moe_jax.models.families.family import Family, Fields
from moe_jax.quant.packed import Storage

_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
_NVFP4 = {"type": "float", "num_bits": 4, "group_size": 16}


def declared_format(fields: Fields, family: Family, num_layers: int) -> Packing | None:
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


def modelopt_format(settings: Fields, fields: Fields, family: Family, num_layers: int) -> FormatMap | None:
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
    is_excluded = _matcher([*excluded, "embed_tokens", "lm_head"])

    def storage_of(names: list[str]) -> Storage | None:
        return None if any(map(is_excluded, names)) else Storage.usual("nvfp4")

    return format_map("nvfp4", storage_of, family, num_layers, fields.count("num_hidden_layers", default=num_layers))


def _check_groups(section: Fields, wanted: dict[str, object]) -> None:
    groups = section.section("config_groups")
    for name in groups:
        weights = groups.section(name).section("weights")
        for field, supported in wanted.items():
            weights.require(field, supported)
        weights.require("actorder", "weight", "static", False)  # These leave the stored order alone.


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
