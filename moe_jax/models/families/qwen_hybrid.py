"""Qwen3-Next, and the language models of Qwen3.5-MoE and Qwen4-MoE, in which most layers have linear attention.

Qwen4 adds several residual streams, an indexer over pooled keys, and n-gram embeddings.
"""

import dataclasses
from typing import Any

from moe_jax.errors import MoEJaxError, check_choice
from moe_jax.models.config import GatedStreams, ModelConfig, NgramConfig
from moe_jax.models.families import common, qwen
from moe_jax.models.families.family import Family, Fields, Stored
from moe_jax.models.mixers.config import GatedDeltaConfig, IndexerConfig

QWEN3_NEXT_DEFAULTS: dict[str, Any] = qwen.QWEN3_MOE_DEFAULTS | {
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "intermediate_size": 5632,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}

QWEN3_5_DEFAULTS: dict[str, Any] = QWEN3_NEXT_DEFAULTS | {
    "vocab_size": 248320,
    "num_hidden_layers": 40,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


QWEN4_DEFAULTS: dict[str, Any] = QWEN3_NEXT_DEFAULTS | {
    "vocab_size": 248320,
    "num_hidden_layers": 40,
    "partial_rotary_factor": 1,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 512,
}
_INDEXER_DEFAULTS = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}


def read_next(fields: Fields) -> ModelConfig:
    fields.set_defaults(QWEN3_NEXT_DEFAULTS)
    return _read_model(fields, fused=True)


def read_3_5(fields: Fields) -> ModelConfig:
    """Qwen3.5's config. Its multimodal RoPE has three axes, which are equal for text, so plain RoPE serves."""
    fields.set_defaults(QWEN3_5_DEFAULTS)
    fields["norm_topk_prob"] = common.read_switch(fields, "norm_topk_prob", usual=True)
    fields.update(decoder_sparse_step=1, mlp_only_layers=[])  # Every layer of Qwen3.5 has experts.
    return _read_model(fields, fused=False)


def read_4(fields: Fields) -> ModelConfig:
    fields.set_defaults(_INDEXER_DEFAULTS)
    return read_4_preview(fields)


def read_4_preview(fields: Fields) -> ModelConfig:
    """`qwen4_exp` differs only in having no defaults for its indexer."""
    fields.set_defaults(QWEN4_DEFAULTS)
    fields.update(decoder_sparse_step=1, mlp_only_layers=[])
    fields.require("indexer_kv_heads", 1)
    pool, budget = fields.count("indexer_compress_ratio"), fields.count("indexer_budget")
    if budget % pool:
        raise MoEJaxError(f"indexer_budget = {budget} must be a multiple of indexer_compress_ratio = {pool}.")
    sizes: dict[str, Any] = {"num_heads": fields.count("indexer_n_heads"), "head_dim": fields.count("indexer_head_dim")}
    indexer = IndexerConfig(**sizes, top_k=budget // pool, pool=pool, pooling="mean", weighted=False, fused=True)
    streams = GatedStreams(count=fields.count("hc_count", minimum=2), rank=fields.count("hc_lowrank"))
    ngrams = tuple((layer, _read_ngrams(fields, i)) for i, layer in enumerate(fields.layers_in("ple_layer_ids", 1)))
    return dataclasses.replace(_read_model(fields, fused=False, indexer=indexer), residual=streams, ngrams=ngrams)


def _read_ngrams(fields: Fields, earlier_tables: int) -> NgramConfig:
    longest, heads = fields.count("ngram_size", minimum=2), fields.count("heads_per_ngram")
    hashes, width = (longest - 1) * heads, fields.count("ple_embed_dim", "hidden_size")
    if width % hashes:
        raise MoEJaxError(f"ple_embed_dim = {width} must be a multiple of its {hashes} n-gram heads.")
    ends = fields.get("eos_token_id")
    first_end = Fields(eos_token_id=ends[0] if isinstance(ends, list) and ends else ends)
    return NgramConfig(
        longest=longest,
        num_heads=heads,
        head_dim=width // hashes,
        least_rows=fields.count("ngram_vocab_size_base"),
        skipped=earlier_tables * hashes,
        row_multiple=fields.count("make_ngram_vocab_size_divisible_by"),
        shards=fields.count("split_ngram_parts"),
        separator_id=first_end.count("eos_token_id", minimum=0),
        conv_width=fields.count("ple_conv_kernel_size"),
    )


def _cut_4(fields: dict[str, Any], layers: int) -> None:
    fields["ple_layer_ids"] = [number for number in fields.get("ple_layer_ids") or [] if number <= layers]


def _read_model(fields: Fields, *, fused: bool, indexer: IndexerConfig | None = None) -> ModelConfig:
    fields.require("attn_output_gate", True)
    check_choice("output_gate_type", gate := fields.get("output_gate_type") or "silu", ["silu", "swish", "sigmoid"])
    attention = common.read_attention(fields, partial_rotary=True, qk_norm=True, gated=True, indexer=indexer)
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
    sparse = ["indexed_attention", "qwen_sparse_attention"] if indexer else []
    if kinds := fields.by_layer("layer_types", ["linear_attention", "full_attention", *sparse]):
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

_DRAFT_NORMS = common.draft_modules("mtp.", embedding_norm="pre_fc_norm_embedding", hidden_norm="pre_fc_norm_hidden")
_DRAFT = _DRAFT_NORMS | common.draft_modules("mtp.", join="fc", norm="norm")

NEXT = Family(
    read_next,
    _TENSORS,
    skipped=("mtp.",),
    draft_tensors=common.draft_layer(_TENSORS, _DRAFT, "mtp.layers.0."),
    draft_prefix="mtp.",
)
QWEN3_5_TEXT = dataclasses.replace(
    NEXT,
    read_config=read_3_5,
    skipped=("mtp.", "model.visual.", "model.language_model.visual."),
    respellings=(("model.", "model.language_model."),),
)
# `AutoModelForCausalLM` makes the decoder alone, so adapters are written under both names. PEFT passes over the others.
_BOTH_PREFIXES = "model.layers.", common.NESTED_LAYERS
_NESTED: dict[str, Any] = {"adapter_prefixes": _BOTH_PREFIXES, "new_prefix": common.NESTED}
QWEN3_5 = dataclasses.replace(QWEN3_5_TEXT, text_types=("qwen3_5_moe_text",), **_NESTED)

_CONNECTION = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_MODULES_4 = {
    **{
        f"{path}_connection.{ours}": f"{name}_hyper_connection.{theirs}"
        for path, name in {"attention": "attn", "mlp": "mlp"}.items()
        for ours, theirs in (_CONNECTION | {"inject": "block_inject_weight"}).items()
    },
    "attention.indexer.qk": "self_attn.indexer.index_qk_proj",
    "attention.indexer.q_norm": "self_attn.indexer.q_layernorm",
    "attention.indexer.pooler.norm": "self_attn.indexer.k_layernorm",
    **{f"ngrams.{name}": f"ple.{name}_proj" for name in ("key", "value")},
    **{f"ngrams.{name}_norm": f"ple.norm_{name}" for name in ("key", "query", "conv")},
}
_TABLE = {
    "rows": "ngram_embedding",
    "multipliers": "layer_multipliers",
    "sizes": "ngram_heads_vocab_sizes",
    "offsets": "ngram_heads_offsets",
}
_TENSORS_4 = {
    **_TENSORS,
    **common.linears(_MODULES_4),
    **common.in_block({"ngrams.conv": "ple.conv1d.weight"}),
    **common.in_block({f"ngrams.table.{ours}": f"ple.ple_embedding.{theirs}" for ours, theirs in _TABLE.items()}),
    **{
        f"head_connection.{ours}.weight": [Stored(f"model.hyper_connection_mixer.{theirs}.weight")]
        for ours, theirs in _CONNECTION.items()
    },
}

_DRAFT_4 = {
    **_DRAFT_NORMS,
    **common.draft_modules("mtp.", from_embedding="fc_embedding", from_stream="fc_hidden"),
    **{
        f"head_connection.{ours}.weight": f"mtp.hyper_connection_mixer.{theirs}.weight"
        for ours, theirs in _CONNECTION.items()
    },
}

QWEN4_TEXT = dataclasses.replace(
    QWEN3_5_TEXT,
    read_config=read_4,
    tensors=_TENSORS_4,
    draft_tensors=common.draft_layer(_TENSORS_4, _DRAFT_4, "mtp.layers.0."),
    cut_fields=_cut_4,
    unread_methods=("compressed-tensors",),
)
QWEN4 = dataclasses.replace(QWEN4_TEXT, text_types=("qwen4_moe_text",), **_NESTED)
QWEN4_PREVIEW_TEXT = dataclasses.replace(QWEN4_TEXT, read_config=read_4_preview)
QWEN4_PREVIEW = dataclasses.replace(QWEN4, read_config=read_4_preview, text_types=("qwen4_exp_text",))
