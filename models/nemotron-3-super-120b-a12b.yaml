hub_id: nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16
config:
  model_type: nemotron_h
  vocab_size: 131072
  hidden_size: 4096
  num_hidden_layers: 88
  max_position_embeddings: 262144
  num_attention_heads: 32
  num_key_value_heads: 2
  head_dim: 128
  hybrid_override_pattern: MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME
  intermediate_size: 2688
  moe_intermediate_size: 2688
  moe_latent_size: 1024
  moe_shared_expert_intermediate_size: 5376
  n_routed_experts: 512
  num_experts_per_tok: 22
  routed_scaling_factor: 5.0
