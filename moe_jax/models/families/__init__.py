"""The model families, by the `model_type` in their `config.json`."""

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.families import deepseek, glm, gpt_oss, granite, kimi, mixtral, qwen3
from moe_jax.models.families.family import Family, Fields, Stored

__all__ = ["Family", "Stored", "get", "register"]

_FAMILIES: dict[str, Family] = {
    "deepseek_v3": deepseek.V3,
    "deepseek_v32": deepseek.V32,
    "glm_moe_dsa": glm.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granite.FAMILY,
    "kimi_k2": kimi.K2,
    "kimi_k25": kimi.K25,
    "mixtral": mixtral.FAMILY,
    "qwen3_moe": qwen3.FAMILY,
}
_BUILT_IN = frozenset(_FAMILIES)


def get(model_type: str) -> Family:
    check_choice("model_type", model_type, sorted(_FAMILIES))
    return _FAMILIES[model_type]


def language_fields(config: Fields) -> Fields:
    """What a family's reader is given: the fields of a `config.json` that describe its language model."""
    check_choice("model_type", model_type := config.get("model_type"), sorted(_FAMILIES))
    config.refuse("configuration_files", "transformers_weights")  # They send transformers to other files.
    if model_type == "kimi_k25":
        return kimi.k25_fields(config)
    if model_type in _BUILT_IN:
        return config
    # A registered family may be multimodal, and then its language model's fields win over the outer ones.
    return Fields(config | config.section("text_config") | {"model_type": model_type})


def register(model_type: str, family: Family, *, replace: bool = False) -> None:
    """Make `load` and `LLM` accept checkpoints of another `model_type`."""
    if not isinstance(model_type, str) or not isinstance(family, Family):
        raise MoEJaxError(
            f"register takes a model_type and a Family, not {model_type!r} and a {type(family).__name__}."
        )
    if model_type in _FAMILIES and not replace:
        raise MoEJaxError(f"model_type {model_type!r} is already registered. Pass replace=True to override it.")
    _FAMILIES[model_type] = family
