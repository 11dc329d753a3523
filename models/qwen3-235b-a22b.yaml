hub_id: Qwen/Qwen3-235B-A22B-FP8
config:
  model_type: qwen3_moe
  vocab_size: 151936
  hidden_size: 4096
  num_hidden_layers: 94
  max_position_embeddings: 40960
  rms_norm_eps: 1.0e-06
  num_attention_heads: 64
  num_key_value_heads: 4
  head_dim: 128
  rope_theta: 1000000.0
  intermediate_size: 12288
  moe_intermediate_size: 1536
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: true
  quantization_config:
    quant_method: fp8
    weight_block_size: [128, 128]
