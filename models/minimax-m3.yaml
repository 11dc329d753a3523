hub_id: MiniMaxAI/MiniMax-M3
config:
  model_type: minimax_m3_vl
  text_config:
    vocab_size: 200064
    hidden_size: 6144
    num_hidden_layers: 60
    max_position_embeddings: 1048576
    num_attention_heads: 64
    num_key_value_heads: 4
    head_dim: 128
    intermediate_size: 3072
    partial_rotary_factor: 0.5
    num_local_experts: 128
    num_experts_per_tok: 4
    moe_layer_freq: [
      0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
      1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1
    ]
    sparse_attention_config:
      sparse_topk_blocks: 16
      sparse_block_size: 128
      sparse_attention_freq: [
        0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
        1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1
      ]
