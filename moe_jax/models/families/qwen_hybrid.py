"""Qwen3-Next and the language model of Qwen3.5-MoE, in which most layers have linear attention."""

import dataclasses

from moe_jax.errors import check_choice
from moe_jax.models.config import GatedDeltaConfig, ModelConfig
from moe_jax.models.families import common, defaults, qwen
from moe_jax.models.families.family import Family, Fields, Stored


def read_next(fields: Fields) -> ModelConfig:
    fields.set_defaults(defaults.QWEN3_NEXT)
    return _read_model(fields, fused=True)


def read_3_5(fields: Fields) -> ModelConfig:
    """Qwen3.5's config. Its multimodal RoPE has three axes, which are equal for text, so plain RoPE serves."""
    fields.set_defaults(defaults.QWEN3_5)
    fields["norm_topk_prob"] = common.read_switch(fields, "norm_topk_prob", usual=True)
    fields.update(decoder_sparse_step=1, mlp_only_layers=[])  # Every layer of Qwen3.5 has experts.
    return _read_model(fields, fused=False)


def _read_model(fields: Fields, *, fused: bool) -> ModelConfig:
    fields.require("attn_output_gate", True)
    check_choice("output_gate_type", gate := fields.get("output_gate_type") or "silu", ["silu", "swish", "sigmoid"])
    attention = common.read_attention(fields, partial_rotary=True, qk_norm=True, gated=True)
    linear = GatedDeltaConfig(
        num_heads=fields.count("linear_num_value_heads"),
        num_key_heads=fields.count("linear_num_key_heads"),
        key_dim=fields.count("linear_key_head_dim"),
        value_dim=fields.count("linear_value_head_dim"),
        conv_width=fields.count("linear_conv_kernel_dim", minimum=2),
        fused=fused,
        activation=common.read_activation(fields),
        output_gate="silu" if gate == "swish" else gate,
    )
    if kinds := fields.by_layer("layer_types", ["linear_attention", "full_attention"]):
        layers = [i for i, kind in enumerate(kinds) if kind == "linear_attention"]
    else:
        period = fields.count("full_attention_interval", default=4)
        layers = [i for i in range(fields.count("num_hidden_layers")) if (i + 1) % period]
    experts = qwen.read_experts(fields, fields.count("num_experts"), shared=True)
    mixers = tuple((layer, linear) for layer in layers)
    return common.read_decoder(fields, attention, mixers=mixers, zero_centred_norms=True, **experts)


_LINEAR = {
    **{f"{name}.weight": f"in_proj_{name}.weight" for name in ("qkvz", "ba", "qkv", "z", "b", "a")},
    "conv": "conv1d.weight",
    "log_rate": "A_log",
    "step_bias": "dt_bias",
    "norm.weight": "norm.weight",
}
_OUT = [
    Stored("linear_attn.out_proj.weight", when=lambda mixer: isinstance(mixer, GatedDeltaConfig)),
    Stored("self_attn.o_proj.weight"),
]
_TENSORS = {
    **qwen.TENSORS,
    **common.in_block({f"attention.{path}": f"linear_attn.{name}" for path, name in _LINEAR.items()}),
    **common.in_block({"attention.out.weight": _OUT}),
}

NEXT = Family(read_next, _TENSORS, skipped=("mtp.",))
QWEN3_5_TEXT = dataclasses.replace(
    NEXT,
    read_config=read_3_5,
    skipped=("mtp.", "model.visual.", "model.language_model.visual."),
    respellings=(("model.", "model.language_model."),),
)
QWEN3_5 = dataclasses.replace(QWEN3_5_TEXT, text_types=("qwen3_5_moe_text",))
