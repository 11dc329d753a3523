hub_id: Qwen/Qwen3-30B-A3B
config:
  model_type: qwen3_moe
  vocab_size: 151936
  hidden_size: 2048
  num_hidden_layers: 48
  max_position_embeddings: 40960
  rms_norm_eps: 1.0e-06
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  rope_theta: 1000000.0
  intermediate_size: 6144
  moe_intermediate_size: 768
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: true
