"""The model families, by the `model_type` in their `config.json`."""

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.families.family import Family, Fields, Stored

from . import deepseek, gemma, glm, gpt_oss, granite, kimi, llama, minimax, nemotron, olmoe, qwen, qwen_hybrid

__all__ = ["Family", "Stored", "get", "register"]

_FAMILIES: dict[str, Family] = {
    "deepseek_v2": deepseek.V2,
    "deepseek_v3": deepseek.V3,
    "deepseek_v32": deepseek.V32,
    "deepseek_v4": deepseek.V4,
    "gemma4": gemma.FAMILY,
    "gemma4_text": gemma.TEXT,
    "glm4_moe": glm.GLM4,
    "glm4_moe_lite": glm.GLM4_LITE,
    "glm5_next": glm.GLM5_NEXT,
    "glm_moe_dsa": glm.GLM5,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granite.FAMILY,
    "kimi_k2": kimi.K2,
    "kimi_k25": kimi.K25,
    "kimi_k3": kimi.K3,
    "kimi_linear": kimi.LINEAR,
    "llama": llama.LLAMA,
    "minimax_m2": minimax.M2,
    "minimax_m3_vl": minimax.M3,
    "minimax_m3_vl_text": minimax.M3_TEXT,
    "mixtral": llama.MIXTRAL,
    "nemotron_h": nemotron.FAMILY,
    "olmoe": olmoe.FAMILY,
    "qwen2": qwen.QWEN2,
    "qwen2_moe": qwen.QWEN2_MOE,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe": qwen_hybrid.QWEN3_5,
    "qwen3_5_moe_text": qwen_hybrid.QWEN3_5_TEXT,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen_hybrid.NEXT,
    "qwen4_exp": qwen_hybrid.QWEN4_PREVIEW,
    "qwen4_exp_text": qwen_hybrid.QWEN4_PREVIEW_TEXT,
    "qwen4_moe": qwen_hybrid.QWEN4,
    "qwen4_moe_text": qwen_hybrid.QWEN4_TEXT,
}
# transformers reads these from outside `text_config`, and the language model's other fields from inside it.
_OUTER = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings", *kimi.VISION_FIELDS)


def model_types() -> list[str]:
    return sorted(_FAMILIES)


def get(model_type: str) -> Family:
    check_choice("model_type", model_type, model_types())
    return _FAMILIES[model_type]


def language_fields(config: Fields) -> Fields:
    """What a family's reader is given: the fields of a `config.json` that describe its language model."""
    family = get(config.get("model_type"))
    config.refuse("configuration_files", "transformers_weights")  # These make transformers read other files.
    if not family.text_types or (family.may_be_flat and "text_config" not in config):
        if "text_config" in config and "hidden_size" not in config:
            raise MoEJaxError("The language model is under text_config, so its Family needs text_types.")
        return config
    text = config.section("text_config")
    text.require("model_type", *family.text_types)
    outer = {name: config[name] for name in _OUTER if config.get(name) not in (None, {})}
    if "torch_dtype" in outer:
        text.pop("dtype", None)  # Or it would override the outer `torch_dtype`.
    return Fields(text | outer | {"model_type": config["model_type"]})


def register(model_type: str, family: Family, *, replace: bool = False) -> None:
    """Make `load` and `LLM` accept checkpoints of another `model_type`."""
    if not isinstance(family, Family):
        raise MoEJaxError(f"register takes a model_type and a Family, not a {type(family).__name__}.")
    if model_type in _FAMILIES and not replace:
        raise MoEJaxError(f"model_type {model_type!r} is already registered. Pass replace=True to override it.")
    _FAMILIES[model_type] = family
