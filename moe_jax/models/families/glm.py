"""GLM, whose routing is DeepSeek-V3's.

GLM-4.5 has GQA, and GLM-4.7-Flash has MLA. GLM-5 adds a sparse-attention indexer, which GLM-5.2's layers share.
GLM-5.3-Flash has KDA in most layers, MLA with no RoPE and an indexer over pooled keys, and several residual streams.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, deepseek, kimi
from moe_jax.models.families.family import Family, Fields
from moe_jax.models.mixers.config import IndexerConfig, LatentAttentionConfig, MixerConfig

GLM4_DEFAULTS: dict[str, Any] = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "num_hidden_layers": 46,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-05,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "rope_theta": 10000,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
}

GLM4_LITE_DEFAULTS: dict[str, Any] = deepseek.V3_DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "num_hidden_layers": 47,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-05,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 1,
}

GLM5_DEFAULTS: dict[str, Any] = deepseek.V32_DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 6144,
    "num_hidden_layers": 78,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "intermediate_size": 12288,
    "n_group": 1,
    "topk_group": 1,
}


GLM5_NEXT_DEFAULTS: dict[str, Any] = GLM5_DEFAULTS | {
    "hidden_size": 4096,
    "num_hidden_layers": 45,
    "max_position_embeddings": 1048576,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "index_kpool": 16,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "n_routed_experts": 288,
    "swiglu_limit": 10,
}


def read_glm4(fields: Fields) -> ModelConfig:
    fields.set_defaults(GLM4_DEFAULTS)
    fields.setdefault("num_nextn_predict_layers", fields.get("num_mtp_layers", 1))
    attention = common.read_attention(fields, partial_rotary=True, qk_norm=fields.flag("use_qk_norm"), out_bias=False)
    return deepseek.read_model(fields, attention, fields.count("num_local_experts", "n_routed_experts"), None)


def read_glm4_lite(fields: Fields) -> ModelConfig:
    fields.set_defaults(GLM4_LITE_DEFAULTS)
    kinds = fields.by_layer("mlp_layer_types", ["dense", "sparse"])
    kinds = kinds or ["dense"] + ["sparse"] * (fields.count("num_hidden_layers") - 1)
    experts = fields.count("num_local_experts", "n_routed_experts")
    return deepseek.read_model(fields, deepseek.read_attention(fields), experts, kinds)


def read_glm5(fields: Fields) -> ModelConfig:
    fields.set_defaults(GLM5_DEFAULTS)
    interleaved = common.read_switch(fields, "indexer_rope_interleave", usual=True)
    config = deepseek.read_with_indexer(fields, interleaved=interleaved)
    return dataclasses.replace(config, mixers=_with_shared_indexers(fields, config, {}))


def read_glm5_next(fields: Fields) -> ModelConfig:
    fields.set_defaults(GLM5_NEXT_DEFAULTS)
    for name in ("mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"):
        fields.require(name, True)
    fields.require("qk_rope_head_dim", 0)
    pool, budget, layers = map(fields.count, ("index_kpool", "index_topk", "num_hidden_layers"))
    if budget % pool:
        raise MoEJaxError(f"index_topk = {budget} must be a multiple of index_kpool = {pool}.")
    sizes: dict[str, Any] = {"num_heads": fields.count("index_n_heads"), "head_dim": fields.count("index_head_dim")}
    indexer = IndexerConfig(**sizes, top_k=budget // pool, pool=pool, pooling="gated", layer_norm=True)
    attention = deepseek.read_attention(fields, rotary=False, indexer=indexer, norm_eps=fields.number("rms_norm_eps"))
    mlp_kinds = fields.by_layer("mlp_layer_types", ["dense", "sparse"]) or (["dense"] * 3 + ["sparse"] * layers)
    experts, activation = fields.count("num_local_experts", "n_routed_experts"), common.read_limited_activation(fields)
    config = deepseek.read_model(fields, attention, experts, mlp_kinds, activation=activation)

    section = fields.section("linear_attn_config")
    bound = section.get("gate_lower_bound", fields["linear_lower_bound"])
    if bound is None and fields.get("linear_attn_config") is not None and section.flag("safe_gate", default=True):
        bound = -5
    linear = kimi.read_kda(fields, bound, common.read_activation(fields))
    sparse = ["indexed_attention", "deepseek_sparse_attention", "full_attention"]
    kinds = fields.by_layer("layer_types", ["linear_attention", *sparse])
    others = {i: linear for i in range(layers) if (kinds[i] not in sparse if kinds else i % 4 != 3)}
    mixers = _with_shared_indexers(fields, config, others)
    return dataclasses.replace(config, mixers=mixers, residual=common.read_streams(fields, learned_merge=False))


def _with_shared_indexers(
    fields: Fields, config: ModelConfig, others: Mapping[int, MixerConfig]
) -> tuple[tuple[int, MixerConfig], ...]:
    """The mixers: `others`, and the sparse layers that lend their choice of keys to the next or borrow it."""
    own, has_indexer = config.attention, _layers_with_an_indexer(fields)
    assert isinstance(own, LatentAttentionConfig)
    assert own.indexer is not None
    borrowers = [i for i in range(config.num_layers) if not has_indexer[i] and i not in others]
    if 0 in borrowers:
        raise MoEJaxError("The first layer must have a full indexer, since no layer before it has one to share.")
    if alone := next((i for i in borrowers if i - 1 in others), None):
        raise MoEJaxError(f"Layer {alone} must have a full indexer, since the layer before it has linear attention.")
    lends = dataclasses.replace(own, indexer=dataclasses.replace(own.indexer, shared=True))
    borrows = dataclasses.replace(own, indexer=None, shared_top_k=own.indexer.most_seen)
    mixers: dict[int, MixerConfig] = {i - 1: lends for i in borrowers}
    return tuple(sorted((mixers | dict.fromkeys(borrowers, borrows) | dict(others)).items()))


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

_POOLER: dict[str, Any] = {
    f"attention.indexer.pooler.{ours}": f"self_attn.indexer.index_kpool_compress_{theirs}"
    for ours, theirs in {"gate.weight": "gate", "position_bias": "ape"}.items()
}
GLM5_NEXT = Family(
    read_glm5_next,
    {**deepseek.V3.tensors, **kimi.KDA_TENSORS, **common.STREAMS, **common.in_block(_POOLER)},
    draft_tensors=deepseek.V3.draft_tensors,
    skipped=("model.visual.", "visual."),
    respellings=(("model.", "model.language_model."),),
    text_types=("glm5_next_text",),
    may_be_flat=True,
    new_prefix=common.NESTED,
    adapter_prefixes=(common.NESTED_LAYERS,),
)
