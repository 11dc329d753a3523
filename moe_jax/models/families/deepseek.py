"""DeepSeek-V3 and R1, and DeepSeek-V3.2, which adds an indexer."""

import dataclasses

from moe_jax.models.config import IndexerConfig, LatentAttentionConfig, ModelConfig
from moe_jax.models.families import common
from moe_jax.models.families.family import Family, Fields, Stored
from moe_jax.moe.config import MoEConfig


def read_config(fields: Fields, indexer: IndexerConfig | None = None) -> ModelConfig:
    for name, supported in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
        fields.require(name, supported)
    kinds, layers = fields.by_layer("mlp_layer_types", ["dense", "sparse"]), range(fields.count("num_hidden_layers"))
    if kinds:
        dense = tuple(i for i in layers if kinds[i] == "dense")
    else:
        dense = tuple(layers[: fields.count("first_k_dense_replace", minimum=0)])
    width = fields.count("moe_intermediate_size")
    return ModelConfig(
        **common.read_decoder(fields),
        attention=_read_attention(fields, indexer),
        moe=MoEConfig(
            fields.count("hidden_size"),
            width,
            fields.count("n_routed_experts", "num_local_experts", "num_experts"),
            fields.count("num_experts_per_tok"),
            scoring="sigmoid",
            renormalize=fields.flag("norm_topk_prob", default=True),
            selection_bias=True,
            num_groups=fields.count("n_group"),
            top_k_groups=fields.count("topk_group"),
            routed_scaling_factor=fields.number("routed_scaling_factor"),
            shared_intermediate_size=width * fields.count("n_shared_experts", default=1, minimum=0),
            activation=common.read_activation(fields),
        ),
        dense_layers=dense,
        dense_width=fields.count("intermediate_size") if dense else 0,
    )


def _read_attention(fields: Fields, indexer: IndexerConfig | None) -> LatentAttentionConfig:
    rope, gain = common.read_rope(fields, interleaved=fields.flag("rope_interleave", default=True))
    nope_dim, rope_dim = fields.count("qk_nope_head_dim"), fields.count("qk_rope_head_dim")
    return LatentAttentionConfig(
        num_heads=fields.count("num_attention_heads"),
        q_rank=fields.count("q_lora_rank", default=0, minimum=0) or None,
        kv_rank=fields.count("kv_lora_rank"),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=fields.count("v_head_dim"),
        scale=(nope_dim + rope_dim) ** -0.5 * gain,
        rope=rope,
        bias=fields.flag("attention_bias", default=False),
        indexer=indexer,
    )


def read_indexer(fields: Fields, *, interleaved: bool) -> IndexerConfig:
    return IndexerConfig(
        num_heads=fields.count("index_n_heads"),
        head_dim=fields.count("index_head_dim"),
        top_k=fields.count("index_topk"),
        rope=common.read_rope(fields, interleaved=interleaved)[0],
    )


_MODULES = {
    "q_down": "q_a_proj",
    "q_norm": "q_a_layernorm",
    "kv_down": "kv_a_proj_with_mqa",
    "kv_norm": "kv_a_layernorm",
    "out": "o_proj",
    "indexer.q": "indexer.wq_b",
    "indexer.k": "indexer.wk",
    "indexer.k_norm": "indexer.k_norm",
    "indexer.head_weights": "indexer.weights_proj",
}
_TENSORS = {
    **common.DECODER,
    **common.experts("mlp"),
    **common.mlp("mlp", "mlp"),
    **common.mlp("moe.shared_experts", "mlp.shared_experts"),
    **common.linears({f"attention.{path}": f"self_attn.{name}" for path, name in _MODULES.items()}),
    **common.in_block(
        {
            "attention.q.weight": [Stored("self_attn.q_b_proj.weight"), Stored("self_attn.q_proj.weight")],
            "attention.kv_up": "self_attn.kv_b_proj.weight",
            "moe.router.selection_bias": "mlp.gate.e_score_correction_bias",
        }
    ),
}

V3 = Family(read_config, _TENSORS)
V32 = dataclasses.replace(V3, read_config=lambda fields: read_config(fields, read_indexer(fields, interleaved=False)))
