hub_id: zai-org/GLM-5-FP8
config:
  model_type: glm_moe_dsa
  vocab_size: 154880
  hidden_size: 6144
  num_hidden_layers: 78
  max_position_embeddings: 202752
  rms_norm_eps: 1.0e-05
  num_attention_heads: 64
  q_lora_rank: 2048
  kv_lora_rank: 512
  qk_nope_head_dim: 192
  qk_rope_head_dim: 64
  v_head_dim: 256
  index_n_heads: 32
  index_head_dim: 128
  index_topk: 2048
  rope_parameters:
    rope_theta: 1000000
    rope_type: default
  first_k_dense_replace: 3
  intermediate_size: 12288
  moe_intermediate_size: 2048
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  n_group: 1
  topk_group: 1
  norm_topk_prob: true
  routed_scaling_factor: 2.5
  quantization_config:
    quant_method: fp8
    weight_block_size: [128, 128]
