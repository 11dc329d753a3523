"""DeepSeek-V2, DeepSeek-V3 and R1, which have MLA, and DeepSeek-V3.2, which adds a sparse-attention indexer.

DeepSeek-V4 has compressed attention and several residual streams, and routes by token id in its first layers.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, llama
from moe_jax.models.families.family import Family, Fields, Stored
from moe_jax.models.mixers.config import (
    AttentionConfig,
    CompressedAttentionConfig,
    IndexerConfig,
    LatentAttentionConfig,
)

V2_DEFAULTS: dict[str, Any] = llama.LLAMA_DEFAULTS | {
    "vocab_size": 102400,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 1407,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "topk_method": "greedy",
    "routed_scaling_factor": 1,
}

V3_DEFAULTS: dict[str, Any] = V2_DEFAULTS | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "max_position_embeddings": 4096,
    "num_attention_heads": 128,
    "topk_method": "noaux_tc",
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

V32_DEFAULTS: dict[str, Any] = V3_DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}


V4_DEFAULTS: dict[str, Any] = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10,
    "num_nextn_predict_layers": 1,
}
# V4's kinds of layer, by the `compress_ratios` that its publisher gives them.
_WINDOW, _INDEXED, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_BY_RATIO = {0: _WINDOW, 4: _INDEXED, 128: _HEAVY}


def read_v2(fields: Fields) -> ModelConfig:
    fields.set_defaults(V2_DEFAULTS)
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
    fields.set_defaults(V3_DEFAULTS)
    fields.setdefault("num_nextn_predict_layers", fields.get("num_mtp_layers", 1))
    experts = fields.count("num_local_experts", "n_routed_experts")
    return read_model(fields, read_attention(fields), experts, mlp_kinds=None)


def read_v32(fields: Fields) -> ModelConfig:
    fields.set_defaults(V32_DEFAULTS)
    return read_with_indexer(fields, interleaved=False)


def read_v4(fields: Fields) -> ModelConfig:
    fields.set_defaults(V4_DEFAULTS)
    assumed = {"num_key_value_heads": 1, "n_shared_experts": 1, "mlp_bias": False, "topk_method": "noaux_tc"}
    for name, value in assumed.items():
        fields.require(name, value)
    check_choice("scoring_func", fields["scoring_func"], ["sqrtsoftplus", "sigmoid"])
    width = "intermediate_size" if fields.get("intermediate_size") else "moe_intermediate_size"
    moe = common.read_moe(
        fields,
        fields.count("num_local_experts", "n_routed_experts"),
        width,
        scoring=fields["scoring_func"],
        renormalize=common.read_switch(fields, "norm_topk_prob", usual=True),
        selection_bias=True,
        routed_scaling_factor=fields.number("routed_scaling_factor"),
        shared_intermediate_size=fields.count(width),
        activation=common.read_limited_activation(fields),
    )
    layers = tuple(range(fields.count("num_hidden_layers")))
    by_token = layers[: fields.count("num_hash_layers", default=3, minimum=0)]
    if routing := fields.by_layer("mlp_layer_types", ["hash_moe", "moe"]):
        by_token = tuple(i for i in layers if routing[i] == "hash_moe")
    mixers = _read_compressed(fields)
    return common.read_decoder(
        fields,
        mixers[_WINDOW],
        moe=moe,
        mixers=tuple(enumerate(mixers[kind] for kind in _kinds_of_v4(fields))),
        token_routed_layers=by_token,
        residual=common.read_streams(fields, learned_merge=True),
    )


def _kinds_of_v4(fields: Fields) -> list[str]:
    layers, ratios = fields.count("num_hidden_layers"), fields.get("compress_ratios")
    if kinds := fields.by_layer("layer_types", [_WINDOW, _INDEXED, _HEAVY]):
        return kinds
    if ratios is None:
        return [_INDEXED if i > 2 and i % 2 else _HEAVY for i in range(layers)]
    if not isinstance(ratios, list) or len(ratios) < layers or not all(ratio in list(_BY_RATIO) for ratio in ratios):
        raise MoEJaxError(f"compress_ratios must list 0, 4 or 128 for each of the {layers} layers.")
    return [_BY_RATIO[ratio] for ratio in ratios[:layers]]  # A draft layer's may follow.


def _read_compressed(fields: Fields) -> dict[str, CompressedAttentionConfig]:
    """The attention of each kind of layer. Those that compress have a RoPE of their own, with any YaRN."""
    dim, given = fields.count("head_dim"), fields.section("rope_scaling") or fields.section("rope_parameters")
    ropes = {name: given.section(name) for name in ("main", "compress")}
    if not all(ropes.values()):
        stretched = {"attention_factor": 1} | given | {"rope_theta": fields["compress_rope_theta"]}
        ropes = {"main": Fields(rope_theta=fields["rope_theta"]), "compress": Fields(stretched)}
    usual_share = fields.count("qk_rope_head_dim") / dim if fields.get("qk_rope_head_dim") else 1 / 8
    share = fields.number("partial_rotary_factor", default=usual_share)

    def with_rope(name: str) -> dict[str, Any]:
        own = Fields(rope_parameters=ropes[name], max_position_embeddings=fields["max_position_embeddings"])
        rope_dim = int(dim * ropes[name].number("partial_rotary_factor", default=share))
        return {"rope": common.read_rope(own, interleaved=True, partial=True)[0], "rope_dim": rope_dim}

    window = CompressedAttentionConfig(
        num_heads=fields.count("num_attention_heads"),
        head_dim=dim,
        q_rank=fields.count("q_lora_rank"),
        window=fields.count("sliding_window"),
        out_groups=fields.count("o_groups"),
        out_rank=fields.count("o_lora_rank"),
        **with_rope("main"),
    )
    rates = fields.section("compress_rates")
    small = fields.count("compress_rate_csa", default=rates.count(_INDEXED, default=4))
    large = fields.count("compress_rate_hca", default=rates.count(_HEAVY, default=128))
    heads, width, top_k = map(fields.count, ("index_n_heads", "index_head_dim", "index_topk"))
    indexer = IndexerConfig(num_heads=heads, head_dim=width, top_k=top_k, pool=small, pooling="overlapping")
    return {
        _WINDOW: window,
        _INDEXED: dataclasses.replace(window, **with_rope("compress"), pool=small, indexer=indexer),
        _HEAVY: dataclasses.replace(window, **with_rope("compress"), pool=large),
    }


def read_with_indexer(fields: Fields, *, interleaved: bool) -> ModelConfig:
    """The config of a model with sparse MLA. `interleaved` is the layout of the indexer's RoPE pairs."""
    fields["rope_interleave"] = common.read_switch(fields, "rope_interleave", usual=True)
    attention = read_attention(fields)
    indexer = IndexerConfig(
        num_heads=fields.count("index_n_heads"),
        head_dim=fields.count("index_head_dim"),
        top_k=fields.count("index_topk"),
        rope=attention.rope and dataclasses.replace(attention.rope, interleaved=interleaved),
    )
    experts = fields.count("num_local_experts", "num_experts", "n_routed_experts")
    mlp_kinds = fields.by_layer("mlp_layer_types", ["dense", "sparse"])
    return read_model(fields, dataclasses.replace(attention, indexer=indexer), experts, mlp_kinds)


def read_model(
    fields: Fields,
    attention: AttentionConfig | LatentAttentionConfig,
    experts: int,
    mlp_kinds: Sequence[str] | None,
    **options: Any,
) -> ModelConfig:
    """A config with DeepSeek-V3's routing. `mlp_kinds` names the dense layers in place of `first_k_dense_replace`.

    `options` are further ones of `MoEConfig`.
    """
    fields.require("scoring_func", "sigmoid")
    fields.require("topk_method", "noaux_tc")
    routing = {"scoring": "sigmoid", "renormalize": fields.flag("norm_topk_prob"), "selection_bias": True}
    return _read_model(fields, attention, experts, mlp_kinds, **routing, **_read_groups(fields), **options)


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


def read_attention(fields: Fields, *, rotary: bool = True, **options: Any) -> LatentAttentionConfig:
    rope, gain = common.read_rope(fields, interleaved=fields.flag("rope_interleave")) if rotary else (None, 1)
    nope_dim, rope_dim = fields.count("qk_nope_head_dim"), fields.count("qk_rope_head_dim", minimum=int(rotary))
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
        **options,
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
_Q = [
    Stored("self_attn.q_b_proj.weight", when=lambda mixer: bool(getattr(mixer, "q_rank", None))),
    Stored("self_attn.q_proj.weight"),
]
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

# For each of V4's weights in a layer: the publisher's name, and transformers'.
_V4_ATTENTION = {
    "q_down.weight": ("wq_a.weight", "q_a_proj.weight"),
    "q_norm.weight": ("q_norm.weight", "q_a_norm.weight"),
    "q.weight": ("wq_b.weight", "q_b_proj.weight"),
    "kv.weight": ("wkv.weight", "kv_proj.weight"),
    "kv_norm.weight": ("kv_norm.weight", "kv_norm.weight"),
    "sinks": ("attn_sink", "sinks"),
    "out_down": ("wo_a.weight", "o_a_proj.weight"),
    "out.weight": ("wo_b.weight", "o_b_proj.weight"),
    "compressor.kv.weight": ("compressor.wkv.weight", "compressor.kv_proj.weight"),
    "compressor.pooler.gate.weight": ("compressor.wgate.weight", "compressor.gate_proj.weight"),
    "compressor.pooler.position_bias": ("compressor.ape", "compressor.position_bias"),
    "compressor.pooler.norm.weight": ("compressor.norm.weight", "compressor.kv_norm.weight"),
    "indexer.q.weight": ("indexer.wq_b.weight", "compressor.indexer.q_b_proj.weight"),
    "indexer.k.weight": ("indexer.compressor.wkv.weight", "compressor.indexer.kv_proj.weight"),
    "indexer.head_weights.weight": ("indexer.weights_proj.weight", "compressor.indexer.scorer.weights_proj.weight"),
    "indexer.pooler.gate.weight": ("indexer.compressor.wgate.weight", "compressor.indexer.gate_proj.weight"),
    "indexer.pooler.position_bias": ("indexer.compressor.ape", "compressor.indexer.position_bias"),
    "indexer.pooler.norm.weight": ("indexer.compressor.norm.weight", "compressor.indexer.kv_norm.weight"),
}
_V4_NAMES = {
    **{f"attention.{path}": (f"attn.{own}", f"self_attn.{held}") for path, (own, held) in _V4_ATTENTION.items()},
    "attention_norm.weight": ("attn_norm.weight", "input_layernorm.weight"),
    "mlp_norm.weight": ("ffn_norm.weight", "post_attention_layernorm.weight"),
    "moe.router.selection_bias": ("ffn.gate.bias", "mlp.gate.e_score_correction_bias"),
    "token_routes": ("ffn.gate.tid2eid", "mlp.gate.tid2eid"),
    **{
        f"moe.shared_experts.{name}": (f"ffn.shared_experts.{short}.weight", f"mlp.shared_experts.{name}_proj.weight")
        for name, short in {"gate": "w1", "up": "w3", "down": "w2"}.items()
    },
}
_V4_HEAD = {"mix": "fn", "base": "base", "scale": "scale"}
_V4_TENSORS = {
    "embedding.weight": common.first_or_held("embed.weight", "model.embed_tokens.weight"),
    "norm.weight": [Stored("model.norm.weight")],
    "head.weight": common.first_or_held("head.weight", "lm_head.weight"),
    **{
        f"head_connection.{ours}": common.first_or_held(f"hc_head_{theirs}", f"model.hc_head.hc_{theirs}")
        for ours, theirs in _V4_HEAD.items()
    },
    **common.STREAMS,
    **common.experts("ffn", "w1", "w3", "w2"),
    **common.in_block({path: common.first_or_held(*names) for path, names in _V4_NAMES.items()}),
}
# transformers saves this one under a third name.
_V4_TENSORS["layers.{layer}.attention.kv_norm.weight"].append(Stored("model.layers.{layer}.attn.norm.weight"))
_MTP = "model.mtp.0."
_V4_DRAFT = {
    **common.draft_modules(_MTP, embedding_norm="enorm", hidden_norm="hnorm", norm="norm"),
    **common.draft_modules(_MTP, from_embedding="e_proj", from_stream="h_proj"),
    **{f"head_connection.{ours}": f"{_MTP}hc_head_{theirs}" for ours, theirs in _V4_HEAD.items()},
}
V4 = Family(
    read_v4,
    _V4_TENSORS,
    skipped=("mtp.", "model.mtp."),
    draft_tensors=common.draft_layer(_V4_TENSORS, _V4_DRAFT, _MTP),
    draft_prefix=_MTP,
    unread_methods=("compressed-tensors",),
    respellings=(("model.", ""),),  # The publisher's names have no "model." before them.
)
