"""Ai2's OLMoE."""

from typing import Any

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common
from moe_jax.models.families.family import Family, Fields

DEFAULTS: dict[str, Any] = {
    "vocab_size": 50304,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-05,
    "num_attention_heads": 16,
    "rope_theta": 10000,
    "intermediate_size": 2048,
    "num_experts": 64,
    "num_experts_per_tok": 8,
}


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(DEFAULTS)
    clip = None if fields.get("clip_qkv") is None else fields.number("clip_qkv", above=0)
    attention = common.read_attention(fields, wide_qk_norm=True, clip=clip)
    experts = fields.count("num_local_experts", "num_experts")
    moe = common.read_moe(fields, experts, renormalize=fields.flag("norm_topk_prob"))
    return common.read_decoder(fields, attention, moe=moe)


FAMILY = Family(read_config, common.DECODER | common.ATTENTION | common.QK_NORMS | common.experts("mlp"))
