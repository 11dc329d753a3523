"""Mixtral."""

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields
from moe_jax.moe.config import MoEConfig


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.MIXTRAL)
    attention = common.read_attention(fields, bias=False)
    return ModelConfig(
        **common.read_decoder(fields, attention.rope),
        **common.read_window(fields),
        attention=attention,
        router_jitter=fields.number("router_jitter_noise", default=0),
        moe=MoEConfig(
            fields.count("hidden_size"),
            fields.count("intermediate_size"),
            fields.count("num_experts", "num_local_experts"),
            fields.count("num_experts_per_tok"),
            activation=common.read_activation(fields),
        ),
    )


FAMILY = Family(read_config, common.DECODER | common.ATTENTION | common.experts("block_sparse_moe", "w1", "w3", "w2"))
