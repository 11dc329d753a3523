"""Qwen1.5-MoE and Qwen2-MoE, Qwen3-MoE, and the dense Qwen2 and Qwen3."""

from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common, llama
from moe_jax.models.families.family import Family, Fields
from moe_jax.models.mixers.config import AttentionConfig

QWEN2_DEFAULTS: dict[str, Any] = llama.LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "intermediate_size": 22016,
}

QWEN3_DEFAULTS: dict[str, Any] = QWEN2_DEFAULTS | {"head_dim": 128}

QWEN3_MOE_DEFAULTS: dict[str, Any] = QWEN2_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "intermediate_size": 6144,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}

QWEN2_MOE_DEFAULTS: dict[str, Any] = QWEN3_MOE_DEFAULTS | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "qkv_bias": True,
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def read_qwen3_moe(fields: Fields) -> ModelConfig:
    fields.set_defaults(QWEN3_MOE_DEFAULTS)
    window = common.read_window(fields) if fields.flag("use_sliding_window") else {}
    experts = read_experts(fields, fields.count("num_local_experts", "num_experts"), shared=False)
    return common.read_decoder(fields, common.read_attention(fields, qk_norm=True), **window, **experts)


def read_qwen2_moe(fields: Fields) -> ModelConfig:
    fields.set_defaults(QWEN2_MOE_DEFAULTS)
    attention = common.read_attention(fields, bias=fields.flag("qkv_bias"), out_bias=False)
    windowed = range(0, min(fields.count("num_hidden_layers"), fields.count("max_window_layers", minimum=0)), 2)
    experts = read_experts(fields, fields.count("num_experts"), shared=True)
    return common.read_decoder(fields, attention, **_read_window(fields, windowed), **experts)


def read_qwen2(fields: Fields) -> ModelConfig:
    fields.set_defaults(QWEN2_DEFAULTS)
    return _read_dense(fields, common.read_attention(fields, bias=True, out_bias=False))


def read_qwen3(fields: Fields) -> ModelConfig:
    fields.set_defaults(QWEN3_DEFAULTS)
    return _read_dense(fields, common.read_attention(fields, qk_norm=True))


def read_experts(fields: Fields, count: int, *, shared: bool) -> dict[str, Any]:
    """The arguments of `ModelConfig` for the MoE and dense layers. With `shared`, there is a gated shared expert."""
    step, named = fields.count("decoder_sparse_step"), fields.get("mlp_only_layers") or []
    if not isinstance(named, list) or not all(isinstance(layer, int) for layer in named):
        raise MoEJaxError(f"mlp_only_layers must be a list of layer numbers, not {named!r}.")
    dense = tuple(i for i in range(fields.count("num_hidden_layers")) if i in named or (i + 1) % step)
    moe = common.read_moe(
        fields,
        count,
        "moe_intermediate_size",
        renormalize=fields.flag("norm_topk_prob"),
        shared_intermediate_size=fields.count("shared_expert_intermediate_size") if shared else 0,
        shared_gate=shared,
    )
    return {"moe": moe, "dense_layers": dense, "dense_width": fields.count("intermediate_size") if dense else 0}


def _read_dense(fields: Fields, attention: AttentionConfig) -> ModelConfig:
    windowed = range(fields.count("max_window_layers", minimum=0), fields.count("num_hidden_layers"))
    window = _read_window(fields, windowed)
    return common.read_decoder(fields, attention, **window, **common.read_without_experts(fields))


def _read_window(fields: Fields, usual: range) -> dict[str, Any]:
    return common.read_window(fields, common.sliding_layers(fields, usual)) if fields.flag("use_sliding_window") else {}


TENSORS = {
    **common.DECODER,
    **common.ATTENTION,
    **common.QK_NORMS,
    **common.experts("mlp"),
    **common.mlp("mlp", "mlp"),
    **common.mlp("moe.shared_experts", "mlp.shared_expert"),
    **common.in_block({"moe.shared_gate": "mlp.shared_expert_gate.weight"}),
}

QWEN2, QWEN2_MOE = Family(read_qwen2, TENSORS), Family(read_qwen2_moe, TENSORS)
QWEN3, QWEN3_MOE = Family(read_qwen3, TENSORS), Family(read_qwen3_moe, TENSORS)
