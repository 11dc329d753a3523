hub_id: moonshotai/Kimi-K3
config:
  model_type: kimi_k3
  text_config:
    vocab_size: 163840
    hidden_size: 7168
    num_hidden_layers: 93
    max_position_embeddings: 1048576
    num_attention_heads: 96
    activation_situ_beta: 4.0
    activation_situ_linear_beta: 25.0
    attn_res_block_size: 12
    hidden_act: situ
    intermediate_size: 33792
    kv_lora_rank: 512
    latent_moe_use_norm: true
    linear_attn_config:
      gate_lower_bound: -5.0
      head_dim: 128
      kda_layers: [
        1, 2, 3, 5, 6, 7, 9, 10, 11, 13, 14, 15, 17, 18, 19, 21, 22, 23, 25, 26, 27, 29, 30, 31, 33, 34, 35,
        37, 38, 39, 41, 42, 43, 45, 46, 47, 49, 50, 51, 53, 54, 55, 57, 58, 59, 61, 62, 63, 65, 66, 67, 69,
        70, 71, 73, 74, 75, 77, 78, 79, 81, 82, 83, 85, 86, 87, 89, 90, 91
      ]
      num_heads: 96
      use_full_rank_gate: true
    mla_use_output_gate: true
    moe_intermediate_size: 3072
    num_experts: 896
    num_experts_per_token: 16
    num_shared_experts: 2
    q_lora_rank: 1536
    routed_expert_hidden_size: 3584
    routed_scaling_factor: 1.0
  quantization_config:
    quant_method: compressed-tensors
    config_groups:
      group_0:
        targets: [re:.*\.experts\.]
        weights:
          type: float
          num_bits: 4
          group_size: 32
