"""OpenAI's gpt-oss."""

from typing import Any

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common
from moe_jax.models.families.family import Family, Fields, Stored

DEFAULTS: dict[str, Any] = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150_000,
    "intermediate_size": 2880,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}

_ROPE = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(DEFAULTS)
    if fields.get("rope_parameters") is None:
        fields["rope_parameters"] = _ROPE
    fields.require("swiglu_limit", 7)
    fields.require("swiglu_alpha", 1.702)
    experts = fields.count("num_experts", "num_local_experts")
    moe = common.read_moe(fields, experts, activation="clamped_swiglu", router_bias=True, expert_bias=True)
    window = common.read_window(fields, common.sliding_layers(fields, range(0, fields.count("num_hidden_layers"), 2)))
    return common.read_decoder(fields, common.read_attention(fields, sinks=True), moe=moe, **window)


_OWN = common.linears({"moe.router": "mlp.router"}) | common.in_block(
    {
        "attention.sinks": "self_attn.sinks",
        "moe.experts.gate": [Stored("mlp.experts.gate_up_proj", "even", transposed=True)],
        "moe.experts.up": [Stored("mlp.experts.gate_up_proj", "odd", transposed=True)],
        "moe.experts.down": [Stored("mlp.experts.down_proj", transposed=True)],
        "moe.experts.gate_bias": [Stored("mlp.experts.gate_up_proj_bias", "even")],
        "moe.experts.up_bias": [Stored("mlp.experts.gate_up_proj_bias", "odd")],
        "moe.experts.down_bias": "mlp.experts.down_proj_bias",
    }
)

# Half the layers have a short sliding window, whose old pages only the v2 cache manager frees.
FAMILY = Family(read_config, common.DECODER | common.ATTENTION | _OWN, defaults={"kv_cache": {"manager": "v2"}})
