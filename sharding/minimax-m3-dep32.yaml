# MiniMax-M3, in bfloat16, on four machines of 8 H100s.
layout: dep32
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  max_tokens: 65536
