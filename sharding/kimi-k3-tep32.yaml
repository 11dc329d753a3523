# Kimi-K3, with MXFP4 experts, on four machines of 8 H100s.
# Its other weights take 112 GB, so they are split too.
layout: tep32
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  max_tokens: 65536
