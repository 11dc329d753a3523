# One machine of 8 GPUs that share each request's attention heads. For a few requests at low latency.
layout: tep8
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  max_tokens: 65536
