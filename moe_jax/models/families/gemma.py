"""The language model of Gemma 4: the MoE, whose experts have a dense MLP beside them, and the large dense models."""

import dataclasses
import math
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common
from moe_jax.models.families.family import Family, Fields, Stored
from moe_jax.models.mixers.config import AttentionConfig
from moe_jax.models.mixers.state import CacheRow

_SLIDING, _FULL = "sliding_attention", "full_attention"
DEFAULTS: dict[str, Any] = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "intermediate_size": 9216,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
_ROPES = {
    _SLIDING: {"rope_theta": 10_000},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
}
_MOST_WASTE = 2  # A row that layers share is at most this many times the largest of their own.


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(DEFAULTS)
    fields.require("hidden_size_per_layer_input", 0)  # These two are the small models' ways of saving memory.
    fields.require("num_kv_shared_layers", 0)
    fields.require("use_bidirectional_attention", "vision")
    usual = [_SLIDING if (i + 1) % 6 else _FULL for i in range(fields.count("num_hidden_layers"))]
    # As in transformers, the last layer has no window, whatever the config says.
    kinds = [*(fields.by_layer("layer_types", [_SLIDING, _FULL]) or usual)[:-1], _FULL]
    mixers = _in_shared_rows([_read_attention(fields, layer, kind) for layer, kind in enumerate(kinds)])

    activation, rest = common.read_activation(fields, "hidden_activation"), common.read_without_experts(fields)
    rest["moe"] = dataclasses.replace(rest["moe"], activation=activation)
    if fields.flag("enable_moe_block"):
        own = Fields(fields, num_experts_per_tok=fields.count("top_k_experts"))
        experts = fields.count("num_experts")
        moe = common.read_moe(own, experts, "moe_intermediate_size", activation=activation, expert_scales=True)
        rest |= {"moe": moe, "dense_layers": (), "mlp_beside_experts": True}
    return common.read_decoder(
        Fields(fields, per_layer_config=None),
        mixers[-1],
        mixers=tuple(enumerate(mixers)),
        embedding_scale=fields.count("hidden_size") ** 0.5,
        logit_cap=fields.number("final_logit_softcapping", default=0) or None,
        post_norms=True,
        block_scales=True,
        **common.read_window(fields, [layer for layer, kind in enumerate(kinds) if kind == _SLIDING]),
        **rest,
    )


def _read_attention(fields: Fields, layer: int, kind: str) -> AttentionConfig:
    rope = (fields.section("rope_parameters") or Fields(_ROPES)).section(kind)
    share = 1.0
    if rope.get("rope_type") == "proportional":
        rope.require("factor", 1)
        share, rope = rope.number("partial_rotary_factor", default=1), Fields(rope_theta=rope.get("rope_theta"))
    own = Fields(fields | _sizes_of(fields, layer, kind), rope_parameters=rope, rope_scaling=None)
    values_are_keys = kind == _FULL and fields.flag("attention_k_eq_v")
    usual = common.read_attention(own, scale=1.0, qk_norm=True, value_norm=True, values_are_keys=values_are_keys)
    assert usual.rope is not None
    return dataclasses.replace(usual, rope=dataclasses.replace(usual.rope, turning_share=share))


def _sizes_of(fields: Fields, layer: int, kind: str) -> dict[str, Any]:
    """The keys in which a layer differs. transformers lists them by layer, and the publisher has them by kind."""
    if "per_layer_config" in fields:
        layers = fields.section("per_layer_config")
        own = next((layers.section(key) for key in layers if str(key).lstrip("0") == str(layer).lstrip("0")), Fields())
        if others := sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
            raise MoEJaxError(f"per_layer_config may change only head_dim and num_key_value_heads, not {others[0]}.")
        return own
    sizes = {"head_dim": fields.count("global_head_dim", default=512)}
    if fields.get("num_global_key_value_heads") is not None and fields.flag("attention_k_eq_v"):
        sizes["num_key_value_heads"] = fields.count("num_global_key_value_heads")
    return sizes if kind == _FULL else {}


def _in_shared_rows(mixers: list[AttentionConfig]) -> list[AttentionConfig]:
    """The layers with one shape of page, if that wastes little, so that those behind a window can be given back."""
    heads = math.gcd(*(mixer.num_kv_heads for mixer in mixers))
    lanes = [mixer.num_kv_heads // heads * mixer.head_dim for mixer in mixers]
    if math.lcm(*lanes) > _MOST_WASTE * max(lanes):
        return mixers
    return [dataclasses.replace(mixer, shared_row=CacheRow(heads, math.lcm(*lanes))) for mixer in mixers]


def _cut_fields(fields: dict[str, Any], layers: int) -> None:
    if by_layer := fields.get("per_layer_config"):
        fields["per_layer_config"] = {key: own for key, own in by_layer.items() if int(key) < layers}


_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "moe_norm": "pre_feedforward_layernorm_2",
    "dense_post_norm": "post_feedforward_layernorm_1",
    "moe_post_norm": "post_feedforward_layernorm_2",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_OWN: dict[str, str | list[Stored]] = {
    "scale": "layer_scalar",
    "router_norm.weight": "router.scale",
    "moe.router.weight": "router.proj.weight",
    "moe.router.expert_scales": "router.per_expert_scale",
    "moe.experts.gate": [Stored("experts.gate_up_proj", "first_half"), Stored("experts.{expert}.gate_proj.weight")],
    "moe.experts.up": [Stored("experts.gate_up_proj", "second_half"), Stored("experts.{expert}.up_proj.weight")],
    "moe.experts.down": [Stored("experts.down_proj"), Stored("experts.{expert}.down_proj.weight")],
}
_TENSORS = common.DECODER | common.ATTENTION | common.QK_NORMS | common.mlp("mlp", "mlp")

TEXT = Family(
    read_config,
    _TENSORS | common.linears(_NORMS) | common.in_block(_OWN),
    skipped=("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."),
    defaults={"kv_cache": {"manager": "v2"}},  # Only that manager frees the pages behind a window.
    respellings=(("model.", "model.language_model."),),
    cut_fields=_cut_fields,
    unread_methods=("compressed-tensors", "fp8"),
)
FAMILY = dataclasses.replace(
    TEXT, text_types=("gemma4_text",), adapter_prefixes=(common.NESTED_LAYERS,), new_prefix=common.NESTED
)
