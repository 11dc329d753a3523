hub_id: deepseek-ai/DeepSeek-V4-Flash
config:
  model_type: deepseek_v4
  vocab_size: 129280
  hidden_size: 4096
  num_hidden_layers: 43
  max_position_embeddings: 1048576
  num_attention_heads: 64
  num_key_value_heads: 1
  head_dim: 512
  hc_mult: 4
  index_topk: 512
  moe_intermediate_size: 2048
  n_routed_experts: 256
  num_experts_per_tok: 6
  q_lora_rank: 1024
  rope_scaling:
    factor: 16
    original_max_position_embeddings: 65536
    type: yarn
  sliding_window: 128
  compress_ratios: [
    0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
    128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0
  ]
  expert_dtype: fp4
  quantization_config:
    quant_method: fp8
    weight_block_size: [128, 128]
