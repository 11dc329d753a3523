"""The config fields and tensor names that families share."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.config import ModelConfig, SinkhornStreams
from moe_jax.models.families.family import MAX_POSITIONS, Fields, Stored
from moe_jax.models.mixers.config import AttentionConfig, SoftmaxConfig
from moe_jax.models.mixers.rope import Llama3, Rope, Yarn
from moe_jax.moe.config import MoEConfig

logger = logging.getLogger(__name__)

type TensorNames = dict[str, list[Stored]]


def read_decoder(fields: Fields, attention: SoftmaxConfig, **rest: Any) -> ModelConfig:
    """A `ModelConfig` from the fields that every family spells alike, its `attention`, and the `rest`."""
    fields.require("is_causal", True)
    fields.refuse("per_layer_config", "dual_chunk_attention_config", "llama_4_scaling")  # vLLM follows the last two.
    if (dropout := fields.number("attention_dropout", default=0)) >= 1:
        raise MoEJaxError(f"attention_dropout must be below 1, not {dropout}.")
    context = fields.count("max_position_embeddings")
    # Recipes for a long context add YaRN, and leave max_position_embeddings as it was.
    if yarn := attention.rope and attention.rope.yarn:
        context = max(context, min(round(yarn.original_length * yarn.factor), MAX_POSITIONS))
    return ModelConfig(
        vocab_size=fields.count("vocab_size"),
        num_layers=fields.count("num_hidden_layers"),
        max_positions=context,
        norm_eps=fields.number("rms_norm_eps"),
        tie_embeddings=fields.flag("tie_word_embeddings"),
        attention_dropout=dropout,
        attention=attention,
        **rest,
    )


def read_moe(fields: Fields, experts: int, width: str = "intermediate_size", **options: Any) -> MoEConfig:
    """The config of so many `experts`, whose width is in the field `width`. `options` are `MoEConfig`'s."""
    activation = options.pop("activation", None) or read_activation(fields)
    sizes = fields.count("hidden_size"), fields.count(width), experts, fields.count("num_experts_per_tok")
    return MoEConfig(*sizes, activation=activation, **options)


def read_switch(fields: Fields, name: str, *, usual: bool) -> bool:
    """A flag that is followed here and in vLLM. It warns unless it is `usual`, the value that transformers assumes."""
    if (value := fields.flag(name, default=usual)) != usual:
        state = "on" if value else "off"
        logger.warning("config.json turns %s %s. That is followed here, but transformers ignores it.", name, state)
    return value


def read_activation(fields: Fields, field: str = "hidden_act") -> str:
    known = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
    check_choice(field, name := fields.get(field) or "silu", known)
    return known[name]


def read_limited_activation(fields: Fields) -> str:
    """The activation, with its inputs clipped at `swiglu_limit`."""
    return f"{read_activation(fields)}:{fields.number('swiglu_limit', above=0)}"


def read_streams(fields: Fields, *, learned_merge: bool) -> SinkhornStreams:
    rounds, eps = fields.count("hc_sinkhorn_iters"), fields.number("hc_eps")
    return SinkhornStreams(count=fields.count("hc_mult"), rounds=rounds, eps=eps, learned_merge=learned_merge)


def _rope_fields(fields: Fields) -> Fields:
    """RoPE's fields, gathered from their older and newer places with transformers' precedence."""
    older, newer = fields.section("rope_scaling"), fields.section("rope_parameters")
    rope = older or newer
    if any(isinstance(value, dict) for value in rope.values()):
        raise MoEJaxError("RoPE parameters for each type of layer are not supported. Give one set for all layers.")
    rope.set_defaults({name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields})
    if newer.get("rope_theta") not in (None, rope.get("rope_theta")):
        logger.warning(
            "config.json's rope_scaling replaces all of rope_parameters, as in transformers, so the rope_theta there "
            "is not used. To keep it, put it in rope_scaling too."
        )
    original = "original_max_position_embeddings"
    rope.setdefault(original, fields.count("max_position_embeddings"))
    if fields.get(original) is not None:
        rope[original] = fields[original]
    return rope


def read_rope(fields: Fields, *, interleaved: bool = False, partial: bool = False) -> tuple[Rope, float]:
    """The rotary embedding, and the factor that DeepSeek's form of YaRN puts on the attention scores.

    With `partial`, the caller applies `partial_rotary_factor` itself. Otherwise that must be 1.
    """
    rope = _rope_fields(fields)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    check_choice("RoPE type", kind, ["default", "yarn", "llama3"])
    if not partial:
        rope.require("partial_rotary_factor", 1)
    theta = rope.number("rope_theta", above=1)
    if kind == "default":
        return Rope(theta, None, interleaved), 1.0
    length = rope.count("original_max_position_embeddings")
    if kind == "llama3":
        fewest = rope.number("low_freq_factor", above=0)
        most, factor = rope.number("high_freq_factor", above=fewest), rope.number("factor", above=0)
        ramp = Llama3(factor=factor, original_length=length, fewest_turns=fewest, most_turns=most)
        return Rope(theta, None, interleaved, ramp), 1.0

    rope.set_defaults({"truncate": True})
    factor = rope.number("factor", default=fields.count("max_position_embeddings") / length, above=0)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    rotary, overall = rope.number("mscale", default=0), rope.number("mscale_all_dim", default=0)
    usual_amplitude = gain(rotary) / gain(overall) if rotary and overall else gain(1)
    yarn = Yarn(
        factor=factor,
        original_length=length,
        beta_fast=rope.number("beta_fast", default=0) or 32.0,
        beta_slow=rope.number("beta_slow", default=0) or 1.0,
        truncate=rope.flag("truncate"),
        amplitude=rope.number("attention_factor", default=usual_amplitude),
    )
    return Rope(theta, yarn, interleaved), gain(overall) ** 2


def read_attention(fields: Fields, *, partial_rotary: bool = False, **changes: Any) -> AttentionConfig:
    """The GQA config, with `changes`. `partial_rotary_factor` must be 1 unless `partial_rotary` is set."""
    heads = fields.count("num_attention_heads")
    head_dim = fields.count("head_dim", default=fields.count("hidden_size") // heads)
    rotary_dim = None
    if partial_rotary:
        if (share := _rope_fields(fields).number("partial_rotary_factor", default=1, above=0)) > 1:
            raise MoEJaxError(f"partial_rotary_factor must be at most 1, not {share}.")
        rotary_dim = int(head_dim * share)
    usual = AttentionConfig(
        num_heads=heads,
        num_kv_heads=fields.count("num_key_value_heads", default=heads),
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=read_rope(fields, partial=partial_rotary)[0],
        rotary_dim=rotary_dim,
        bias=fields.flag("attention_bias"),
    )
    return dataclasses.replace(usual, **changes)


def read_window(fields: Fields, layers: Iterable[int] | None = None) -> dict[str, Any]:
    """The arguments of `ModelConfig` for a sliding window in some layers, by default all."""
    if fields.get("sliding_window") is None:
        return {}
    layers = range(fields.count("num_hidden_layers")) if layers is None else layers
    return {"window": fields.count("sliding_window"), "windowed_layers": tuple(layers)}


def sliding_layers(fields: Fields, usual: Iterable[int]) -> list[int]:
    """The layers that `layer_types` gives a sliding window or, without that field, the family's `usual` ones."""
    kinds = fields.by_layer("layer_types", ["sliding_attention", "full_attention", "attention"])
    return [i for i, kind in enumerate(kinds) if kind == "sliding_attention"] if kinds else list(usual)


def read_without_experts(fields: Fields) -> dict[str, Any]:
    """The arguments of `ModelConfig` for a model that has an MLP in every block."""
    width = fields.count("intermediate_size")
    return {
        "moe": MoEConfig(fields.count("hidden_size"), width, 1, 1, activation=read_activation(fields)),
        "dense_layers": tuple(range(fields.count("num_hidden_layers"))),
        "dense_width": width,
    }


def in_block(names: dict[str, str | list[Stored]]) -> TensorNames:
    """A table of tensor names, from paths and names that are relative to a block."""
    return {
        "layers.{layer}." + path: [
            place._replace(name="model.layers.{layer}." + place.name)
            for place in ([Stored(places)] if isinstance(places, str) else places)
        ]
        for path, places in names.items()
    }


def draft_layer(block: Mapping[str, Sequence[Stored]], own: Mapping[str, str], prefix: str) -> TensorNames:
    """The table of tensor names for a draft layer that is stored apart from the model's layers.

    Args:
        block: The family's table, of which the entries for a block are taken, under `prefix`.
        own: The whole names of the layer's other weights, by their paths in it.
    """
    moved = {
        path: [place._replace(name=place.name.replace("model.layers.{layer}.", prefix)) for place in places]
        for path, places in block.items()
        if path.startswith("layers.")
    }
    return moved | {"layers.{layer}." + path: [Stored(name)] for path, name in own.items()}


def draft_modules(prefix: str, **names: str) -> dict[str, str]:
    """The `own` of `draft_layer`, for modules that have only a weight."""
    return {f"{path}.weight": f"{prefix}{name}.weight" for path, name in names.items()}


def first_or_held(published: str, held: str, **details: Any) -> list[Stored]:
    """A tensor's name at its publisher, and the other one under which transformers holds it."""
    return [Stored(published, **details), Stored(held, is_module=True, **details)]


def linears(names: dict[str, str]) -> TensorNames:
    """The table of tensor names for the weights and biases of modules in a block."""
    return in_block({f"{path}.{leaf}": f"{name}.{leaf}" for path, name in names.items() for leaf in ("weight", "bias")})


def experts(module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> TensorNames:
    """The table of tensor names for a router and its experts, stored one by one or fused as in transformers 5."""
    each, modules = module + ".experts.{expert}.", dict.fromkeys([module, "mlp"])

    def in_either(name: str, part: Any = None) -> list[Stored]:
        return [Stored(f"{start}.{name}", part, is_module=start == "mlp") for start in modules]

    return in_block(
        {
            "moe.router.weight": in_either("gate.weight"),
            "moe.experts.gate": [Stored(f"{each}{gate}.weight"), *in_either("experts.gate_up_proj", "first_half")],
            "moe.experts.up": [Stored(f"{each}{up}.weight"), *in_either("experts.gate_up_proj", "second_half")],
            "moe.experts.down": [Stored(f"{each}{down}.weight"), *in_either("experts.down_proj")],
        }
    )


def mlp(path: str, *names: str, held: str | None = None) -> TensorNames:
    """The table of tensor names for an MLP under any of `names`. transformers has the `held` one, or else the first."""
    return in_block(
        {
            f"{path}.{part}": [Stored(f"{name}.{part}_proj.weight", is_module=name == held) for name in names]
            for part in ("gate", "up", "down")
        }
    )


DECODER: TensorNames = {
    "embedding.weight": [Stored("model.embed_tokens.weight")],
    "norm.weight": [Stored("model.norm.weight")],
    "head.weight": [Stored("lm_head.weight")],
    **linears({"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}),
}

ATTENTION = linears({f"attention.{path}": f"self_attn.{path[0]}_proj" for path in ("q", "k", "v", "out")})
QK_NORMS = linears({"attention.q_norm": "self_attn.q_norm", "attention.k_norm": "self_attn.k_norm"})
STREAMS = in_block(
    {
        f"{path}_connection.{ours}": first_or_held(f"hc_{name}_{theirs}", f"{name}_hc.{theirs}")
        for path, name in {"attention": "attn", "mlp": "ffn"}.items()
        for ours, theirs in {"mix": "fn", "base": "base", "scale": "scale"}.items()
    }
)

NESTED = "model.language_model."  # Where transformers holds a multimodal model's decoder.
NESTED_LAYERS = f"{NESTED}layers."
