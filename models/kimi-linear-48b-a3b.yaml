hub_id: moonshotai/Kimi-Linear-48B-A3B-Instruct
config:
  model_type: kimi_linear
  vocab_size: 163840
  hidden_size: 2304
  num_hidden_layers: 27
  max_position_embeddings: 1048576
  num_attention_heads: 32
  kv_lora_rank: 512
  linear_attn_config:
    num_heads: 32
    head_dim: 128
    kda_layers: [1, 2, 3, 5, 6, 7, 9, 10, 11, 13, 14, 15, 17, 18, 19, 21, 22, 23, 25, 26]
  intermediate_size: 9216
  moe_intermediate_size: 1024
  num_experts: 256
  num_experts_per_token: 8
