"""Models of random sizes in transformers, for the tests that compare with it and for the fixtures."""

import random

import transformers

FAMILIES = ["olmoe", "qwen2_moe", "deepseek_v2", "glm4_moe", "glm4_moe_lite", "minimax_m2", "glm_moe_dsa"]
FAMILIES += ["llama", "qwen2", "qwen3", "qwen3_next", "qwen3_5_moe_text", "qwen3_5_moe", "kimi_k25"]
FAMILIES += ["mixtral", "qwen3_moe", "deepseek_v3", "deepseek_v32", "gpt_oss", "granitemoe"]
# These have more parts that vary, so they are tried at more sizes.
NEWER = ["qwen4_moe_text", "deepseek_v4", "gemma4_text", "glm5_next", "kimi_linear", "nemotron_h", "minimax_m3_vl"]
FAMILIES += [*NEWER, "qwen4_moe", "qwen4_exp", "gemma4", "minimax_m3_vl_text"]
MULTIMODAL = ("qwen3_5_moe", "kimi_k25", "qwen4_moe", "qwen4_exp", "gemma4", "glm5_next", "minimax_m3_vl")
EAGER = {"dtype": "float32", "experts_implementation": "eager"}  # Its grouped matmul takes only some widths.
IMAGE_TOKEN = 3


def random_fields(kind, seed):
    """A family ignores the fields that are not its own."""
    pick = random.Random(f"{kind}{seed}").choice
    heads, head_dim, key_heads = pick([2, 4, 6]), pick([8, 16, 24]), pick([1, 2, 3])
    fields = {
        **{"vocab_size": pick([97, 150]), "hidden_size": heads * head_dim, "num_hidden_layers": 3},
        **{"num_attention_heads": heads, "num_key_value_heads": pick([1, 2]), "intermediate_size": pick([20, 36])},
        **{"max_position_embeddings": 300, "rms_norm_eps": 1e-4, "rope_theta": 321.0, "num_experts_per_tok": 3},
        **{"tie_word_embeddings": pick([False, True]), "attention_bias": pick([False, True])},
        **{"moe_intermediate_size": pick([6, 10]), "shared_expert_intermediate_size": 14, "n_shared_experts": 2},
        **{"norm_topk_prob": pick([False, True]), "routed_scaling_factor": 1.7, "first_k_dense_replace": 1},
        **{"n_group": 3, "topk_group": 2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None},
    }
    latent = {"q_lora_rank": pick([None, 12]), "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
    latent |= {"v_head_dim": 5, "num_key_value_heads": heads, "n_routed_experts": 12}
    indexed = latent | {"q_lora_rank": 12, "index_topk": 9, "index_n_heads": 24, "index_head_dim": 8}
    windows = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
    hybrid = {"linear_num_key_heads": key_heads, "linear_num_value_heads": key_heads * pick([2, 4]), "head_dim": 16}
    hybrid |= {"linear_key_head_dim": pick([6, 20]), "linear_value_head_dim": pick([5, 12]), "num_experts": 10}
    hybrid |= {"linear_conv_kernel_dim": pick([2, 3, 5]), "partial_rotary_factor": 0.5, "full_attention_interval": 2}
    own = {
        "olmoe": {"num_experts": 10, "clip_qkv": pick([None, 1.0])},
        "qwen2_moe": windows | {"num_experts": 10, "qkv_bias": pick([False, True]), "mlp_only_layers": [1]},
        "deepseek_v2": latent | {"topk_method": ["greedy", "group_limited_greedy"][seed % 2], "norm_topk_prob": False},
        "glm4_moe": {"n_routed_experts": 12, "head_dim": 12, "use_qk_norm": pick([False, True])},
        "glm4_moe_lite": latent | {"rope_interleave": pick([False, True])},
        "minimax_m2": {"num_local_experts": 10, "head_dim": 12, "rotary_dim": 6},
        "glm_moe_dsa": indexed | {"index_topk_pattern": ["FSF", "FSS"][seed % 2]},
        "llama": {"head_dim": 10},
        "qwen2": windows,
        "qwen3": windows | {"head_dim": 10},
        "qwen3_moe": {"num_experts": 10},
        "deepseek_v32": indexed,
        "deepseek_v3": latent,
        "kimi_k25": latent | {"q_lora_rank": 12},  # With none, transformers saves q_proj as if it were the tower's.
        "qwen3_next": hybrid,
        **dict.fromkeys(["qwen3_5_moe_text", "qwen3_5_moe"], hybrid | {"norm_topk_prob": True}),
        **{name: {"num_local_experts": 10} for name in ("mixtral", "gpt_oss", "granitemoe")},
    }
    text = fields | (own.get(kind) or newer_fields(kind, pick, hybrid, latent))
    if kind not in MULTIMODAL:
        return text
    tower = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 2}
    tower |= {"patch_size": 3, "pos_emb_height": 3, "pos_emb_width": 3}
    if kind not in own:
        tower |= {"depth": 1, "num_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
        tower |= {
            "out_hidden_size": text["hidden_size"],
            "projection_intermediate_size": 8,
            "num_position_embeddings": 4,
        }
    outer = {"vision_config": tower, "projection_hidden_size": 16, "image_token_id": IMAGE_TOKEN}
    outer |= {"projector_hidden_size": 8} if kind == "minimax_m3_vl" else {}
    return outer | {"text_config": text, "tie_word_embeddings": fields["tie_word_embeddings"]}


def newer_fields(kind, pick, hybrid, latent):
    """A prompt of 70 tokens crosses every window, pool and budget.

    An indexer has many heads. With few, ReLU makes many scores exactly zero, and torch breaks ties its own way.
    """
    pool, streams = pick([2, 3, 4]), {"hc_mult": pick([2, 3, 4]), "hc_sinkhorn_iters": pick([2, 20])}
    indexer = {"index_n_heads": 24, "index_head_dim": 8}
    kda = {"linear_num_heads": pick([2, 4]), "linear_head_dim": pick([6, 16]), "linear_conv_kernel_dim": pick([2, 4])}
    match kind:
        case "qwen4_moe_text" | "qwen4_moe" | "qwen4_exp":
            return hybrid | {
                **{"hc_count": streams["hc_mult"], "hc_lowrank": 7, "output_gate_type": pick([None, "sigmoid"])},
                **{"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": pick([8, 12])},
                **{
                    "indexer_compress_ratio": pool,
                    "indexer_budget": pool * pick([2, 5]),
                    "ple_layer_ids": pick([[1], [1, 3]]),
                },
                **{"ngram_size": pick([2, 3]), "heads_per_ngram": 2, "ple_embed_dim": 12, "ngram_vocab_size_base": 50},
                **{
                    "make_ngram_vocab_size_divisible_by": 8,
                    "split_ngram_parts": 4,
                    "ple_conv_kernel_size": pick([2, 4]),
                },
                "eos_token_id": 7,  # The prompts have it, and no n-gram reaches past it.
            }
        case "deepseek_v4":
            rates = {"compressed_sparse_attention": pool, "heavily_compressed_attention": pick([6, 12])}
            return (
                streams
                | indexer
                | {
                    **{
                        "head_dim": 16,
                        "partial_rotary_factor": pick([0.25, 0.5]),
                        "num_key_value_heads": 1,
                        "q_lora_rank": 12,
                    },
                    **{"o_groups": 2, "o_lora_rank": 5, "sliding_window": pick([5, 16]), "index_topk": pick([3, 6])},
                    **{
                        "layer_types": ["sliding_attention", *rates],
                        "compress_rates": rates,
                        "compress_rope_theta": 999.0,
                    },
                    **{"mlp_layer_types": ["hash_moe", "moe", "moe"], "n_routed_experts": 12, "n_shared_experts": 1},
                    **{"swiglu_limit": 1.5, "norm_topk_prob": True, "attention_bias": False},
                }
            )
        case "gemma4_text" | "gemma4":
            return {
                **{"head_dim": 8, "global_head_dim": pick([16, 24]), "num_global_key_value_heads": 1},
                **{"attention_k_eq_v": pick([False, True]), "sliding_window": pick([5, 16])},
                **{
                    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
                    "hidden_size_per_layer_input": 0,
                    "pad_token_id": 0,
                },
                **{"enable_moe_block": True, "num_experts": 10, "top_k_experts": 3},
                "final_logit_softcapping": pick([None, 3.0]),
            }
        case "glm5_next":
            kinds = pick(
                [
                    ["linear_attention", "full_attention", "linear_attention"],
                    ["linear_attention", *["full_attention"] * 2],
                ]
            )
            return (
                latent
                | streams
                | indexer
                | kda
                | {
                    **{
                        "q_lora_rank": 12,
                        "qk_rope_head_dim": 0,
                        "index_kpool": pool,
                        "index_topk": pool * pick([2, 5]),
                    },
                    **{"layer_types": kinds, "indexer_types": ["full", "full", pick(["full", "shared"])]},
                    **{"mlp_layer_types": ["dense", "sparse", "sparse"], "swiglu_limit": 1.5},
                    "linear_lower_bound": pick([-5.0, -0.5]),
                }
            )
        case "kimi_linear":
            kinds = ["linear_attention", "full_attention", "linear_attention"]
            return (
                latent
                | kda
                | {"layer_types": kinds, "num_local_experts": 12, "mlp_layer_types": ["dense", "sparse", "sparse"]}
            )
        case "nemotron_h":
            return {
                **{"hybrid_override_pattern": pick(["ME*E", "M-*EM"]), "head_dim": 10, "layer_norm_epsilon": 1e-4},
                **{"mamba_num_heads": pick([4, 8]), "mamba_head_dim": pick([5, 12]), "n_groups": pick([1, 2, 4])},
                **{"ssm_state_size": pick([6, 16]), "conv_kernel": pick([2, 4]), "chunk_size": 16},
                **{"use_conv_bias": pick([False, True]), "n_routed_experts": 12, "moe_latent_size": pick([None, 10])},
                "moe_shared_expert_intermediate_size": 14,
            }
        case "minimax_m3_vl" | "minimax_m3_vl_text":
            return {
                **{
                    "head_dim": 12,
                    "rotary_dim": 6,
                    "partial_rotary_factor": 0.5,
                    "num_local_experts": 10,
                    "swiglu_limit": 1.5,
                },
                **{"num_key_value_heads": (kv_heads := pick([1, 2])), "index_n_heads": kv_heads, "index_head_dim": 8},
                **{"index_block_size": pick([3, 8]), "index_topk_blocks": pick([2, 4]), "index_local_blocks": 1},
                **{
                    "layer_types": ["full_attention", *["minimax_m3_sparse"] * 2],
                    "mlp_layer_types": ["dense", "sparse", "sparse"],
                },
                **{"dense_intermediate_size": 20, "shared_intermediate_size": 14},
            }


def auto_class(kind):
    return transformers.AutoModelForImageTextToText if kind in MULTIMODAL else transformers.AutoModelForCausalLM


def random_model(torch, kind, seed, fields=None):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **fields or random_fields(kind, seed))
    model = auto_class(kind).from_config(config, **EAGER).eval()
    for name, value in model.state_dict().items():
        if "A_log" in name:
            value.uniform_(-5, 2)
        elif "tid2eid" in name:
            value.copy_(torch.rand(len(value), config.n_routed_experts).argsort()[:, : value.shape[1]])
        elif "scalar" in name or name.endswith(("router.scale", "expert_scale")):
            value.normal_(1, 0.2)
        elif value.is_floating_point():
            value.normal_(float("norm" in name), 0.2 if value.ndim == 1 else value[0].numel() ** -0.5)
    return model
