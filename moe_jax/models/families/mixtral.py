"""Mixtral."""

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.MIXTRAL)
    attention = common.read_attention(fields, bias=False)
    moe = common.read_moe(fields, fields.count("num_experts", "num_local_experts"))
    jitter = fields.number("router_jitter_noise", default=0)
    return common.read_decoder(fields, attention, moe=moe, router_jitter=jitter, **common.read_window(fields))


FAMILY = Family(read_config, common.DECODER | common.ATTENTION | common.experts("block_sparse_moe", "w1", "w3", "w2"))
