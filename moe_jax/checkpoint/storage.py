"""Which packed format a config declares."""

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.families.family import Fields

_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}


def declared_format(fields: Fields) -> str | None:
    """`fp8`, `mxfp4`, `int4` or None. Which weights are packed is told by the tensors, which configs often misstate."""
    if not (section := fields.section("quantization_config")):
        return None
    method = section.get("quant_method")
    check_choice("quantisation", method, ["fp8", "mxfp4", "compressed-tensors"])
    try:
        if method == "fp8":
            _check_fp8(section)
        elif method == "compressed-tensors":
            _check_int4(section)
    except MoEJaxError as error:
        raise MoEJaxError(f"Unsupported {method} quantisation: {error}") from None
    return "int4" if method == "compressed-tensors" else method


def _check_fp8(section: Fields) -> None:
    section.require("fmt", "e4m3")
    if (block := section.get("weight_block_size", [128, 128])) != [128, 128]:
        raise MoEJaxError(f"weight_block_size is {block!r}, not [128, 128].")


def _check_int4(section: Fields) -> None:
    section.require("format", "pack-quantized")
    section.refuse("transform_config")  # Rotations of the activations, which the weights were packed to expect.
    groups = section.section("config_groups")
    for name in groups:
        weights = groups.section(name).section("weights")
        for field, supported in _INT4.items():
            weights.require(field, supported)
        weights.require("actorder", "weight", "static", False)  # These leave the stored order alone.
