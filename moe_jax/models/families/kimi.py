"""Kimi-K2, which is DeepSeek-V3 at other sizes, and the language model of Kimi-K2.5."""

import dataclasses

from moe_jax.models.families import deepseek

K2 = deepseek.V3
K25 = dataclasses.replace(
    K2, prefix="language_model.", skipped=("vision_tower.", "mm_projector."), defaults={"kv_cache": {"manager": "v2"}}
)
