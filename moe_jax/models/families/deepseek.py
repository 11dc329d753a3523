"""DeepSeek-V2, DeepSeek-V3 and R1, which have MLA, and DeepSeek-V3.2, which adds a sparse-attention indexer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from moe_jax.errors import check_choice
from moe_jax.models.config import AttentionConfig, IndexerConfig, LatentAttentionConfig, ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields, Stored


def read_v2(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.DEEPSEEK_V2)
    fields.require("scoring_func", "softmax")
    fields.require("mlp_bias", False)
    check_choice("topk_method", fields["topk_method"], ["greedy", "group_limited_greedy"])
    routing: dict[str, Any] = {"renormalize": common.read_switch(fields, "norm_topk_prob", usual=False)}
    if fields["topk_method"] == "group_limited_greedy":
        routing |= _read_groups(fields) | {"group_score": "max"}
    fields["rope_interleave"] = True
    experts = fields.count("num_experts", "n_routed_experts")
    return _read_model(fields, read_attention(fields), experts, None, **routing)


def read_v3(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.DEEPSEEK_V3)
    fields.setdefault("num_nextn_predict_layers", fields.get("num_mtp_layers", 1))
    experts = fields.count("num_local_experts", "n_routed_experts")
    return read_model(fields, read_attention(fields), experts, mlp_kinds=None)


def read_v32(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.DEEPSEEK_V32)
    return read_with_indexer(fields, interleaved=False)


def read_with_indexer(fields: Fields, *, interleaved: bool) -> ModelConfig:
    """The config of a model with sparse MLA. `interleaved` is the layout of the indexer's RoPE pairs."""
    fields["rope_interleave"] = common.read_switch(fields, "rope_interleave", usual=True)
    attention = read_attention(fields)
    indexer = IndexerConfig(
        num_heads=fields.count("index_n_heads"),
        head_dim=fields.count("index_head_dim"),
        top_k=fields.count("index_topk"),
        rope=dataclasses.replace(attention.rope, interleaved=interleaved),
    )
    experts = fields.count("num_local_experts", "num_experts", "n_routed_experts")
    mlp_kinds = fields.by_layer("mlp_layer_types", ["dense", "sparse"])
    return read_model(fields, dataclasses.replace(attention, indexer=indexer), experts, mlp_kinds)


def read_model(
    fields: Fields, attention: AttentionConfig | LatentAttentionConfig, experts: int, mlp_kinds: Sequence[str] | None
) -> ModelConfig:
    """A config with DeepSeek-V3's routing. `mlp_kinds` names the dense layers in place of `first_k_dense_replace`."""
    fields.require("scoring_func", "sigmoid")
    fields.require("topk_method", "noaux_tc")
    routing = {"scoring": "sigmoid", "renormalize": fields.flag("norm_topk_prob"), "selection_bias": True}
    return _read_model(fields, attention, experts, mlp_kinds, **routing, **_read_groups(fields))


def _read_groups(fields: Fields) -> dict[str, Any]:
    return {"num_groups": fields.count("n_group"), "top_k_groups": fields.count("topk_group")}


def _read_model(
    fields: Fields, attention: AttentionConfig | LatentAttentionConfig, experts: int, mlp_kinds: Any, **routing: Any
) -> ModelConfig:
    fields.require("moe_layer_freq", 1)
    layers = range(fields.count("num_hidden_layers"))
    if mlp_kinds:
        dense = tuple(i for i in layers if mlp_kinds[i] == "dense")
    else:
        dense = tuple(layers[: fields.count("first_k_dense_replace", minimum=0)])
    shared = fields.count("moe_intermediate_size") * fields.count("n_shared_experts", minimum=0)
    routing["routed_scaling_factor"] = fields.number("routed_scaling_factor")
    moe = common.read_moe(fields, experts, "moe_intermediate_size", shared_intermediate_size=shared, **routing)
    dense_width = fields.count("intermediate_size") if dense else 0
    return common.read_decoder(fields, attention, moe=moe, dense_layers=dense, dense_width=dense_width)


def read_attention(fields: Fields) -> LatentAttentionConfig:
    rope, gain = common.read_rope(fields, interleaved=fields.flag("rope_interleave"))
    nope_dim, rope_dim = fields.count("qk_nope_head_dim"), fields.count("qk_rope_head_dim")
    return LatentAttentionConfig(
        num_heads=fields.count("num_attention_heads"),
        q_rank=fields.count("q_lora_rank", default=0, minimum=0) or None,
        kv_rank=fields.count("kv_lora_rank"),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=fields.count("v_head_dim"),
        scale=(nope_dim + rope_dim) ** -0.5 * gain,
        rope=rope,
        bias=fields.flag("attention_bias"),
    )


_MODULES = {
    "q_down": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "out": "o_proj",
    "indexer.q": "indexer.wq_b",
    "indexer.k": "indexer.wk",
    "indexer.k_norm": "indexer.k_norm",
    "indexer.head_weights": "indexer.weights_proj",
}
_Q = [Stored("self_attn.q_b_proj.weight", when=lambda mixer: bool(mixer.q_rank)), Stored("self_attn.q_proj.weight")]
_TENSORS = {
    **common.DECODER,
    **common.experts("mlp"),
    **common.mlp("mlp", "mlp"),
    **common.mlp("moe.shared_experts", "mlp.shared_experts"),
    **common.linears({f"attention.{path}": f"self_attn.{name}" for path, name in _MODULES.items()}),
    **common.in_block({"attention.q.weight": _Q, "attention.kv_up": "self_attn.kv_b_proj.weight"}),
    **common.in_block({"moe.router.selection_bias": "mlp.gate.e_score_correction_bias"}),
}

_DRAFT_TENSORS = common.linears(
    {"embedding_norm": "enorm", "hidden_norm": "hnorm", "join": "eh_proj", "norm": "shared_head.norm"}
)

V2 = Family(read_v2, _TENSORS)
V3 = Family(read_v3, _TENSORS, draft_tensors=_DRAFT_TENSORS)
V32 = dataclasses.replace(V3, read_config=read_v32)
