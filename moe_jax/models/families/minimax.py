"""MiniMax-M2 and its successors."""

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields, Stored


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.MINIMAX)
    # The publisher's code reads these, and transformers takes them to have these values.
    fields.require("scoring_func", "sigmoid")
    fields.require("use_routing_bias", True)
    fields.require("use_qk_norm", True)
    fields.require("qk_norm_type", "per_layer")
    fields.require("shared_intermediate_size", 0)
    if fields.get("rotary_dim") is not None:
        fields.setdefault("partial_rotary_factor", fields.count("rotary_dim") / fields.count("head_dim"))
    attention = common.read_attention(fields, partial_rotary=True, wide_qk_norm=True, bias=False)
    experts = fields.count("num_experts", "num_local_experts")
    moe = common.read_moe(fields, experts, scoring="sigmoid", selection_bias=True)
    jitter = fields.number("router_jitter_noise", default=0)
    return common.read_decoder(fields, attention, moe=moe, router_jitter=jitter)


_BIAS = [Stored(f"{module}.e_score_correction_bias") for module in ("block_sparse_moe", "mlp")]
_MOE = common.experts("block_sparse_moe", "w1", "w3", "w2") | common.in_block({"moe.router.selection_bias": _BIAS})

FAMILY = Family(read_config, common.DECODER | common.ATTENTION | common.QK_NORMS | _MOE)
