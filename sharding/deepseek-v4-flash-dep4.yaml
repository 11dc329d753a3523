# DeepSeek-V4-Flash, with MXFP4 experts, on 4 H100s.
layout: dep4
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  max_tokens: 65536
