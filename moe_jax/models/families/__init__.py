"""The model families, by the `model_type` in their `config.json`."""

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.families import (
    deepseek,
    glm,
    gpt_oss,
    granite,
    kimi,
    llama,
    minimax,
    mixtral,
    olmoe,
    qwen,
    qwen_hybrid,
)
from moe_jax.models.families.family import Family, Fields, Stored

__all__ = ["Family", "Stored", "get", "register"]

_FAMILIES: dict[str, Family] = {
    "deepseek_v2": deepseek.V2,
    "deepseek_v3": deepseek.V3,
    "deepseek_v32": deepseek.V32,
    "glm4_moe": glm.GLM4,
    "glm4_moe_lite": glm.GLM4_LITE,
    "glm_moe_dsa": glm.GLM5,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granite.FAMILY,
    "kimi_k2": kimi.K2,
    "kimi_k25": kimi.K25,
    "llama": llama.FAMILY,
    "minimax_m2": minimax.FAMILY,
    "mixtral": mixtral.FAMILY,
    "olmoe": olmoe.FAMILY,
    "qwen2": qwen.QWEN2,
    "qwen2_moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe": qwen_hybrid.QWEN3_5,
    "qwen3_5_moe_text": qwen_hybrid.QWEN3_5,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen_hybrid.NEXT,
}
# Replacing these types needs `replace=True`. Other built-in ones do not, so adding a family breaks no user's program.
_FIRST_RELEASE = {
    "deepseek_v3",
    "deepseek_v32",
    "glm_moe_dsa",
    "gpt_oss",
    "granitemoe",
    "kimi_k2",
    "kimi_k25",
    "mixtral",
    "qwen3_moe",
}
_BUILT_IN = dict(_FAMILIES)
# For the families whose language model is under `text_config`, the types that it may have there.
_TEXT_TYPES = {"kimi_k25": ("kimi_k2", "deepseek_v3"), "qwen3_5_moe": ("qwen3_5_moe_text",)}
# transformers reads these from outside `text_config`, and the language model's other fields from inside it.
_OUTER = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings", *kimi.VISION_FIELDS)


def get(model_type: str) -> Family:
    check_choice("model_type", model_type, sorted(_FAMILIES))
    return _FAMILIES[model_type]


def language_fields(config: Fields) -> Fields:
    """What a family's reader is given: the fields of a `config.json` that describe its language model."""
    check_choice("model_type", config.get("model_type"), sorted(_FAMILIES))
    model_type = config["model_type"]
    config.refuse("configuration_files", "transformers_weights")  # These make transformers read other files.
    if model_type in _FIRST_RELEASE or not _is_registered(model_type):
        return _text_fields(config) if model_type in _TEXT_TYPES else config
    # A registered family may be multimodal, and then its language model's fields win over the outer ones.
    return Fields(config | config.section("text_config") | {"model_type": model_type})


def _is_registered(model_type: str) -> bool:
    return _FAMILIES.get(model_type) is not _BUILT_IN.get(model_type)


def _text_fields(outer: Fields) -> Fields:
    text = outer.section("text_config")
    text.require("model_type", *_TEXT_TYPES[outer["model_type"]])
    own = {name: outer[name] for name in _OUTER if outer.get(name) not in (None, {})}
    if "torch_dtype" in own:
        text.pop("dtype", None)  # Or it would override the outer `torch_dtype`.
    return Fields(text | own | {"model_type": outer["model_type"]})


def register(model_type: str, family: Family, *, replace: bool = False) -> None:
    """Make `load` and `LLM` accept checkpoints of another `model_type`."""
    if not isinstance(model_type, str) or not isinstance(family, Family):
        raise MoEJaxError(
            f"register takes a model_type and a Family, not {model_type!r} and a {type(family).__name__}."
        )
    if (model_type in _FIRST_RELEASE or _is_registered(model_type)) and not replace:
        raise MoEJaxError(f"model_type {model_type!r} is already registered. Pass replace=True to override it.")
    _FAMILIES[model_type] = family
