"""IBM Granite MoE."""

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields, Stored


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.GRANITE)
    return common.read_decoder(
        fields,
        common.read_attention(fields, scale=fields.number("attention_multiplier")),
        moe=common.read_moe(fields, fields.count("num_local_experts")),
        embedding_scale=fields.number("embedding_multiplier"),
        residual_scale=fields.number("residual_multiplier"),
        logit_scale=1 / fields.number("logits_scaling", above=0),
    )


def _either(*names: str, part: str | None = None) -> list[Stored]:
    return [Stored._make([f"block_sparse_moe.{name}", part, False, None]) for name in names]


# The published names, then those that transformers 5 uses in memory.
_MOE = common.in_block(
    {
        "moe.router.weight": _either("router.layer.weight", "router.weight"),
        "moe.experts.gate": _either("input_linear.weight", "experts.gate_up_proj", part="first_half"),
        "moe.experts.up": _either("input_linear.weight", "experts.gate_up_proj", part="second_half"),
        "moe.experts.down": _either("output_linear.weight", "experts.down_proj"),
    }
)

FAMILY = Family(read_config, common.DECODER | common.ATTENTION | _MOE)
