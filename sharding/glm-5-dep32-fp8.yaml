# glm-5-dep32 with FP8 activations and an FP8 cache, which holds twice the tokens in the same memory.
layout: dep32
activations: fp8
max_batch_size: 32
max_num_tokens: 2048
kv_cache:
  dtype: fp8
  max_tokens: 131072
