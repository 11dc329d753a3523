"""Qwen3-MoE."""

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields
from moe_jax.moe.config import MoEConfig


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.QWEN3)
    step, named = fields.count("decoder_sparse_step"), fields.get("mlp_only_layers") or []
    if not isinstance(named, list) or not all(isinstance(layer, int) for layer in named):
        raise MoEJaxError(f"mlp_only_layers must be a list of layer numbers, not {named!r}.")
    mlp_only = set(named)
    dense = tuple(i for i in range(fields.count("num_hidden_layers")) if i in mlp_only or (i + 1) % step)
    attention = common.read_attention(fields, qk_norm=True)
    return ModelConfig(
        **common.read_decoder(fields, attention.rope),
        **(common.read_window(fields) if fields.flag("use_sliding_window") else {}),
        attention=attention,
        moe=MoEConfig(
            fields.count("hidden_size"),
            fields.count("moe_intermediate_size"),
            fields.count("num_local_experts", "num_experts"),
            fields.count("num_experts_per_tok"),
            renormalize=fields.flag("norm_topk_prob"),
            activation=common.read_activation(fields),
        ),
        dense_layers=dense,
        dense_width=fields.count("intermediate_size") if dense else 0,
    )


_NORMS = common.linears({"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"})

FAMILY = Family(
    read_config, common.DECODER | common.ATTENTION | _NORMS | common.experts("mlp") | common.mlp("mlp", "mlp")
)
