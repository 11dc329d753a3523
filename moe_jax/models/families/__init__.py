"""The model families, by the `model_type` in their `config.json`."""

from moe_jax.errors import check_choice
from moe_jax.models.families import granite
from moe_jax.models.families.family import Family, Fields, Stored

__all__ = ["Family", "Fields", "Stored", "family_of"]

_FAMILIES: dict[str, Family] = {"granitemoe": granite.FAMILY}


def family_of(fields: Fields) -> Family:
    check_choice("model_type", fields.get("model_type"), sorted(_FAMILIES))
    return _FAMILIES[fields["model_type"]]
