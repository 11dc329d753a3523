# Gemma 4 26B-A4B, in bfloat16, on one H100.
layout: single
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  max_tokens: 32768
