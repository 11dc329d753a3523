"""The config fields and tensor names that families share."""

from typing import Any

from moe_jax.errors import check_choice
from moe_jax.models.config import AttentionConfig
from moe_jax.models.families.family import Fields, Stored

type Table = dict[str, list[Stored]]


def read_decoder(fields: Fields) -> dict[str, Any]:
    """The arguments of `ModelConfig` that every family spells alike."""
    return {
        "vocab_size": fields.count("vocab_size"),
        "num_layers": fields.count("num_hidden_layers"),
        "max_positions": fields.count("max_position_embeddings"),
        "norm_eps": fields.number("rms_norm_eps", default=1e-6),
        "tie_embeddings": fields.flag("tie_word_embeddings", default=False),
    }


def read_activation(fields: Fields) -> str:
    known = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
    check_choice("hidden_act", name := fields.get("hidden_act") or "silu", known)
    return known[name]


def read_attention(fields: Fields, *, scale: float) -> AttentionConfig:
    heads = fields.count("num_attention_heads")
    rope = fields.section("rope_scaling", "rope_parameters")
    check_choice("RoPE type", rope.get("rope_type") or rope.get("type") or "default", ["default"])
    return AttentionConfig(
        num_heads=heads,
        num_kv_heads=fields.count("num_key_value_heads", default=heads),
        head_dim=fields.count("head_dim", default=fields.count("hidden_size") // heads),
        scale=scale,
        rope_theta=Fields(fields | rope).number("rope_theta"),
        bias=fields.flag("attention_bias", default=False),
    )


def in_block(names: dict[str, str | list[Stored]]) -> Table:
    """A table whose paths and names are both given from inside a block."""
    return {
        "layers.{layer}." + path: [
            place._replace(name="model.layers.{layer}." + place.name)
            for place in ([Stored(places)] if isinstance(places, str) else places)
        ]
        for path, places in names.items()
    }


def linears(names: dict[str, str]) -> Table:
    """The weights and biases of modules in a block."""
    return in_block({f"{path}.{leaf}": f"{name}.{leaf}" for path, name in names.items() for leaf in ("weight", "bias")})


DECODER: Table = {
    "embedding.weight": [Stored("model.embed_tokens.weight")],
    "norm.weight": [Stored("model.norm.weight")],
    "head.weight": [Stored("lm_head.weight")],
    **linears({"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}),
}

ATTENTION = linears({f"attention.{path}": f"self_attn.{path[0]}_proj" for path in ("q", "k", "v", "out")})
