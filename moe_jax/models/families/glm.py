"""GLM-5: DeepSeek-V3.2's design, with the indexer's rotary lanes interleaved."""

import dataclasses

from moe_jax.models.config import ModelConfig
from moe_jax.models.families import deepseek
from moe_jax.models.families.family import Fields


def read_config(fields: Fields) -> ModelConfig:
    # Layers that reuse an earlier layer's choice of keys are not supported.
    fields.by_layer("indexer_types", ["full"])
    fields.require("index_topk_freq", 1)
    fields.require("index_topk_pattern", "F" * fields.count("num_hidden_layers"))
    interleaved = fields.flag("indexer_rope_interleave", default=True)
    return deepseek.read_config(fields, deepseek.read_indexer(fields, interleaved=interleaved))


FAMILY = dataclasses.replace(deepseek.V3, read_config=read_config)
