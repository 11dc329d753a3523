"""Kimi-K2, which is DeepSeek-V3 at other sizes, and the language model of Kimi-K2.5."""

import dataclasses

from moe_jax.models.families import deepseek
from moe_jax.models.families.family import Fields

# transformers reads these from outside `text_config`, and every other field from inside it.
_OUTER = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings")


def k25_fields(outer: Fields) -> Fields:
    """The language model's fields, from Kimi-K2.5's `config.json`."""
    text = outer.section("text_config")
    text.require("model_type", "kimi_k2", "deepseek_v3")
    own = {name: outer[name] for name in _OUTER if outer.get(name) not in (None, {})}
    if "torch_dtype" in own:
        text.pop("dtype", None)  # It would outrank the outer, older spelling.
    return Fields(text | own | {"model_type": outer["model_type"]})


K2 = deepseek.V3
K25 = dataclasses.replace(
    K2, prefix="language_model.", skipped=("vision_tower.", "mm_projector."), defaults={"kv_cache": {"manager": "v2"}}
)
