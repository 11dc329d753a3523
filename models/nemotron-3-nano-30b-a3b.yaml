hub_id: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
config:
  model_type: nemotron_h
  vocab_size: 131072
  hidden_size: 2688
  num_hidden_layers: 52
  max_position_embeddings: 262144
  num_attention_heads: 32
  num_key_value_heads: 2
  head_dim: 128
  hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
  intermediate_size: 1856
  mamba_num_heads: 64
  moe_intermediate_size: 1856
  moe_shared_expert_intermediate_size: 3712
  n_routed_experts: 128
  num_experts_per_tok: 6
  routed_scaling_factor: 2.5
