"""MiniMax-M2 and its successors, and the language model of MiniMax-M3, which attends to only some blocks of keys."""

import dataclasses
from typing import Any, cast

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common
from moe_jax.models.families.family import Family, Fields, Stored
from moe_jax.models.mixers.config import IndexerConfig

M2_DEFAULTS: dict[str, Any] = {
    "vocab_size": 200064,
    "hidden_size": 3072,
    "num_hidden_layers": 62,
    "max_position_embeddings": 196608,
    "rms_norm_eps": 1e-06,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5000000,
    "intermediate_size": 1536,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}


M3_DEFAULTS: dict[str, Any] = M2_DEFAULTS | {
    "hidden_size": 6144,
    "num_hidden_layers": 60,
    "max_position_embeddings": 524288,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_block_size": 128,
    "index_topk_blocks": 16,
    "index_local_blocks": 1,
    "intermediate_size": 3072,
    "dense_intermediate_size": 12288,
    "shared_intermediate_size": 3072,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 2,
    "swiglu_limit": 7,
}


def read_m2(fields: Fields) -> ModelConfig:
    fields.set_defaults(M2_DEFAULTS)
    # The publisher's code reads these, and transformers takes them to have these values.
    fields.require("scoring_func", "sigmoid")
    fields.require("use_routing_bias", True)
    fields.require("use_qk_norm", True)
    fields.require("qk_norm_type", "per_layer")
    fields.require("shared_intermediate_size", 0)
    if fields.get("rotary_dim") is not None:
        fields.setdefault("partial_rotary_factor", fields.count("rotary_dim") / fields.count("head_dim"))
    attention = common.read_attention(fields, partial_rotary=True, wide_qk_norm=True, bias=False)
    experts = fields.count("num_experts", "num_local_experts")
    moe = common.read_moe(fields, experts, scoring="sigmoid", selection_bias=True)
    jitter = fields.number("router_jitter_noise", default=0)
    return common.read_decoder(fields, attention, moe=moe, router_jitter=jitter)


def read_m3(fields: Fields) -> ModelConfig:
    fields.set_defaults(M3_DEFAULTS)
    sparse, layers = fields.section("sparse_attention_config"), range(fields.count("num_hidden_layers"))
    assumed = {"scoring_func": "sigmoid", "qk_norm_type": "per_head", "attention_output_gate": False}
    assumed |= dict.fromkeys(["use_routing_bias", "use_qk_norm", "use_gemma_norm"], True) | {"swiglu_alpha": 1.702}
    for name, value in assumed.items():  # The publisher's code reads these, and only these values are supported.
        fields.require(name, value)
    sparse.require("sparse_score_type", "max")
    sparse.require("sparse_init_block", 0)

    full = common.read_attention(fields, partial_rotary=True, qk_norm=True, bias=False)
    is_indexed = _flags(sparse, "sparse_attention_freq", layers, 0)
    if kinds := fields.by_layer("layer_types", ["full_attention", "indexed_attention", "minimax_m3_sparse"]):
        is_indexed = [kind != "full_attention" for kind in kinds]
    usual = dataclasses.replace(full, indexer=_read_indexer(fields)) if any(is_indexed) else full
    mixers = tuple((i, full) for i in layers if not is_indexed[i])
    kinds = fields.by_layer("mlp_layer_types", ["dense", "sparse"])
    has_experts = [kind == "sparse" for kind in kinds] if kinds else _flags(fields, "moe_layer_freq", layers, 1)
    moe = common.read_moe(
        fields,
        fields.count("num_experts", "num_local_experts"),
        scoring="sigmoid",
        selection_bias=True,
        routed_scaling_factor=fields.number("routed_scaling_factor"),
        shared_intermediate_size=fields.count("shared_intermediate_size"),
        activation=f"clamped_swiglu:{fields.number('swiglu_limit', above=0)}",
    )
    dense = tuple(i for i in layers if not has_experts[i])
    width = fields.count("dense_intermediate_size") if dense else 0
    return common.read_decoder(
        fields, usual, moe=moe, mixers=mixers, dense_layers=dense, dense_width=width, zero_centred_norms=True
    )


def _flags(fields: Fields, name: str, layers: range, usual: int) -> list[bool]:
    """From a 0 or a 1 for each layer. The list may go on past the last."""
    values = [usual] * len(layers) if fields.get(name) is None else fields[name]
    if not isinstance(values, list) or len(values) < len(layers) or not all(value in (0, 1) for value in values):
        raise MoEJaxError(f"{name} must list a 0 or a 1 for each of the {len(layers)} layers.")
    return list(map(bool, values))


def _read_indexer(fields: Fields) -> IndexerConfig:
    def size(published: str, held: str, minimum: int = 1) -> int:
        usual = fields.count(held, minimum=minimum)
        return fields.section("sparse_attention_config").count(published, default=usual, minimum=minimum)

    return IndexerConfig(
        num_heads=size("sparse_num_index_heads", "index_n_heads"),
        head_dim=size("sparse_index_dim", "index_head_dim"),
        top_k=size("sparse_topk_blocks", "index_topk_blocks"),
        pool=size("sparse_block_size", "index_block_size"),
        pooling="scores",
        local_pools=size("sparse_local_block", "index_local_blocks", minimum=0),
        weighted=False,
    )


def _cut_m3(fields: dict[str, Any], layers: int) -> None:
    for section in (fields, fields.get("sparse_attention_config") or {}):
        section |= {name: values[:layers] for name, values in section.items() if name.endswith("_freq") and values}


_BIAS = common.first_or_held("block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias")
_MOE = common.experts("block_sparse_moe", "w1", "w3", "w2") | common.in_block({"moe.router.selection_bias": _BIAS})

M2 = Family(read_m2, common.DECODER | common.ATTENTION | common.QK_NORMS | _MOE)


def _mlp_of_m3(path: str, published: str, held: str) -> common.TensorNames:
    """transformers holds its gate and up projections as one."""
    apart, fused = common.mlp(path, *dict.fromkeys([published, held]), held=held), f"{held}.gate_up_proj.weight"
    for name, part in (("gate", "first_half"), ("up", "second_half")):
        ((own, places),) = common.in_block({f"{path}.{name}": [Stored(fused, cast(Any, part), is_module=True)]}).items()
        apart[own] = [place._replace(is_module=False) for place in apart[own]] + places
    return apart


_INDEXER: dict[str, Any] = {
    f"attention.indexer.{ours}.weight": common.first_or_held(
        f"self_attn.index_{theirs}.weight", f"self_attn.indexer.{theirs}.weight"
    )
    for ours, theirs in {"q": "q_proj", "k": "k_proj", "q_norm": "q_norm", "k_norm": "k_norm"}.items()
}
_M3_TENSORS = {
    **M2.tensors,
    **_mlp_of_m3("mlp", "mlp", "mlp"),
    **_mlp_of_m3("moe.shared_experts", "block_sparse_moe.shared_experts", "mlp.shared_experts"),
    **common.in_block(
        {"moe.router.selection_bias": common.first_or_held(_BIAS[0].name, "mlp.gate.e_score_correction_bias")}
    ),
    **common.in_block(_INDEXER),
}
_MTP = "model.mtp.layers.0."
_DRAFT = common.draft_modules(_MTP, embedding_norm="enorm", hidden_norm="hnorm", join="eh_proj", norm="final_layernorm")
_TOWER = "vision_tower.", "multi_modal_projector.", "patch_merge_mlp."
M3 = Family(
    read_m3,
    _M3_TENSORS,
    prefix="language_model.",
    skipped=(*_TOWER, *(f"model.{name}" for name in _TOWER), "language_model.model.mtp."),
    draft_tensors=common.draft_layer(_M3_TENSORS, _DRAFT, f"{_MTP}transformer_layer."),
    draft_prefix=_MTP,
    unread_methods=("compressed-tensors",),
    respellings=(("language_model.model.", "model.language_model."), ("language_model.lm_head.", "lm_head.")),
    text_types=("minimax_m3_vl_text",),
    adapter_prefixes=(common.NESTED_LAYERS,),
    cut_fields=_cut_m3,
)
# For the text model alone, transformers knows only the names that it holds, so those come first.
M3_TEXT = Family(
    read_m3,
    {path: places[::-1] for path, places in _M3_TENSORS.items()},
    cut_fields=_cut_m3,
    unread_methods=("compressed-tensors", "fp8"),
)
