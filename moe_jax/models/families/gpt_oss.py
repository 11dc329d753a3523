"""OpenAI's gpt-oss."""

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields, Stored


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.GPT_OSS)
    if fields.get("rope_parameters") is None:
        fields["rope_parameters"] = defaults.GPT_OSS_ROPE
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
