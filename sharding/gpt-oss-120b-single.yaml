# gpt-oss-120b, with MXFP4 experts, on one H100.
layout: single
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  max_tokens: 65536
