"""For each of llama.cpp's architectures, the fields of `config.json` that are its family's own.

The converter drops a few fields. Those take the value that every published model of the family has.
"""

from collections.abc import Callable

import numpy as np

from moe_jax.checkpoint.reading.gguf.metadata import Config, Metadata
from moe_jax.checkpoint.reading.gguf.paths import NGRAM_TABLE
from moe_jax.errors import MoEJaxError

# Older converters did not store groups of experts. By hidden size and experts: the groups, and how many are chosen.
_PUBLISHED_GROUPS = {(2048, 64): (1, 1), (5120, 160): (8, 3), (7168, 256): (8, 4), (7168, 384): (1, 1)}
_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = 1, 2, 4  # The values of expert_gating_func.
_SCORINGS = {_SOFTMAX: "softmax", _SIGMOID: "sigmoid", _SQRT_SOFTPLUS: "sqrtsoftplus"}


def _experts(model: Metadata, field: str) -> Config:
    return {field: model.count("expert_count"), "num_experts_per_tok": model.count("expert_used_count")}


def _partial_rope(model: Metadata, config: Config) -> Config:
    share = model.count("rope.dimension_count") / config["head_dim"]
    return {
        "partial_rotary_factor": share,
        "rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": share},
    }


def _llama(model: Metadata, config: Config) -> Config:
    if not model.get("expert_count"):
        return {"model_type": "llama"}
    return {"model_type": "mixtral", **_experts(model, "num_local_experts")}


def _granite(model: Metadata, config: Config) -> Config:
    return _experts(model, "num_local_experts") | {
        "model_type": "granitemoe",
        "attention_multiplier": model.number("attention.scale"),
        "embedding_multiplier": model.number("embedding_scale"),
        "residual_multiplier": model.number("residual_scale"),
        "logits_scaling": model.number("logit_scale"),
    }


def _olmoe(model: Metadata, config: Config) -> Config:
    return {"model_type": "olmoe", **_experts(model, "num_experts"), "norm_topk_prob": False}


def _minimax(model: Metadata, config: Config) -> Config:
    own = {"model_type": "minimax_m2", "rotary_dim": model.count("rope.dimension_count")}
    return own | _experts(model, "num_local_experts") | _partial_rope(model, config)


def _minimax_m3(model: Metadata, config: Config) -> Config:
    model.require("expert_weights_norm", True)
    return _minimax(model, config) | {
        "model_type": "minimax_m3_vl",
        "layer_types": model.kinds("indexer.k_proj.weight", "minimax_m3_sparse", "full_attention"),
        "mlp_layer_types": model.kinds("ffn_down.weight", "dense", "sparse"),
        "intermediate_size": model.count("expert_feed_forward_length"),
        "dense_intermediate_size": config["intermediate_size"],
        "shared_intermediate_size": model.shape("ffn_down_shexp.weight")[-1],
        "scoring_func": _scoring(model, _SIGMOID),
        "routed_scaling_factor": model.number("expert_weights_scale"),
        "index_n_heads": model.count("attention.indexer.head_count"),
        "index_head_dim": model.count("attention.indexer.key_length"),
        "index_topk_blocks": model.count("attention.indexer.top_k"),
        "index_block_size": model.count("attention.indexer.block_size"),
        "index_local_blocks": model.count("attention.indexer.local_blocks", minimum=0),
    }


def _gpt_oss(model: Metadata, config: Config) -> Config:
    rope = config["rope_parameters"]
    return _experts(model, "num_local_experts") | {
        "model_type": "gpt_oss",
        "sliding_window": model.count("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _qwen_experts(model: Metadata, *, shared: bool, renormalised: bool) -> Config:
    own = _experts(model, "num_experts") | {
        "moe_intermediate_size": model.width("expert_feed_forward_length", "ffn_down_exps.weight"),
        "norm_topk_prob": model.get("expert_weights_norm", renormalised),
        "mlp_only_layers": model.layers_with("ffn_down.weight"),
    }
    if shared:
        own["shared_expert_intermediate_size"] = model.width(
            "expert_shared_feed_forward_length", "ffn_down_shexp.weight"
        )
    return own


def _qwen2_moe(model: Metadata, config: Config) -> Config:
    own = {"model_type": "qwen2_moe", "qkv_bias": config["attention_bias"]}
    return own | _qwen_experts(model, shared=True, renormalised=False)


def _qwen3_moe(model: Metadata, config: Config) -> Config:
    return {"model_type": "qwen3_moe", **_qwen_experts(model, shared=False, renormalised=True)}


def _qwen_hybrid(model: Metadata, config: Config) -> Config:
    heads = model.count("ssm.time_step_rank")
    return {
        "model_type": "qwen3_next" if model.architecture == "qwen3next" else "qwen3_5_moe_text",
        **_qwen_experts(model, shared=True, renormalised=True),
        **_partial_rope(model, config),
        "layer_types": model.kinds("ssm_a", "linear_attention", "full_attention"),
        "linear_conv_kernel_dim": model.count("ssm.conv_kernel"),
        "linear_key_head_dim": model.count("ssm.state_size"),
        "linear_value_head_dim": model.count("ssm.inner_size") // heads,
        "linear_num_key_heads": model.count("ssm.group_count"),
        "linear_num_value_heads": heads,
    }


def _qwen4(model: Metadata, config: Config) -> Config:
    pools = set(model.whole_numbers("attention.compress_ratios")) - {0}  # A draft layer's counts too.
    if len(pools) != 1:
        raise MoEJaxError("The file does not give one size for the indexer's pools (attention.compress_ratios).")
    return _qwen_hybrid(model, config) | {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": model.count("hyper_connection.count"),
        "hc_lowrank": model.count("hyper_connection.low_rank"),
        "indexer_n_heads": model.count("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": model.count("attention.indexer.key_length"),
        "indexer_budget": model.count("attention.indexer.top_k"),
        "indexer_compress_ratio": pools.pop(),
        **(_ngrams(model) if model.get("ple.layers") else {"ple_layer_ids": []}),
    }


def _ngrams(model: Metadata) -> Config:
    layers, sizes = model.whole_numbers("ple.layers"), model.whole_numbers("ple.head_vocab_sizes")
    if len(layers) > 1:
        raise MoEJaxError(f"{len(layers)} layers have n-gram tables, and a GGUF holds the rows and hashes of only one.")
    if (table := model.tensors.get(NGRAM_TABLE)) is None:
        raise MoEJaxError(f"The n-gram table, {NGRAM_TABLE}, is missing. Use a file converted without --no-ple.")
    rows = table.shape[0]
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * table.shape[-1],
        "ple_conv_kernel_size": model.count("ple.conv_kernel"),
        "ngram_size": model.count("ple.ngram_size"),
        "heads_per_ngram": model.count("ple.heads_per_ngram"),
        "ngram_vocab_size_base": sizes[0],  # The first prime stands for any number that leads to it.
        "make_ngram_vocab_size_divisible_by": 128 if rows == -(-sum(sizes) // 128) * 128 else rows,
        "eos_token_id": model.count("ple.eos_token_id", minimum=0),
    }


def _gemma4(model: Metadata, config: Config) -> Config:
    if model.get("embedding_length_per_layer_input") or model.get("attention.shared_kv_layers"):
        raise MoEJaxError(
            "Gemma 4's small models, which have embeddings for each layer and share keys between layers, are not "
            "supported. Use the MoE or a large dense one."
        )
    is_sliding = model.by_layer("attention.sliding_window_pattern")
    sliding, full = ([layer for layer in model.layers if bool(is_sliding[layer]) == kind] for kind in (True, False))
    if is_sliding[-1]:
        raise MoEJaxError("The last layer has a sliding window, which that of Gemma 4 never has.")
    dim, full_dim = model.count("attention.key_length_swa"), config["head_dim"]
    model.require("rope.dimension_count_swa", dim)
    model.require("rope.dimension_count", full_dim)
    model.require("rope.scaling.type", "none")
    turning = {"rope_type": "proportional", "partial_rotary_factor": _turning_share(model.rope_factors, full_dim)}
    with_values = model.layers_with("attn_v.weight") + model.layers_with("attn_qkv.weight")
    own = {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in is_sliding],
        "sliding_window": model.count("attention.sliding_window"),
        "head_dim": dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": model.shared("attention.head_count_kv", sliding or full),
        "num_global_key_value_heads": model.shared("attention.head_count_kv", full),
        "attention_k_eq_v": full[0] not in with_values,
        "final_logit_softcapping": model.get("final_logit_softcapping"),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": model.number("rope.freq_base_swa", 10_000)},
            "full_attention": turning | {"rope_theta": model.number("rope.freq_base")},
        },
    }
    if not model.layers_with("ffn_gate_inp.weight"):
        return own
    return own | {
        "enable_moe_block": True,
        "num_experts": model.count("expert_count"),
        "top_k_experts": model.count("expert_used_count"),
        "moe_intermediate_size": model.count("expert_feed_forward_length"),
    }


def _turning_share(factors: np.ndarray | None, head_dim: int) -> float:
    """The share of a head that Gemma's RoPE turns. The converter stops the other pairs with a huge divisor."""
    if factors is not None and 2 * len(factors) == head_dim:
        turning = int((factors == 1).sum())
        if (factors[turning:] >= 1e20).all():
            return turning / len(factors)
    raise MoEJaxError("Tensor rope_freqs.weight must say which of a head's lanes Gemma 4's RoPE turns, and does not.")


def _scoring(model: Metadata, usual: int) -> str | int:
    return _SCORINGS.get(stored := model.count("expert_gating_func", usual), stored)


def _deepseek_experts(model: Metadata, usual_groups: tuple[int, int] | None) -> Config:
    """The experts of DeepSeek's design. `usual_groups` are for a file that does not state them."""
    is_biased = bool(model.layers_with("exp_probs_b.bias"))
    groups, chosen = usual_groups or (None, None)
    if groups is None and model.get("expert_group_count") is None:
        raise MoEJaxError("The file does not say how its experts are grouped. Convert it with a newer llama.cpp.")
    groups = model.count("expert_group_count", groups, minimum=0) or 1
    return _experts(model, "n_routed_experts") | {
        "first_k_dense_replace": model.count("leading_dense_block_count", 0, minimum=0),
        "moe_intermediate_size": model.count("expert_feed_forward_length"),
        "n_shared_experts": model.count("expert_shared_count", minimum=0),
        "routed_scaling_factor": model.number("expert_weights_scale", 1),
        "norm_topk_prob": model.get("expert_weights_norm", False),
        "scoring_func": _scoring(model, _SIGMOID if is_biased else _SOFTMAX),
        "topk_method": "noaux_tc" if is_biased else "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups,
        "topk_group": model.count("expert_group_used_count", chosen) if groups > 1 else 1,
        "num_nextn_predict_layers": model.draft_layers,
    }


def _glm4(model: Metadata, config: Config) -> Config:
    own = {"model_type": "glm4_moe", "use_qk_norm": bool(model.layers_with("attn_q_norm.weight"))}
    return own | _deepseek_experts(model, (1, 1)) | _partial_rope(model, config)


def _latent_attention(model: Metadata, config: Config) -> Config:
    rope_dim = model.count("rope.dimension_count", minimum=0)
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": rope_dim,
        "q_lora_rank": model.count("attention.q_lora_rank", 0, minimum=0) or None,
        "kv_lora_rank": model.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        # Files with a whole attn_kv_b have a head's sizes under the plain keys.
        "qk_nope_head_dim": model.count("attention.key_length_mla", model.get("attention.key_length")) - rope_dim,
        "v_head_dim": model.count("attention.value_length_mla", model.get("attention.value_length")),
    }


def _deepseek(model: Metadata, config: Config) -> Config:
    """DeepSeek-V2 and V3, and the models of V3's design, which only their tokenizers tell apart."""
    groups = _PUBLISHED_GROUPS.get((config["hidden_size"], model.count("expert_count")))
    own = _latent_attention(model, config) | _deepseek_experts(model, groups)
    if own["topk_method"] != "noaux_tc":
        return own | {"model_type": "deepseek_v2"}
    tokenizer = model.whole.get("tokenizer.ggml.pre")
    if tokenizer != "glm4":
        return own | {"model_type": "kimi_k2" if tokenizer == "kimi-k2" else "deepseek_v3"}
    kinds = ["dense" if layer < own["first_k_dense_replace"] else "sparse" for layer in model.layers]
    return own | {"model_type": "glm4_moe_lite", "mlp_layer_types": kinds}


def _indexer(model: Metadata) -> Config:
    keys = {"index_n_heads": "head_count", "index_head_dim": "key_length", "index_topk": "top_k"}
    return {field: model.count(f"attention.indexer.{key}") for field, key in keys.items()}


def _deepseek_v32(model: Metadata, config: Config) -> Config:
    return _deepseek(model, config) | _indexer(model) | {"model_type": "deepseek_v32"}


def _streams(model: Metadata) -> Config:
    return {
        "hc_mult": model.count("hyper_connection.count"),
        "hc_sinkhorn_iters": model.count("hyper_connection.sinkhorn_iterations"),
        "hc_eps": model.number("hyper_connection.epsilon"),
    }


def _swiglu_limit(model: Metadata) -> Config:
    limit = model.shared("swiglu_clamp_exp")
    if model.shared("swiglu_clamp_shexp") not in (None, limit):
        raise MoEJaxError("The shared experts have a limit of their own (swiglu_clamp_shexp), which is not supported.")
    return {"swiglu_limit": limit}


def _deepseek_v4(model: Metadata, config: Config) -> Config:
    """In the publisher's form, where any YaRN is for the layers that compress."""
    rope, width = dict(config["rope_parameters"]), model.count("expert_feed_forward_length")
    return _experts(model, "n_routed_experts") | {
        "model_type": "deepseek_v4",
        "rope_parameters": None,
        "rope_theta": rope.pop("rope_theta"),
        **({"rope_scaling": rope} if rope["rope_type"] == "yarn" else {}),
        "compress_rope_theta": model.number("attention.compress_rope_freq_base"),
        "compress_ratios": model.by_layer("attention.compress_ratios"),
        "qk_rope_head_dim": model.count("rope.dimension_count"),
        "q_lora_rank": model.count("attention.q_lora_rank"),
        "o_groups": model.count("attention.output_group_count"),
        "o_lora_rank": model.count("attention.output_lora_rank"),
        "sliding_window": model.count("attention.sliding_window"),
        "intermediate_size": width,
        "moe_intermediate_size": width,
        "n_shared_experts": model.count("expert_shared_count"),
        "num_hash_layers": model.count("hash_layer_count", minimum=0),
        "scoring_func": _scoring(model, _SQRT_SOFTPLUS),
        "norm_topk_prob": model.get("expert_weights_norm", True),
        "routed_scaling_factor": model.number("expert_weights_scale"),
        "num_nextn_predict_layers": 0,
        **_indexer(model),
        **_streams(model),
        **_swiglu_limit(model),
    }


def _glm5(model: Metadata, config: Config) -> Config:
    if model.get("attention.indexer.types") is not None:
        kinds = ["full" if is_full else "shared" for is_full in model.by_layer("attention.indexer.types")]
    else:
        kinds = model.kinds("indexer.attn_k.weight", "full", "shared")
        if "shared" not in kinds and config["max_position_embeddings"] >= 2**20:  # GLM-5.2, its shared ones copied.
            raise MoEJaxError("The file does not say which layers share an indexer. Convert it with a newer llama.cpp.")
    own = {"model_type": "glm_moe_dsa", "indexer_types": kinds}
    return own | _latent_attention(model, config) | _deepseek_experts(model, (1, 1)) | _indexer(model)


def _with_kda(model: Metadata, config: Config) -> Config:
    """What the families share that have KDA in most layers, MLA with no RoPE in the rest, and DeepSeek's experts."""
    linear, dim = model.layers_with("ssm_a"), model.count("kda.head_dim")
    section = {
        "num_heads": model.shape("ssm_dt.bias")[0] // dim,
        "head_dim": dim,
        "short_conv_kernel_size": model.count("ssm.conv_kernel"),
        "kda_layers": [layer + 1 for layer in linear],
        "full_attn_layers": [layer + 1 for layer in model.layers if layer not in linear],
    }
    if (bound := model.get("kda.gate_lower_bound")) is not None:
        section["gate_lower_bound"] = bound
    # Of Kimi's groups of experts, the converter stores only how many are chosen.
    groups = (1, 1) if model.get("expert_group_used_count", 1) == 1 else None
    return {
        **_latent_attention(model, config),
        **_deepseek_experts(model, groups),
        "rope_parameters": None,
        "mla_use_nope": True,
        "linear_attn_config": section,
        "layer_types": model.kinds("ssm_a", "linear_attention", "full_attention"),
        "mlp_layer_types": model.kinds("ffn_down.weight", "dense", "sparse"),
        "norm_topk_prob": model.get("expert_weights_norm", True),
        "num_nextn_predict_layers": 0,
    }


def _glm5_next(model: Metadata, config: Config) -> Config:
    own = _with_kda(model, config)
    if "gate_lower_bound" not in own["linear_attn_config"]:  # transformers would take -5, and llama.cpp no bound.
        raise MoEJaxError("The file does not give the bound on its decays (kda.gate_lower_bound).")
    for name in ("kda_layers", "full_attn_layers"):  # They would be numbered from 0 here, and layer_types says it all.
        del own["linear_attn_config"][name]
    has_types = model.get("attention.indexer.types") is not None
    is_full = model.by_layer("attention.indexer.types") if has_types else [True] * len(model.layers)
    return own | {
        "model_type": "glm5_next",
        "indexer_types": ["full" if flag else "shared" for flag in is_full],
        "index_kpool": model.count("attention.indexer.kpool"),
        "index_kpool_always_select_tail": model.get("attention.indexer.kpool_select_tail", True),
        **_indexer(model),
        **_streams(model),
        **_swiglu_limit(model),
    }


def _kimi_linear(model: Metadata, config: Config) -> Config:
    own = _with_kda(model, config) | {"model_type": "kimi_linear"}
    published = {
        "num_experts": "n_routed_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
        "num_expert_group": "n_group",
        "moe_renormalize": "norm_topk_prob",
        "moe_router_activation_func": "scoring_func",
    }
    renamed = {name: own.pop(usual) for name, usual in published.items()}
    return own | renamed


def _kimi_k3(model: Metadata, config: Config) -> Config:
    own = _kimi_linear(model, config)
    own["linear_attn_config"]["use_full_rank_gate"] = bool(model.layers_with("ssm_g.weight"))
    return own | {
        "model_type": "kimi_k3",
        "hidden_act": "situ",
        "activation_situ_beta": model.number("activation.situ_beta"),
        "activation_situ_linear_beta": model.number("activation.situ_linear_beta"),
        "attn_res_block_size": model.count("attn_res.block_size"),
        "mla_use_output_gate": bool(model.layers_with("attn_gate.weight")),
        "routed_expert_hidden_size": model.get("expert_latent_length"),
        "latent_moe_use_norm": bool(model.layers_with("ffn_routed_norm.weight")),
    }


def _nemotron(model: Metadata, config: Config) -> Config:
    marks = {"M": "ssm_in", "*": "attn_output", "E": "ffn_gate_inp", "-": "ffn_down"}
    letters = {layer: letter for letter, name in marks.items() for layer in model.layers_with(f"{name}.weight")}
    pattern, heads = "".join(letters.get(layer, "?") for layer in model.layers), model.count("ssm.time_step_rank")
    own = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "rope_parameters": None,
        "layer_norm_epsilon": model.number("attention.layer_norm_epsilon"),
        "intermediate_size": model.shape("ffn_down.weight")[-1] if "-" in pattern else config["hidden_size"],
        "mamba_num_heads": heads,
        "mamba_head_dim": model.count("ssm.inner_size") // heads,
        "ssm_state_size": model.count("ssm.state_size"),
        "n_groups": model.count("ssm.group_count"),
        "conv_kernel": model.count("ssm.conv_kernel"),
        "use_conv_bias": bool(model.layers_with("ssm_conv1d.bias")),
        "use_bias": bool(model.layers_with("ssm_in.bias")),
    }
    if "E" not in pattern:
        return own
    return own | {
        "n_routed_experts": model.count("expert_count"),
        "num_experts_per_tok": model.shared("expert_used_count"),
        "moe_intermediate_size": model.shared("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": model.count("expert_shared_feed_forward_length"),
        "moe_latent_size": model.get("moe_latent_size"),
        "n_group": model.count("expert_group_count", 1),
        "topk_group": model.count("expert_group_used_count", 1),
        "norm_topk_prob": model.get("expert_weights_norm", False),
        "routed_scaling_factor": model.number("expert_weights_scale", 1),
    }


# By llama.cpp's name for an architecture: the fields that its family has beyond the common ones.
READERS: dict[str, Callable[[Metadata, Config], Config]] = {
    "deepseek2": _deepseek,
    "deepseek32": _deepseek_v32,
    "deepseek4": _deepseek_v4,
    "gemma4": _gemma4,
    "glm-dsa": _glm5,
    "glm4moe": _glm4,
    "glm5-next": _glm5_next,
    "gpt-oss": _gpt_oss,
    "granitemoe": _granite,
    "kimi-k3": _kimi_k3,
    "kimi-linear": _kimi_linear,
    "llama": _llama,
    "minimax-m2": _minimax,
    "minimax-m3": _minimax_m3,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "olmoe": _olmoe,
    "qwen2": lambda model, config: {"model_type": "qwen2"},
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda model, config: {"model_type": "qwen3"},
    "qwen35moe": _qwen_hybrid,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen_hybrid,
    "qwen4exp": _qwen4,
}
