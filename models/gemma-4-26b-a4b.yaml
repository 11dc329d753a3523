hub_id: google/gemma-4-26B-A4B-it
config:
  model_type: gemma4
  text_config:
    vocab_size: 262144
    hidden_size: 2816
    num_hidden_layers: 30
    max_position_embeddings: 262144
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 256
    attention_k_eq_v: true
    enable_moe_block: true
    final_logit_softcapping: 30.0
    hidden_size_per_layer_input: 0
    intermediate_size: 2112
    moe_intermediate_size: 704
    num_experts: 128
    num_global_key_value_heads: 2
    sliding_window: 1024
    top_k_experts: 8
