"""Tiny configs, as their publishers spell them, of the families that have no checkpoint among the fixtures.

Sizes differ from each other and from the families' defaults, so that one read from a wrong key is noticed.
"""

COMMON = {"vocab_size": 280, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
COMMON |= {"max_position_embeddings": 512, "rms_norm_eps": 1e-4, "tie_word_embeddings": False}
STREAMS = {"hc_mult": 3, "hc_sinkhorn_iters": 5, "hc_eps": 1e-5, "swiglu_limit": 1.5}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "v_head_dim": 5}
LATENT |= {"first_k_dense_replace": 1, "intermediate_size": 20, "moe_intermediate_size": 8, "mla_use_nope": True}
LATENT |= {"routed_scaling_factor": 1.7}
KDA = {"num_heads": 4, "head_dim": 8, "short_conv_kernel_size": 3}

QWEN4 = COMMON | {
    **{"model_type": "qwen4_exp_text", "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": 13},
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    **{"layer_types": ["linear_attention", "linear_attention", "full_attention"], "output_gate_type": "sigmoid"},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 4},
    **{"linear_conv_kernel_dim": 3, "hc_count": 3, "hc_lowrank": 7, "num_experts": 6, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 8, "shared_expert_intermediate_size": 14, "indexer_kv_heads": 1},
    **{"indexer_n_heads": 9, "indexer_head_dim": 12, "indexer_budget": 6, "indexer_compress_ratio": 3},
    **{"ple_layer_ids": [2], "ple_embed_dim": 128, "ple_conv_kernel_size": 2, "ngram_size": 3, "heads_per_ngram": 2},
    **{"ngram_vocab_size_base": 101, "split_ngram_parts": 512},
}
GEMMA4 = COMMON | {
    **{"model_type": "gemma4_text", "tie_word_embeddings": True, "intermediate_size": 20, "sliding_window": 5},
    **{"num_key_value_heads": 2, "head_dim": 8, "global_head_dim": 16},
    **{"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]},
    **{"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0},
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.375},
    },
}
GEMMA4_MOE = GEMMA4 | {
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0},
    **{"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 12},
}
DEEPSEEK_V4 = COMMON | {
    **{"model_type": "deepseek_v4", "num_key_value_heads": 1, "head_dim": 16, "qk_rope_head_dim": 4, "q_lora_rank": 12},
    **{"o_groups": 2, "o_lora_rank": 5, "sliding_window": 6, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1},
    **{"index_n_heads": 9, "index_head_dim": 8, "index_topk": 3, "rope_theta": 500.0, "compress_rope_theta": 900.0},
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "beta_fast": 4.0},
    **{"n_routed_experts": 6, "num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 32},
    **{"scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "routed_scaling_factor": 1.7},
    **STREAMS,
}
GLM5_NEXT = COMMON | {
    **{"model_type": "glm5_next_text", "num_hidden_layers": 4, "qk_rope_head_dim": 0},
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "deepseek_sparse_attention", "linear_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    **{"indexer_types": ["full", "full", "shared", "full"], "linear_attn_config": KDA | {"gate_lower_bound": -0.5}},
    **{"index_n_heads": 9, "index_head_dim": 8, "index_topk": 6, "index_kpool": 3, "norm_topk_prob": True},
    **{"n_routed_experts": 6, "num_experts_per_tok": 2, "n_shared_experts": 2, "n_group": 3, "topk_group": 2},
    **LATENT,
    **STREAMS,
}
KIMI_LINEAR = COMMON | {
    **LATENT,
    **{"model_type": "kimi_linear", "q_lora_rank": None, "qk_rope_head_dim": 4, "moe_renormalize": True},
    **{"num_experts": 6, "num_experts_per_token": 2, "num_shared_experts": 2, "moe_router_activation_func": "sigmoid"},
    "linear_attn_config": KDA | {"kda_layers": [1, 3], "full_attn_layers": [2]},
}
KIMI_K3 = KIMI_LINEAR | {
    **{"q_lora_rank": 12, "mla_use_output_gate": True, "attn_res_block_size": 2},
    **{"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.0},
    **{"routed_expert_hidden_size": 16, "latent_moe_use_norm": True},
    "linear_attn_config": KIMI_LINEAR["linear_attn_config"] | {"use_full_rank_gate": True, "gate_lower_bound": -0.5},
}
MINIMAX_M3 = COMMON | {
    **{"model_type": "minimax_m3_vl_text", "num_key_value_heads": 2, "head_dim": 12, "rope_theta": 500.0},
    **{"rotary_dim": 6, "partial_rotary_factor": 0.5, "moe_layer_freq": [0, 1, 1], "scoring_func": "sigmoid"},
    **{"intermediate_size": 8, "dense_intermediate_size": 20, "shared_intermediate_size": 14, "n_shared_experts": 1},
    **{"num_local_experts": 6, "num_experts_per_tok": 2, "routed_scaling_factor": 1.7},
    "sparse_attention_config": {
        **{"sparse_attention_freq": [0, 0, 1], "sparse_num_index_heads": 2, "sparse_index_dim": 8},
        **{"sparse_topk_blocks": 3, "sparse_block_size": 4, "sparse_local_block": 2},
    },
}
NEMOTRON_H = {name: value for name, value in COMMON.items() if name != "rms_norm_eps"} | {
    **{"model_type": "nemotron_h", "hybrid_override_pattern": "M*-", "layer_norm_epsilon": 1e-4},
    **{"num_key_value_heads": 2, "head_dim": 10, "intermediate_size": 20},
    **{"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 6, "conv_kernel": 3},
}
NEMOTRON_H_MOE = NEMOTRON_H | {
    **{"hybrid_override_pattern": "ME*", "use_conv_bias": False, "moe_latent_size": 10, "n_shared_experts": 1},
    **{"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 3, "topk_group": 2, "norm_topk_prob": True},
    **{"moe_intermediate_size": 8, "moe_shared_expert_intermediate_size": 14, "routed_scaling_factor": 1.7},
}
CONFIGS = {
    "deepseek_v4": DEEPSEEK_V4,
    "gemma4": GEMMA4_MOE,
    "gemma4_dense": GEMMA4,
    "glm5_next": {"model_type": "glm5_next", "text_config": GLM5_NEXT},
    "kimi_k3": {"model_type": "kimi_k3", "text_config": KIMI_K3},
    "kimi_linear": KIMI_LINEAR,
    "minimax_m3": {"model_type": "minimax_m3_vl", "text_config": MINIMAX_M3},
    "nemotron_h": NEMOTRON_H,
    "nemotron_h_moe": NEMOTRON_H_MOE,
    "qwen4": QWEN4,
}
