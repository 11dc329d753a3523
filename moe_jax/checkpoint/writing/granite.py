"""Granite as the Mixtral that computes the same, since transformers reads packed experts only under the latter's names.

Granite is Mixtral with four multipliers. Divide its residual stream by the residual multiplier, and no block needs that
one. The others go into the embeddings, the queries and the last norm. No code changes, and nor does any expert's scale.
"""

import dataclasses
from typing import Any

import numpy as np

from moe_jax.checkpoint.reading.source import source_of_fields
from moe_jax.checkpoint.skeleton import Site
from moe_jax.errors import MoEJaxError
from moe_jax.models.config import AttentionConfig, ModelConfig
from moe_jax.quant.packed import FORMATS, Packed

_GRANITES_OWN = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")


def as_mixtral(
    fields: dict[str, Any], config: ModelConfig, packed: list[Site]
) -> tuple[dict[str, Any], dict[str, float]]:
    """The Mixtral's `config.json`, and what to multiply weights by, by their paths."""
    attention, stream = config.attention, config.residual_scale
    assert isinstance(attention, AttentionConfig)
    if attention.bias or not stream or not config.embedding_scale:
        raise MoEJaxError(
            "A Granite's packed experts are saved as a Mixtral's, which cannot have attention_bias or a multiplier of "
            "zero. Export without packed=True."
        )
    embedding, queries = config.embedding_scale / stream, attention.scale * attention.head_dim**0.5
    factors = {f"layers.{layer}.attention.q.weight": queries for layer in range(config.num_layers)}
    factors["embedding.weight"] = embedding
    factors["norm.weight"] = config.logit_scale / (embedding if config.tie_embeddings else 1)
    for site in packed:
        if site.path in factors and FORMATS[format := site.variable.get_value().format].decode_scale:
            raise MoEJaxError(f"A Granite cannot be saved with {site.path} in {format}. Export without packed=True.")
    own = source_of_fields(fields).fields  # With Granite's defaults, where Mixtral has others.
    if "rope_theta" in own.section("rope_parameters"):
        del own["rope_theta"]
    return {name: value for name, value in own.items() if name not in _GRANITES_OWN} | {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "num_key_value_heads": attention.num_kv_heads,
        "rms_norm_eps": config.norm_eps / stream**2,
        "sliding_window": None,
    }, factors


def scaled[W: (np.ndarray, Packed)](weight: W, factor: float) -> W:
    """A weight times a factor. Its values or scales widen to float32 if their own type would round them."""
    if factor == 1:
        return weight
    if isinstance(weight, Packed):
        return dataclasses.replace(weight, scales=scaled(weight.scales, factor))
    wide = weight.astype(np.float32) * np.float32(factor)
    with np.errstate(over="ignore"):
        narrow = wide.astype(weight.dtype)
    return narrow if np.array_equal(narrow, wide) else wide
