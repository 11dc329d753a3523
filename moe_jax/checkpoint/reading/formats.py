"""The quantisation that a checkpoint's configs declare, in each library's words, and the weights that it applies to."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.checkpoint.packing import Packing, format_map
from moe_jax.checkpoint.reading.hub import QUANT_CONFIG
from moe_jax.checkpoint.reading.patterns import Expressions, names_in, runs_in, wildcard_matcher
from moe_jax.errors import MoEJaxError, check_at_most, check_choice
from moe_jax.files import blaming, read_json
from moe_jax.models.config import ModelConfig
from moe_jax.models.families.family import Family, Fields
from moe_jax.quant.packed import FORMATS, Storage

WHOLE = 2**20  # As a side of a block: all the outputs, or all the inputs.
BY_TENSOR, BY_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
# The files in which libraries keep their settings if `config.json` has none, and the method that each stands for.
SETTINGS_FILES = {QUANT_CONFIG: "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_FLOAT_TYPES = ("bfloat16", "float16", "float32")


class Scheme(NamedTuple):
    """How a file holds one weight.

    Attributes:
        kind: `int`, `fp8`, `mxfp4` or `nvfp4`.
        block: The outputs and inputs that share a scale.
        scales: A float type that holds every scale exactly, if the config names one. The file may use a wider one.
        reordered: Whether a group's inputs may be scattered.
    """

    kind: str
    bits: int
    block: tuple[int, int]
    scales: str | None = None
    symmetric: bool = True
    reordered: bool = False

    def storage(self, stored_scales: str) -> Storage:
        """What the weight becomes on a device, if the file's scales are of the given type."""
        if self.kind == "int":
            format = next(f"int{bits}" for bits in (4, 5, 6, 8) if bits >= self.bits)
            scales, offsets = self.scales or stored_scales, None if self.symmetric else "uint8"
            return Storage(
                format, (1, self.block[1]), scales if scales != "bfloat16" else None, offsets, self.reordered
            )
        if self.kind != "fp8" or self.block == BY_TENSOR:  # The fastest kernels take FP8 in its usual blocks.
            return Storage.usual(self.kind)
        return Storage("fp8", self.block, "bfloat16" if self == MXFP8 else None)


MXFP4, NVFP4 = (Scheme(kind, 4, FORMATS[kind].block) for kind in ("mxfp4", "nvfp4"))
FP8, MXFP8 = Scheme("fp8", 8, FORMATS["fp8"].block), Scheme("fp8", 8, (1, 32), "bfloat16")

type SchemeOf = Callable[[Sequence[str]], Scheme | None]


class Settings(NamedTuple):
    """A checkpoint's quantisation config.

    Attributes:
        method: Its `quant_method`.
        name: What reports and errors call the format.
        scheme_of: Is given the spellings of a tensor's name. None means that the config does not say that it is packed.
        is_usual: Whether `name` says it all: that format, in its usual blocks, for the weights that it usually packs.
        zero_points_less_one: Whether each zero point is stored less one, as in GPTQ's first version.
    """

    method: str | None = None
    name: str | None = None
    scheme_of: SchemeOf = lambda names: None
    is_usual: bool = False
    zero_points_less_one: bool = False


def add_settings_file(fields: Fields, folder: Path | None) -> Path | None:
    """Give a config that has no quantisation settings those of a file beside it, if there is one, and return that."""
    if folder is not None and not fields.get("quantization_config"):
        for name, method in SETTINGS_FILES.items():
            if os.path.lexists(path := folder / name):
                fields["quantization_config"] = {"quant_method": method} | read_json(path)
                return path
    return None


def settings_of(fields: Fields) -> Settings:
    if not (section := fields.section("quantization_config")):
        return Settings()
    method: Any = section.get("quant_method", "modelopt" if "quant_algo" in section else None)
    check_choice("quantisation", method, _READERS)
    with blaming(f"Unsupported {method} quantisation"):
        return _READERS[method](section, fields)._replace(method=method)


def declared_format(fields: Fields, family: Family, config: ModelConfig) -> Packing | None:
    """How a model's weights are packed, by its config alone.

    Where there are tensors, they tell which weights are packed, since configs often misstate it.
    """
    settings = settings_of(fields)
    if settings.name is None or settings.is_usual:
        return settings.name
    dtype = fields.get("dtype") or fields.get("torch_dtype")
    scales = str(dtype) if dtype in _FLOAT_TYPES else "bfloat16"
    scales = "float16" if settings.method in ("gptq", "awq") else scales
    for_other_layers = {
        name
        for places in family.tensors.values()
        for place in places
        for layer in range(config.num_layers)
        if place.when and not place.when(config.mixer_of(layer))
        for name in family.spellings(place.name.replace("{layer}", str(layer)))
    }

    def storage_of(names: list[str]) -> Storage | None:
        # Configs use the publisher's name, which is the first. A pattern could match another by chance.
        name = next((name for name in names if name not in for_other_layers), names[0])
        scheme = (
            None if name.endswith("bias") else settings.scheme_of(family.spellings(name.removeprefix(family.prefix)))
        )
        return scheme and scheme.storage(scales)

    draft_layer = fields.count("num_hidden_layers", default=config.num_layers)
    return format_map(settings.name, storage_of, family, config.num_layers, draft_layer)


def _modules(names: Sequence[str]) -> list[str]:
    return [name.removesuffix(".weight") for name in names]


def _is_embedding(names: Sequence[str]) -> bool:
    return names[0].endswith(("embed_tokens.weight", "embed.weight", "embeddings.weight"))


def _all_but(excluded: list[str], scheme_of: SchemeOf) -> SchemeOf:
    is_excluded = wildcard_matcher([*excluded, "embed_tokens", "embed", "embeddings"])
    return lambda names: None if is_excluded(names) else scheme_of(names)


def _block(section: Fields, name: str) -> tuple[int, int]:
    if not isinstance(block := section.get(name), list) or len(block) != 2:
        raise MoEJaxError(f"{name} must be two sizes, such as [128, 128], not {block!r}.")
    for side in block:
        check_at_most(name, side, WHOLE)
    return block[0], block[1]


def _groups(section: Fields, *names: str, default: int | None = None) -> tuple[int, int]:
    """The block of a group size, of which -1 means a whole row."""
    size = section.count(*names, default=default, minimum=-1)
    check_at_most(names[0], abs(size), WHOLE)
    return BY_CHANNEL if size == -1 else (1, size)


def _fp8(section: Fields, fields: Fields) -> Settings:
    """DeepSeek's layout, which also holds MXFP8, one scale for a tensor, and experts in MXFP4."""
    section.require("fmt", "e4m3", "float8_e4m3fn")
    section.require("scale_fmt", "ue8m0", "float")
    scheme = MXFP8 if section["quant_method"] == "mxfp8" else FP8
    if section.get("weight_block_size") is not None:
        scheme = scheme._replace(block=_block(section, "weight_block_size"))
    if scheme.block == MXFP8.block and section.get("scale_fmt") == "ue8m0":
        scheme = MXFP8
    section.set_defaults({"expert_dtype": fields.get("expert_dtype")})
    section.require("expert_dtype", "fp4", "fp8")
    of_experts = MXFP4 if section["expert_dtype"] == "fp4" else scheme
    excluded = names_in(section, "modules_to_not_convert", "ignored_layers")
    scheme_of = _all_but(
        [*excluded, "lm_head", "head"], lambda names: of_experts if ".experts." in names[0] else scheme
    )
    name = "fp8+mxfp4" if of_experts == MXFP4 else "mxfp8" if scheme == MXFP8 else "fp8"
    return Settings(name=name, scheme_of=scheme_of, is_usual=scheme == of_experts == FP8 and not excluded)


def _mxfp4(section: Fields, fields: Fields) -> Settings:
    return Settings(name="mxfp4", is_usual=True)


def _gptq(section: Fields, fields: Fields) -> Settings:
    for name in ("checkpoint_format", "format"):
        section.require(name, "gptq", "gptq_v2")
    section.require("pack_dtype", "int32")
    section.refuse("is_marlin_format", "rotation", "adapter")

    def scheme(own: Fields) -> Scheme:
        own.require("bits", 4, 8, 2, 3)
        own.refuse("adapter")
        block, symmetric = _groups(own, "group_size", default=128), own.flag("sym", default=True)
        reordered = own.flag("desc_act") and not own.flag("static_groups") and block != BY_CHANNEL
        return Scheme("int", own.count("bits"), block, None, symmetric, reordered)

    usual, dynamic = scheme(section), section.section("dynamic")
    overrides = Expressions[Scheme | bool](
        (key[2:], False)
        if key.startswith("-:")
        else (key.removeprefix("+:"), scheme(Fields(section | dynamic.section(key))))
        for key in dynamic
    )
    in_blocks = section.get("modules_in_block_to_quantize")
    if isinstance(in_blocks, list) and all(isinstance(names, list) for names in in_blocks):
        section["modules_in_block_to_quantize"] = [name for names in in_blocks for name in names]
    is_listed = wildcard_matcher([*(names_in(section, "modules_in_block_to_quantize") or ["*"]), "lm_head"])

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        override = overrides.first(_modules(names))
        return (
            None if override is False or not is_listed(names) else override if isinstance(override, Scheme) else usual
        )

    excluded = names_in(section, "modules_to_not_convert") + ([] if section.flag("lm_head") else ["lm_head"])
    is_first_version = "gptq_v2" not in (section.get("checkpoint_format"), section.get("format"))
    return Settings(name="gptq", scheme_of=_all_but(excluded, scheme_of), zero_points_less_one=is_first_version)


def _awq(section: Fields, fields: Fields) -> Settings:
    for name in ("version", "format", "checkpoint_format"):
        section.require(name, "gemm", "GEMM")
    for name in ("bits", "w_bit"):
        section.require(name, 4)
    section.require("zero_point", True)
    section.refuse("rotation", "adapter")
    if section.get("backend") == "llm-awq":
        raise MoEJaxError("backend = 'llm-awq' packs weights in another way. Use a checkpoint in AutoAWQ's 'gemm'.")
    scheme = Scheme("int", 4, _groups(section, "group_size", "q_group_size", default=128), symmetric=False)
    excluded = [*names_in(section, "modules_to_not_convert"), "lm_head"]
    return Settings(name="awq", scheme_of=_all_but(excluded, lambda names: scheme))


_MODELOPT = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": FP8._replace(block=BY_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": FP8._replace(block=BY_CHANNEL),
    "FP8_PB_WO": FP8,
    "MXFP8": MXFP8,
}


def _modelopt(section: Fields, fields: Fields) -> Settings:
    section = section.section("quantization") or section
    if "quant_algo" not in section:
        raise MoEJaxError("The field 'quant_algo' is missing. It must be a name such as 'NVFP4'.")
    if section["quant_algo"] is None:  # Only the KV cache was calibrated.
        return Settings()
    excluded = names_in(section, "exclude_modules", "ignore")
    if str(section["quant_algo"]).upper() != "MIXED_PRECISION":
        scheme, groups = _modelopt_scheme(section), section.section("config_groups")
        for group in groups:
            groups.section(group).section("weights").require("num_bits", scheme.bits)
        return Settings(name=_name_of(scheme), scheme_of=_all_but([*excluded, "lm_head"], lambda names: scheme))
    if not (layers := section.section("quantized_layers")):
        raise MoEJaxError("MIXED_PRECISION needs quantized_layers, which gives each module's quant_algo.")
    schemes = {name: _modelopt_scheme(layers.section(name)) for name in layers}

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        return next((schemes[run] for name in names for run in runs_in(name) if run in schemes), None)

    return Settings(name=_name_of(*schemes.values()), scheme_of=_all_but(excluded, scheme_of))


def _modelopt_scheme(entry: Fields) -> Scheme:
    if (scheme := _MODELOPT.get(str(entry.get("quant_algo")).upper())) is None:
        raise MoEJaxError(
            f"quant_algo = {entry.get('quant_algo')!r} is not supported. Use one of {', '.join(_MODELOPT)}."
        )
    if scheme.block[1] != WHOLE:
        entry.require("group_size", scheme.block[1])
    entry.refuse("pre_quant_scale", "has_zero_point")
    return scheme


def _name_of(*schemes: Scheme) -> str:
    names = {f"int{one.bits}" if one.kind == "int" else "mxfp8" if one == MXFP8 else one.kind for one in set(schemes)}
    return "+".join(sorted(names))


_COMPRESSIONS = [f"{name}-quantized" for name in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")]


def _compressed_tensors(section: Fields, fields: Fields) -> Settings:
    section.refuse("transform_config")  # Rotations of the activations, which the weights were packed to expect.
    if section.section("sparsity_config").get("format") not in (None, "dense"):
        raise MoEJaxError("sparsity_config's compressed weights are not supported. Use a checkpoint that is dense.")
    groups = section.section("config_groups")
    with_weights = [group for group in map(groups.section, groups) if group.section("weights")]
    if not with_weights and (groups or section.get("kv_cache_scheme")):  # Only activations or the cache are quantised.
        return Settings()
    for one in (section, *with_weights):
        if one.get("format") not in (None, "mixed-precision", *_COMPRESSIONS):
            raise MoEJaxError(f"format = {one['format']!r} is not supported. Use one of {', '.join(_COMPRESSIONS)}.")
    if not groups:
        return Settings(name="int4", is_usual=True)
    targets = {
        target: scheme
        for group in with_weights
        for scheme in [_compressed_scheme(group.section("weights"))]
        for target in names_in(group, "targets") or ["Linear"]
    }
    target_of, is_ignored = _by_target(targets), _by_target(dict.fromkeys(names_in(section, "ignore"), True))
    return Settings(
        name=_name_of(*targets.values()), scheme_of=lambda names: None if is_ignored(names) else target_of(names)
    )


def _by_target[T](values: dict[str, T]) -> Callable[[Sequence[str]], T | None]:
    """A lookup with compressed-tensors' precedence: a module's name, then regular expressions, then its class."""
    expressions = Expressions((target[3:], values[target]) for target in sorted(values) if target.startswith("re:"))

    def value_of(names: Sequence[str]) -> T | None:
        modules = _modules(names)
        named = next((values[module] for module in modules if module in values), None)
        return named or expressions.first(modules) or values.get("Embedding" if _is_embedding(names) else "Linear")

    return value_of


def _compressed_scheme(weights: Fields) -> Scheme:
    kind, bits = weights.get("type") or "int", weights.count("num_bits", default=8)
    check_choice("type of weights", kind, ["int", "float"])
    weights.require("actorder", "weight", "static", "group", "dynamic", True, False)
    weights.refuse("dynamic")
    strategy = weights.get("strategy") or ("tensor" if weights.get("group_size") is None else "group")
    check_choice("strategy", strategy, ["tensor", "channel", "group", "tensor_group", "block"])
    block = {"tensor": BY_TENSOR, "channel": BY_CHANNEL}.get(strategy) or (
        _block(weights, "block_structure") if strategy == "block" else _groups(weights, "group_size")
    )
    scales = str(weights.get("scale_dtype")).removeprefix("torch.")
    if kind == "int":
        check_at_most("num_bits", bits, 8)
        reordered = weights.get("actorder") in ("group", "dynamic", True)
        symmetric = weights.flag("symmetric", default=True)
        return Scheme(kind, bits, block, scales if scales in _FLOAT_TYPES else None, symmetric, reordered)
    weights.require("symmetric", True)
    if bits == 8:
        return MXFP8 if block == MXFP8.block and scales in ("uint8", "bfloat16") else FP8._replace(block=block)
    for scheme in (NVFP4, MXFP4):
        if (bits, block) == (scheme.bits, scheme.block):
            return scheme
    raise MoEJaxError(
        f"Floats with num_bits = {bits} and group_size = {weights.get('group_size')} are not supported. Use FP8, or 4 "
        "bits in groups of 16 (NVFP4) or 32 (MXFP4)."
    )


_READERS: dict[str, Callable[[Fields, Fields], Settings]] = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}
