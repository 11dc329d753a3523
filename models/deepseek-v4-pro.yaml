hub_id: deepseek-ai/DeepSeek-V4-Pro
config:
  model_type: deepseek_v4
  vocab_size: 129280
  hidden_size: 7168
  num_hidden_layers: 61
  max_position_embeddings: 1048576
  num_attention_heads: 128
  num_key_value_heads: 1
  head_dim: 512
  hc_mult: 4
  index_topk: 1024
  moe_intermediate_size: 3072
  n_routed_experts: 384
  num_experts_per_tok: 6
  o_groups: 16
  q_lora_rank: 1536
  rope_scaling:
    factor: 16
    original_max_position_embeddings: 65536
    type: yarn
  routed_scaling_factor: 2.5
  sliding_window: 128
  compress_ratios: [
    128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
    4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
    128, 4, 128, 4, 128, 4, 128, 4, 0
  ]
  expert_dtype: fp4
  quantization_config:
    quant_method: fp8
    weight_block_size: [128, 128]
