"""Kimi-K2, which is DeepSeek-V3 at other sizes, and Kimi-K2.5, which adds a vision tower.

Kimi Linear has KDA in most layers, and MLA with no RoPE in the rest. Kimi-K3's language model adds attention residuals,
experts in a latent space, gates on its attention, and the `situ` activation.
"""

import dataclasses
from typing import Any

from moe_jax.errors import MoEJaxError, check_at_most
from moe_jax.models.config import AttentionResiduals, ModelConfig, VisionConfig
from moe_jax.models.families import common, deepseek
from moe_jax.models.families.family import Family, Fields, Stored
from moe_jax.models.mixers.config import KDAConfig

# The fields outside `text_config` that concern images.
VISION_FIELDS = ("vision_config", "image_token_id", "media_placeholder_token_id", "projection_layer_norm_eps")

LINEAR_DEFAULTS: dict[str, Any] = {
    "vocab_size": 163840,
    "hidden_size": 2304,
    "num_hidden_layers": 27,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 32,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "linear_num_heads": 32,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "first_k_dense_replace": 1,
    "intermediate_size": 9216,
    "moe_intermediate_size": 1024,
    "num_local_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.446,
}
# The publisher's keys, and transformers' for the same.
_SPELLINGS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts": "num_local_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "moe_router_activation_func": "scoring_func",
}


def read_linear(fields: Fields) -> ModelConfig:
    return dataclasses.replace(read_k3(fields), tie_embeddings=False)  # transformers never ties them.


def read_k3(fields: Fields) -> ModelConfig:
    fields.update({held: fields[own] for own, held in _SPELLINGS.items() if fields.get(own) is not None})
    fields.set_defaults(LINEAR_DEFAULTS)
    fields.require("mla_use_nope", True)
    fields.require("use_grouped_topk", True)
    section, experts = fields.section("linear_attn_config"), dict[str, Any]()
    if is_situ := fields.get("hidden_act") == "situ":
        limits = [fields.number("activation_situ_beta", default=0) or 1.0]
        limits += filter(None, [fields.number("activation_situ_linear_beta", default=0)])
        experts["activation"] = ":".join(map(str, ["situ", *limits]))
    if fields.get("routed_expert_hidden_size") is not None:
        experts["latent_size"] = fields.count("routed_expert_hidden_size")
        experts["latent_norm_eps"] = fields.number("rms_norm_eps") if fields.flag("latent_moe_use_norm") else None
    attention = deepseek.read_attention(fields, rotary=False, gated=fields.flag("mla_use_output_gate"))
    mlp_kinds = fields.by_layer("mlp_layer_types", ["dense", "sparse"])
    config = deepseek.read_model(fields, attention, fields.count("num_local_experts"), mlp_kinds, **experts)

    bound, low_rank = section.get("gate_lower_bound"), not section.flag("use_full_rank_gate")
    linear = read_kda(fields, bound, "silu" if is_situ else common.read_activation(fields), low_rank_gate=low_rank)
    blocks = fields.get("attn_res_block_size") and AttentionResiduals(block_size=fields.count("attn_res_block_size"))
    mixers = tuple((layer, linear) for layer in _linear_layers(fields))
    return dataclasses.replace(config, mixers=mixers, residual=blocks or None)


def read_kda(fields: Fields, lower_bound: Any, activation: str, *, low_rank_gate: bool = True) -> KDAConfig:
    """The sizes are in `linear_attn_config`, or else under transformers' keys. `lower_bound` is for a decay's log."""
    section = fields.section("linear_attn_config")
    heads = section.count("num_heads", default=fields.count("linear_num_heads"))
    dim = section.count("head_dim", default=fields.count("linear_head_dim"))
    if lower_bound is not None and not (type(lower_bound) in (int, float) and -1e30 < lower_bound < 0):
        raise MoEJaxError(f"gate_lower_bound must be a negative number, not {lower_bound!r}.")
    return KDAConfig(
        num_heads=heads,
        num_key_heads=heads,
        key_dim=dim,
        value_dim=dim,
        conv_width=section.count("short_conv_kernel_size", default=fields.count("linear_conv_kernel_dim")),
        activation=activation,
        strongest_decay=None if lower_bound is None else -float(lower_bound),
        low_rank_gate=low_rank_gate,
    )


def _linear_layers(fields: Fields) -> list[int]:
    section, layers = fields.section("linear_attn_config"), fields.count("num_hidden_layers")
    if kinds := fields.by_layer("layer_types", ["linear_attention", "full_attention"]):
        return [i for i, kind in enumerate(kinds) if kind == "linear_attention"]
    if "kda_layers" in section:
        return Fields(section, num_hidden_layers=layers).layers_in("kda_layers", 1)
    return [i for i in range(layers) if not i or i % 4]


def _cut_linear(fields: dict[str, Any], layers: int) -> None:
    section = fields.get("linear_attn_config") or {}
    for name in section.keys() & {"kda_layers", "full_attn_layers"}:
        section[name] = [number for number in section[name] if number <= layers]


def read_k25(fields: Fields) -> ModelConfig:
    vision = None if fields.get("vision_config") is None else _read_vision(fields)
    return dataclasses.replace(deepseek.read_v3(fields), vision=vision)


def _read_vision(fields: Fields) -> VisionConfig:
    """The vision tower's config. Each size is sought under transformers' name, and then under the publisher's."""
    tower = fields.section("vision_config")
    tower.require("hidden_act", "gelu_pytorch_tanh")
    rope = tower.section("rope_parameters")

    merge = tower.get("merge_kernel_size") or [2, 2]
    if not isinstance(merge, list) or len(merge) != 2:
        raise MoEJaxError(f"merge_kernel_size must be two numbers, not {merge!r}.")
    for side in merge:
        check_at_most("merge_kernel_size", side, 1024)
    eps = tower.number("projector_ln_eps", default=1e-5)
    return VisionConfig(
        image_token_id=fields.count("image_token_id", "media_placeholder_token_id", default=163605, minimum=0),
        patch_size=tower.count("patch_size", default=14),
        merge=(merge[0], merge[1]),
        position_grid=(
            tower.count("pos_emb_height", "init_pos_emb_height", default=64),
            tower.count("pos_emb_width", "init_pos_emb_width", default=64),
        ),
        num_layers=tower.count("num_hidden_layers", "vt_num_hidden_layers", default=27),
        num_heads=tower.count("num_attention_heads", "vt_num_attention_heads", default=16),
        hidden_size=tower.count("hidden_size", "vt_hidden_size", default=1152),
        mlp_width=tower.count("intermediate_size", "vt_intermediate_size", default=4304),
        rope_theta=rope.number("rope_theta", default=tower.number("rope_theta", default=10_000), above=1),
        projector_eps=fields.number("projection_layer_norm_eps", default=eps),
    )


K2 = deepseek.V3
K25 = dataclasses.replace(
    K2,
    read_config=read_k25,
    text_types=("kimi_k2", "deepseek_v3"),
    prefix="language_model.",
    skipped=("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector."),
    defaults={"kv_cache": {"manager": "v2"}},
    respellings=(
        ("language_model.model.layers.", "language_model.model.blocks."),  # As transformers saves them,
        ("language_model.model.", "model.language_model."),  # and as it holds them.
        ("language_model.lm_head.", "lm_head."),
    ),
    adapter_prefixes=(common.NESTED_LAYERS,),
)


def _is_low_rank(mixer: object) -> bool:
    return isinstance(mixer, KDAConfig) and mixer.low_rank_gate


def _of_decay(name: str, **details: Any) -> list[Stored]:
    return common.first_or_held(f"self_attn.{name}", f"self_attn.forget_gate.{name}", **details)


def _conv(name: str, part: Any) -> list[Stored]:
    return [Stored(f"self_attn.{name}_conv1d.weight"), Stored("self_attn.conv1d.weight", part, is_module=True)]


_KDA = {
    "q_conv": _conv("q", "first_third"),
    "k_conv": _conv("k", "second_third"),
    "v_conv": _conv("v", "last_third"),
    "gate.weight": [Stored("self_attn.g_b_proj.weight", when=_is_low_rank), Stored("self_attn.g_proj.weight")],
    "decay_down.weight": _of_decay("f_a_proj.weight"),
    "decay.weight": _of_decay("f_b_proj.weight"),
    "step_bias": _of_decay("dt_bias"),
    "log_rate": _of_decay("A_log", shape=(-1,)),
}
KDA_TENSORS = {
    **common.linears({f"attention.{name}": f"self_attn.{name}_proj" for name in ("k", "v", "b")}),
    **common.linears({"attention.gate_down": "self_attn.g_a_proj", "attention.norm": "self_attn.o_norm"}),
    **common.in_block({f"attention.{path}": places for path, places in _KDA.items()}),
}
_MOE = "block_sparse_moe"
_OWN: dict[str, str | list[Stored]] = {
    "moe.router.selection_bias": common.first_or_held(
        *(f"{name}.gate.e_score_correction_bias" for name in (_MOE, "mlp"))
    ),
    "moe.latent.down": f"{_MOE}.routed_expert_down_proj.weight",
    "moe.latent.norm": f"{_MOE}.routed_expert_norm.weight",
    "moe.latent.up": f"{_MOE}.routed_expert_up_proj.weight",
    **{
        f"{path}_connection.{ours}": f"{name}_res_{theirs}.weight"
        for path, name in {"attention": "self_attention", "mlp": "mlp"}.items()
        for ours, theirs in {"query": "proj", "norm.weight": "norm"}.items()
    },
}
_K3_TENSORS = {
    **deepseek.V3.tensors,
    **KDA_TENSORS,
    **common.experts(_MOE, "w1", "w3", "w2"),
    **common.mlp("mlp", "mlp", _MOE),  # transformers saves a dense MLP under the second.
    **common.mlp("moe.shared_experts", f"{_MOE}.shared_experts", "mlp.shared_experts", held="mlp.shared_experts"),
    **common.in_block(_OWN),
    "head_connection.query": [Stored("model.output_attn_res_proj.weight")],
    "head_connection.norm.weight": [Stored("model.output_attn_res_norm.weight")],
}
_RATES = common.in_block({"attention.log_rate": _of_decay("A_log", shape=(1, 1, -1, 1))})

LINEAR = Family(read_linear, _K3_TENSORS | _RATES, cut_fields=_cut_linear, unread_methods=("compressed-tensors",))
K3 = dataclasses.replace(
    LINEAR,
    read_config=read_k3,
    tensors=_K3_TENSORS,
    text_types=("kimi_linear",),
    prefix="language_model.",
    skipped=K25.skipped,
    adapter_prefixes=("language_model.model.layers.",),
)
