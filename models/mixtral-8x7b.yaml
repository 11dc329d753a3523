hub_id: mistralai/Mixtral-8x7B-v0.1
config:
  model_type: mixtral
  vocab_size: 32000
  hidden_size: 4096
  num_hidden_layers: 32
  max_position_embeddings: 32768
  rms_norm_eps: 1.0e-05
  num_attention_heads: 32
  num_key_value_heads: 8
  rope_theta: 1000000.0
  intermediate_size: 14336
  num_local_experts: 8
  num_experts_per_tok: 2
