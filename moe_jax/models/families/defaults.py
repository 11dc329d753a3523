"""What a key that is missing from `config.json` means: the defaults of transformers' config classes.

They are copied here because importing those classes would slow every start. A test compares the two. Switches that
are off by default are left out.
"""

from typing import Any

LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-06,
    "num_attention_heads": 32,
    "rope_theta": 10000,
    "intermediate_size": 11008,
}

MIXTRAL: dict[str, Any] = LLAMA | {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "rope_theta": 1_000_000,
    "intermediate_size": 14336,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}

QWEN2: dict[str, Any] = LLAMA | {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "intermediate_size": 22016,
}

QWEN3: dict[str, Any] = QWEN2 | {"head_dim": 128}

QWEN3_MOE: dict[str, Any] = QWEN2 | {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "intermediate_size": 6144,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}

QWEN2_MOE: dict[str, Any] = QWEN3_MOE | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "qkv_bias": True,
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}

QWEN3_NEXT: dict[str, Any] = QWEN3_MOE | {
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

QWEN3_5: dict[str, Any] = QWEN3_NEXT | {
    "vocab_size": 248320,
    "num_hidden_layers": 40,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}

OLMOE: dict[str, Any] = {
    "vocab_size": 50304,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-05,
    "num_attention_heads": 16,
    "rope_theta": 10000,
    "intermediate_size": 2048,
    "num_experts": 64,
    "num_experts_per_tok": 8,
}

MINIMAX: dict[str, Any] = {
    "vocab_size": 200064,
    "hidden_size": 3072,
    "num_hidden_layers": 62,
    "max_position_embeddings": 196608,
    "rms_norm_eps": 1e-06,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 5000000,
    "intermediate_size": 1536,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}

GRANITE: dict[str, Any] = LLAMA | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "attention_multiplier": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}

GPT_OSS: dict[str, Any] = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "num_hidden_layers": 36,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150_000,
    "intermediate_size": 2880,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}

DEEPSEEK_V2: dict[str, Any] = LLAMA | {
    "vocab_size": 102400,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 1407,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "topk_method": "greedy",
    "routed_scaling_factor": 1,
}

DEEPSEEK_V3: dict[str, Any] = DEEPSEEK_V2 | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "max_position_embeddings": 4096,
    "num_attention_heads": 128,
    "topk_method": "noaux_tc",
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

DEEPSEEK_V32: dict[str, Any] = DEEPSEEK_V3 | {
    "max_position_embeddings": 163840,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}

GLM4: dict[str, Any] = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "num_hidden_layers": 46,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-05,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "rope_theta": 10000,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
}

GLM4_LITE: dict[str, Any] = DEEPSEEK_V3 | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "num_hidden_layers": 47,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-05,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 1,
}

GLM5: dict[str, Any] = DEEPSEEK_V32 | {
    "vocab_size": 154880,
    "hidden_size": 6144,
    "num_hidden_layers": 78,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "intermediate_size": 12288,
    "n_group": 1,
    "topk_group": 1,
}
