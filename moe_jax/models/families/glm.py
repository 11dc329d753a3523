"""GLM, whose routing is DeepSeek-V3's.

GLM-4.5 has GQA, and GLM-4.7-Flash has MLA. GLM-5 adds a sparse-attention indexer, which GLM-5.2's layers share.
"""

import dataclasses

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import LatentAttentionConfig, ModelConfig
from moe_jax.models.families import common, deepseek, defaults
from moe_jax.models.families.family import Fields


def read_glm4(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.GLM4)
    fields.setdefault("num_nextn_predict_layers", fields.get("num_mtp_layers", 1))
    attention = common.read_attention(fields, partial_rotary=True, qk_norm=fields.flag("use_qk_norm"), out_bias=False)
    return deepseek.read_model(fields, attention, fields.count("num_local_experts", "n_routed_experts"), None)


def read_glm4_lite(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.GLM4_LITE)
    kinds = fields.by_layer("mlp_layer_types", ["dense", "sparse"])
    kinds = kinds or ["dense"] + ["sparse"] * (fields.count("num_hidden_layers") - 1)
    experts = fields.count("num_local_experts", "n_routed_experts")
    return deepseek.read_model(fields, deepseek.read_attention(fields), experts, kinds)


def read_glm5(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.GLM5)
    interleaved = common.read_switch(fields, "indexer_rope_interleave", usual=True)
    config = deepseek.read_with_indexer(fields, interleaved=interleaved)
    own, has_indexer = config.attention, _layers_with_an_indexer(fields)
    assert isinstance(own, LatentAttentionConfig)
    assert own.indexer is not None
    if not has_indexer[0]:
        raise MoEJaxError("The first layer must have a full indexer, since no layer before it has one to share.")
    lends = dataclasses.replace(own, indexer=dataclasses.replace(own.indexer, shared=True))
    borrows = dataclasses.replace(own, indexer=None, shared_top_k=own.indexer.top_k)
    mixers = {i: lends for i in range(config.num_layers - 1) if not has_indexer[i + 1]}
    mixers |= {i: borrows for i in range(config.num_layers) if not has_indexer[i]}
    return dataclasses.replace(config, mixers=tuple(sorted(mixers.items())))


def _layers_with_an_indexer(fields: Fields) -> list[bool]:
    """Whether each layer has its own indexer. A config can say so in three ways, and the first that is given wins."""
    if isinstance(letters := fields.get("index_topk_pattern"), str):
        fields["index_topk_pattern"] = [{"F": "full", "S": "shared"}.get(letter) for letter in letters]
    for name in ("indexer_types", "index_topk_pattern"):
        if kinds := fields.by_layer(name, ["full", "shared"]):
            return [kind == "full" for kind in kinds]
    period = max(1, fields.count("index_topk_freq", default=1, minimum=0))
    leading = fields.count("index_skip_topk_offset", default=2, minimum=0)
    return [max(i + 1 - leading, 0) % period == 0 for i in range(fields.count("num_hidden_layers"))]


GLM4 = dataclasses.replace(
    deepseek.V3, read_config=read_glm4, tensors={**deepseek.V3.tensors, **common.ATTENTION, **common.QK_NORMS}
)
GLM4_LITE = dataclasses.replace(deepseek.V3, read_config=read_glm4_lite)
GLM5 = dataclasses.replace(deepseek.V3, read_config=read_glm5)
