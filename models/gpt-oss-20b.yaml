hub_id: openai/gpt-oss-20b
config:
  model_type: gpt_oss
  vocab_size: 201088
  hidden_size: 2880
  num_hidden_layers: 24
  max_position_embeddings: 131072
  rms_norm_eps: 1.0e-05
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  attention_bias: true
  sliding_window: 128
  rope_theta: 150000
  rope_scaling:
    beta_fast: 32.0
    beta_slow: 1.0
    factor: 32.0
    original_max_position_embeddings: 4096
    rope_type: yarn
    truncate: false
  intermediate_size: 2880
  num_local_experts: 32
  num_experts_per_tok: 4
  quantization_config:
    quant_method: mxfp4
