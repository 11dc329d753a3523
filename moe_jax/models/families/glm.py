"""GLM-5: DeepSeek-V3.2's design, with the indexer's rotary lanes interleaved."""

import dataclasses

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import deepseek, defaults
from moe_jax.models.families.family import Fields


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.GLM)
    if key := _key_that_shares_indexers(fields):
        raise MoEJaxError(
            f"{key} must give every layer a full indexer. Reusing an earlier layer's choice of keys is not supported."
        )
    return deepseek.read_with_indexer(fields, interleaved=deepseek.read_interleave(fields, "indexer_rope_interleave"))


def _key_that_shares_indexers(fields: Fields) -> str | None:
    """There are three ways to say which layers have an indexer, and the first that is given counts."""
    layers = fields.count("num_hidden_layers")
    for key in ("indexer_types", "index_topk_pattern"):
        if fields.get(key) is not None:
            return None if fields[key] in (["full"] * layers, "F" * layers) else key
    period = fields.count("index_topk_freq", default=1, minimum=0)
    leading = fields.count("index_skip_topk_offset", default=2, minimum=0)
    return "index_topk_freq" if period > 1 and layers > leading else None


FAMILY = dataclasses.replace(deepseek.V3, read_config=read_config)
