"""The config fields and tensor names that families share."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from moe_jax.errors import check_choice
from moe_jax.models.config import AttentionConfig
from moe_jax.models.families.family import Fields, Stored
from moe_jax.models.rope import Rope, Yarn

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


def read_rope(fields: Fields, *, interleaved: bool = False) -> tuple[Rope, float]:
    """The rotary embedding, and the factor that DeepSeek's form of YaRN puts on the attention scores."""
    section = fields.section("rope_scaling", "rope_parameters")
    kind = section.get("rope_type") or section.get("type") or "default"
    check_choice("RoPE type", kind, ["default", "yarn"])
    rope = Fields(fields | fields.section("rope_parameters") | section)  # Older configs keep some of it outside.
    rope.require("partial_rotary_factor", 1)
    theta = rope.number("rope_theta", above=1)
    if kind == "default":
        return Rope(theta, None, interleaved), 1.0

    length = rope.count("original_max_position_embeddings", "max_position_embeddings")
    factor = rope.number("factor", default=rope.count("max_position_embeddings") / length, above=0)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    rotary, overall = rope.number("mscale", default=0), rope.number("mscale_all_dim", default=0)
    yarn = Yarn(
        factor=factor,
        original_length=length,
        beta_fast=rope.number("beta_fast", default=32, above=0),
        beta_slow=rope.number("beta_slow", default=1, above=0),
        truncate=rope.flag("truncate", default=True),
        amplitude=rope.number(
            "attention_factor", default=gain(rotary) / gain(overall) if rotary and overall else gain(1)
        ),
    )
    return Rope(theta, yarn, interleaved), gain(overall) ** 2


def read_attention(fields: Fields, **changes: Any) -> AttentionConfig:
    heads = fields.count("num_attention_heads")
    head_dim = fields.count("head_dim", default=fields.count("hidden_size") // heads)
    usual = AttentionConfig(
        num_heads=heads,
        num_kv_heads=fields.count("num_key_value_heads", default=heads),
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=read_rope(fields)[0],
        bias=fields.flag("attention_bias", default=False),
    )
    return dataclasses.replace(usual, **changes)


def read_window(fields: Fields, layers: Iterable[int] | None = None) -> dict[str, Any]:
    """The arguments of `ModelConfig` for a sliding window in some layers, by default all."""
    if fields.get("sliding_window") is None:
        return {}
    layers = range(fields.count("num_hidden_layers")) if layers is None else layers
    return {"window": fields.count("sliding_window"), "windowed_layers": tuple(layers)}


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


def experts(module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Table:
    """A router, and experts that have a tensor each or are fused as transformers 5 holds them."""
    each, modules = module + ".experts.{expert}.", dict.fromkeys([module, "mlp"])
    return in_block(
        {
            "moe.router.weight": [Stored(f"{name}.gate.weight") for name in modules],
            "moe.experts.gate": [Stored(f"{each}{gate}.weight")]
            + [Stored(f"{name}.experts.gate_up_proj", "first_half") for name in modules],
            "moe.experts.up": [Stored(f"{each}{up}.weight")]
            + [Stored(f"{name}.experts.gate_up_proj", "second_half") for name in modules],
            "moe.experts.down": [Stored(f"{each}{down}.weight")]
            + [Stored(f"{name}.experts.down_proj") for name in modules],
        }
    )


def mlp(path: str, name: str) -> Table:
    return in_block({f"{path}.{part}": f"{name}.{part}_proj.weight" for part in ("gate", "up", "down")})


DECODER: Table = {
    "embedding.weight": [Stored("model.embed_tokens.weight")],
    "norm.weight": [Stored("model.norm.weight")],
    "head.weight": [Stored("lm_head.weight")],
    **linears({"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}),
}

ATTENTION = linears({f"attention.{path}": f"self_attn.{path[0]}_proj" for path in ("q", "k", "v", "out")})
