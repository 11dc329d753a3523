"""Qwen1.5-MoE and Qwen2-MoE, Qwen3-MoE, and the dense Qwen2 and Qwen3."""

from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import AttentionConfig, ModelConfig
from moe_jax.models.families import common, defaults
from moe_jax.models.families.family import Family, Fields


def read_qwen3_moe(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.QWEN3_MOE)
    window = common.read_window(fields) if fields.flag("use_sliding_window") else {}
    experts = read_experts(fields, fields.count("num_local_experts", "num_experts"), shared=False)
    return common.read_decoder(fields, common.read_attention(fields, qk_norm=True), **window, **experts)


def read_qwen2_moe(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.QWEN2_MOE)
    attention = common.read_attention(fields, bias=fields.flag("qkv_bias"), out_bias=False)
    windowed = range(0, min(fields.count("num_hidden_layers"), fields.count("max_window_layers", minimum=0)), 2)
    experts = read_experts(fields, fields.count("num_experts"), shared=True)
    return common.read_decoder(fields, attention, **_read_window(fields, windowed), **experts)


def read_qwen2(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.QWEN2)
    return _read_dense(fields, common.read_attention(fields, bias=True, out_bias=False))


def read_qwen3(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.QWEN3)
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
