"""Llama and models of its design, such as SmolLM2; and Mixtral, which is that with experts."""

from typing import Any

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common
from moe_jax.models.families.family import Family, Fields

LLAMA_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-06,
    "num_attention_heads": 32,
    "rope_theta": 10000,
    "intermediate_size": 11008,
}

MIXTRAL_DEFAULTS: dict[str, Any] = LLAMA_DEFAULTS | {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "rope_theta": 1_000_000,
    "intermediate_size": 14336,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def read_llama(fields: Fields) -> ModelConfig:
    fields.set_defaults(LLAMA_DEFAULTS)
    fields.require("mlp_bias", False)
    return common.read_decoder(fields, common.read_attention(fields), **common.read_without_experts(fields))


def read_mixtral(fields: Fields) -> ModelConfig:
    fields.set_defaults(MIXTRAL_DEFAULTS)
    attention = common.read_attention(fields, bias=False)
    moe = common.read_moe(fields, fields.count("num_experts", "num_local_experts"))
    jitter = fields.number("router_jitter_noise", default=0)
    return common.read_decoder(fields, attention, moe=moe, router_jitter=jitter, **common.read_window(fields))


LLAMA = Family(read_llama, common.DECODER | common.ATTENTION | common.mlp("mlp", "mlp"))
MIXTRAL = Family(read_mixtral, common.DECODER | common.ATTENTION | common.experts("block_sparse_moe", "w1", "w3", "w2"))
