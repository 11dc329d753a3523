# gpt-oss-120b, with MXFP4 experts, on eight machines of 8 H100s: two experts on each GPU.
layout: dep64
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  max_tokens: 65536
