# Qwen3.8-Flash-Next, in bfloat16, on 8 H100s. Its n-gram table stays in its files.
layout: dep8
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  max_tokens: 65536
