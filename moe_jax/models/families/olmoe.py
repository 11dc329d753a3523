"""Ai2's OLMoE."""

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.OLMOE)
    clip = None if fields.get("clip_qkv") is None else fields.number("clip_qkv", above=0)
    attention = common.read_attention(fields, wide_qk_norm=True, clip=clip)
    experts = fields.count("num_local_experts", "num_experts")
    moe = common.read_moe(fields, experts, renormalize=fields.flag("norm_topk_prob"))
    return common.read_decoder(fields, attention, moe=moe)


FAMILY = Family(read_config, common.DECODER | common.ATTENTION | common.QK_NORMS | common.experts("mlp"))
