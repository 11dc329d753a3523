"""Which packed format a checkpoint's configs declare."""

from moe_jax.checkpoint.selection import SelectiveFormat, select
from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.families.family import Family, Fields

_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
_NVFP4 = {"type": "float", "num_bits": 4, "group_size": 16}


def declared_format(fields: Fields, family: Family, num_layers: int) -> str | None:
    """`fp8`, `mxfp4`, `nvfp4`, `int4` or None, by `config.json`, for a model that keeps so many layers.

    Where there are tensors, they tell which weights are packed, since configs often misstate it.
    """
    if not (section := fields.section("quantization_config")):
        return None
    method = section.get("quant_method", "modelopt" if "quant_algo" in section else None)
    check_choice("quantisation", method, ["fp8", "mxfp4", "compressed-tensors", "modelopt"])
    try:
        if method == "modelopt":
            return modelopt_format(section, fields, family, num_layers)
        if method == "fp8":
            _check_fp8(section)
        elif method == "compressed-tensors":
            _check_int4(section)
    except MoEJaxError as error:
        raise MoEJaxError(f"Unsupported {method} quantisation: {error}") from None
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
    return select("nvfp4", excluded, family, num_layers, fields.count("num_hidden_layers", default=num_layers))


def _check_fp8(section: Fields) -> None:
    section.require("fmt", "e4m3", "float8_e4m3fn")
    if (block := section.get("weight_block_size", [128, 128])) != [128, 128]:
        raise MoEJaxError(f"weight_block_size is {block!r}, not [128, 128].")


def _check_int4(section: Fields) -> None:
    section.require("format", "pack-quantized")
    section.refuse("transform_config")  # Rotations of the activations, which the weights were packed to expect.
    _check_groups(section, _INT4)


def _check_groups(section: Fields, wanted: dict[str, object]) -> None:
    groups = section.section("config_groups")
    for name in groups:
        weights = groups.section(name).section("weights")
        for field, supported in wanted.items():
            weights.require(field, supported)
        weights.require("actorder", "weight", "static", False)  # These leave the stored order alone.
