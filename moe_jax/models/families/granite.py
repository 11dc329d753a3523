"""IBM Granite MoE."""

from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, llama
from moe_jax.models.families.family import Family, Fields, StandIn, Stored
from moe_jax.models.mixers.config import AttentionConfig

DEFAULTS: dict[str, Any] = llama.LLAMA_DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "attention_multiplier": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(DEFAULTS)
    return common.read_decoder(
        fields,
        common.read_attention(fields, scale=fields.number("attention_multiplier")),
        moe=common.read_moe(fields, fields.count("num_local_experts")),
        embedding_scale=fields.number("embedding_multiplier"),
        residual_scale=fields.number("residual_multiplier"),
        logit_scale=1 / fields.number("logits_scaling", above=0),
    )


def as_mixtral(fields: Fields, config: ModelConfig) -> StandIn:
    """transformers unpacks only experts that have tensors of their own, and has no such names for Granite.

    Granite is Mixtral with four multipliers. Divide its residual stream by the residual multiplier, and no block needs
    that one. The others go into the embeddings, the queries and the last norm.
    """
    attention, stream = config.attention, config.residual_scale
    assert isinstance(attention, AttentionConfig)
    if attention.bias or not (stream and config.embedding_scale and attention.scale):
        raise MoEJaxError(
            "A Granite's packed experts are saved as a Mixtral's, which cannot have attention_bias or a multiplier of "
            "zero. Export without packed=True."
        )
    embedding, queries = config.embedding_scale / stream, attention.scale * attention.head_dim**0.5
    factors = {f"layers.{layer}.attention.q.weight": queries for layer in range(config.num_layers)}
    factors["embedding.weight"] = embedding
    factors["norm.weight"] = config.logit_scale / (embedding if config.tie_embeddings else 1)
    dropped = {"embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"}
    dropped |= {"rope_theta"} & fields.section("rope_parameters").keys()
    changes = {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "num_key_value_heads": attention.num_kv_heads,
        "rms_norm_eps": config.norm_eps / stream**2,
        "sliding_window": None,
    }
    return StandIn({name: value for name, value in fields.items() if name not in dropped} | changes, factors)


def _either(published: str, held: str, part: Any = None) -> list[Stored]:
    return common.first_or_held(f"block_sparse_moe.{published}", f"block_sparse_moe.{held}", part=part)


# The published names, then those that transformers 5 uses in memory.
_MOE = common.in_block(
    {
        "moe.router.weight": _either("router.layer.weight", "router.weight"),
        "moe.experts.gate": _either("input_linear.weight", "experts.gate_up_proj", part="first_half"),
        "moe.experts.up": _either("input_linear.weight", "experts.gate_up_proj", part="second_half"),
        "moe.experts.down": _either("output_linear.weight", "experts.down_proj"),
    }
)

FAMILY = Family(read_config, common.DECODER | common.ATTENTION | _MOE, stand_in=as_mixtral)
