hub_id: zai-org/GLM-5.3-Flash
config:
  model_type: glm5_next
  text_config:
    vocab_size: 154880
    hidden_size: 4096
    num_hidden_layers: 45
    max_position_embeddings: 1048576
    num_attention_heads: 64
    hc_mult: 4
    index_kpool: 4
    index_topk: 2048
    intermediate_size: 12288
    kv_lora_rank: 512
    moe_intermediate_size: 2048
    n_routed_experts: 288
    num_experts_per_tok: 8
    q_lora_rank: 1536
  quantization_config:
    quant_method: fp8
    weight_block_size: [128, 128]
    modules_to_not_convert: [q_proj, k_proj, v_proj, o_proj, kv_b_proj, indexer]
