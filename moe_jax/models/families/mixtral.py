"""Mixtral."""

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common
from moe_jax.models.families.family import Family, Fields
from moe_jax.moe.config import MoEConfig


def read_config(fields: Fields) -> ModelConfig:
    return ModelConfig(
        **common.read_decoder(fields),
        **common.read_window(fields),
        attention=common.read_attention(fields),
        moe=MoEConfig(
            fields.count("hidden_size"),
            fields.count("intermediate_size"),
            fields.count("num_local_experts", "num_experts"),
            fields.count("num_experts_per_tok"),
            activation=common.read_activation(fields),
        ),
    )


FAMILY = Family(read_config, common.DECODER | common.ATTENTION | common.experts("block_sparse_moe", "w1", "w3", "w2"))
