"""Kimi-K2, which is DeepSeek-V3 at other sizes, and Kimi-K2.5, which adds a vision tower."""

import dataclasses

from moe_jax.errors import MoEJaxError, check_at_most
from moe_jax.models.config import ModelConfig, VisionConfig
from moe_jax.models.families import deepseek
from moe_jax.models.families.family import Fields

# The fields outside `text_config` that concern images.
VISION_FIELDS = ("vision_config", "image_token_id", "media_placeholder_token_id", "projection_layer_norm_eps")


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
)
