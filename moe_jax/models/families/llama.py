"""Llama, and models of its design such as SmolLM2. They have no experts."""

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.LLAMA)
    fields.require("mlp_bias", False)
    return common.read_decoder(fields, common.read_attention(fields), **common.read_without_experts(fields))


FAMILY = Family(read_config, common.DECODER | common.ATTENTION | common.mlp("mlp", "mlp"))
