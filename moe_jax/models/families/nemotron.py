"""Nemotron-H, as in Nemotron 3. A layer is only one of Mamba-2, attention with no RoPE, experts, and a dense MLP."""

import math
from typing import Any

from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.families import common
from moe_jax.models.families.family import Family, Fields, Stored
from moe_jax.models.mixers.config import AttentionConfig, Mamba2Config, MixerConfig

DEFAULTS: dict[str, Any] = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "intermediate_size": 21504,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
}
# Each kind of layer has a letter in `hybrid_override_pattern`, and one or two names in `layers_block_type`.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "moe": "E", "mlp": "-"}


def read_config(fields: Fields) -> ModelConfig:
    fields.set_defaults(DEFAULTS)
    fields.require("mlp_hidden_act", "relu2")
    fields.require("mlp_bias", False)
    fields.require("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
    fields.refuse("sliding_window", "hidden_dropout")
    fields["tie_word_embeddings"] = False  # transformers never ties them.
    pattern = _read_pattern(fields)
    fields.update(num_hidden_layers=len(pattern), rms_norm_eps=fields.number("layer_norm_epsilon"))
    heads, dim = fields.count("num_attention_heads"), fields.count("head_dim")
    kv_heads = fields.count("num_key_value_heads", default=heads)
    attention = AttentionConfig(num_heads=heads, num_kv_heads=kv_heads, head_dim=dim, scale=dim**-0.5, rope=None)
    mixers: dict[str, MixerConfig] = {"*": attention, "M": _read_mamba(fields)}
    moe = common.read_moe(
        fields,
        fields.count("num_local_experts", "n_routed_experts"),
        "moe_intermediate_size",
        scoring="sigmoid",
        renormalize=fields.flag("norm_topk_prob"),
        selection_bias=True,
        num_groups=fields.count("n_group"),
        top_k_groups=fields.count("topk_group"),
        routed_scaling_factor=fields.number("routed_scaling_factor"),
        shared_intermediate_size=fields.count("moe_shared_expert_intermediate_size"),
        latent_size=fields.count("moe_latent_size", default=0, minimum=0) or None,
        activation="relu2",
    )
    return common.read_decoder(
        fields,
        attention,
        moe=moe,
        mixers=tuple(enumerate(map(mixers.get, pattern))),
        mixer_only_layers=tuple(i for i, letter in enumerate(pattern) if letter in mixers),
        dense_layers=tuple(i for i, letter in enumerate(pattern) if letter == "-"),
        dense_width=fields.count("intermediate_size") if "-" in pattern else 0,
    )


def _read_pattern(fields: Fields) -> str:
    """A letter for each layer. It says how many there are, whatever `num_hidden_layers` does."""
    name = next((name for name in ("layer_types", "layers_block_type") if fields.get(name) is not None), None)
    given = fields[name] if name else fields.get("hybrid_override_pattern", "ME*-")
    letters = "".join(_LETTERS.get(str(kind), "?") for kind in given) if name and isinstance(given, list) else given
    if not isinstance(letters, str) or not letters or not set(letters) <= set(_LETTERS.values()):
        choices = ", ".join(_LETTERS if name else dict.fromkeys(_LETTERS.values()))
        raise MoEJaxError(f"{name or 'hybrid_override_pattern'} must have one of {choices} for each layer.")
    return letters


def _read_mamba(fields: Fields) -> Mamba2Config:
    return Mamba2Config(
        num_heads=fields.count("mamba_num_heads"),
        num_key_heads=fields.count("mamba_n_groups", "n_groups"),
        key_dim=fields.count("ssm_state_size"),
        value_dim=fields.count("mamba_head_dim"),
        conv_width=fields.count("mamba_d_conv", "conv_kernel"),
        activation=common.read_activation(fields, "mamba_hidden_act"),
        conv_bias=fields.flag("mamba_conv_bias", default=fields.flag("use_conv_bias")),
        bias=fields.flag("use_bias"),
    )


def _cut_fields(fields: dict[str, Any], layers: int) -> None:
    if kinds := fields.get("layers_block_type"):
        fields["layers_block_type"] = kinds[:layers]


def _is_mamba(mixer: object) -> bool:
    return isinstance(mixer, Mamba2Config)


def _experts(name: str) -> list[Stored]:
    return common.first_or_held(f"mixer.experts.{{expert}}.{name}_proj.weight", f"mixer.experts.{name}_proj")


_MODULES = {
    "attention_norm": "norm",
    "mlp_norm": "norm",
    **{f"attention.{name}": f"mixer.{name}_proj" for name in "qkv"},
    "attention.project": "mixer.in_proj",
    "attention.norm": "mixer.norm",
    "moe.router": "mixer.gate",
}
_OWN: dict[str, str | list[Stored]] = {
    "attention.out.weight": [Stored("mixer.out_proj.weight", when=_is_mamba), Stored("mixer.o_proj.weight")],
    "attention.out.bias": "mixer.out_proj.bias",
    "attention.conv": "mixer.conv1d.weight",
    "attention.conv_bias": "mixer.conv1d.bias",
    "attention.log_rate": "mixer.A_log",
    "attention.step_bias": "mixer.dt_bias",
    "attention.skip": "mixer.D",
    "moe.router.selection_bias": "mixer.gate.e_score_correction_bias",
    "moe.latent.down": "mixer.fc1_latent_proj.weight",
    "moe.latent.up": "mixer.fc2_latent_proj.weight",
    "moe.experts.up": _experts("up"),
    "moe.experts.down": _experts("down"),
}
_TENSORS = {
    "embedding.weight": [Stored("model.embeddings.weight")],
    "norm.weight": [Stored("model.norm_f.weight")],
    "head.weight": [Stored("lm_head.weight")],
    **common.linears(_MODULES),
    **common.mlp("mlp", "mixer"),
    **common.mlp("moe.shared_experts", "mixer.shared_experts"),
    **common.in_block(_OWN),
}

# The draft layer is stored as two: one of attention, and one of experts.
_FIRST, _SECOND = "mtp.layers.0.", "mtp.layers.1."
_EXPERTS = {path: places for path, places in _TENSORS.items() if ".moe." in path or ".mlp_norm." in path}
_DRAFT = {
    **common.draft_layer(
        _TENSORS, common.draft_modules(_FIRST, embedding_norm="enorm", hidden_norm="hnorm", join="eh_proj"), _FIRST
    ),
    **common.draft_layer(_EXPERTS, common.draft_modules(_SECOND, norm="final_layernorm"), _SECOND),
}

FAMILY = Family(
    read_config,
    _TENSORS,
    skipped=("mtp.",),
    draft_tensors=_DRAFT,
    draft_prefix="mtp.",
    respellings=(("model.", "backbone."),),
    cut_fields=_cut_fields,
)
