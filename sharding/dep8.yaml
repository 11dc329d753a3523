# One machine of 8 GPUs, each with its own requests and an eighth of the experts. Suits any model that fits.
layout: dep8
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  max_tokens: 65536
