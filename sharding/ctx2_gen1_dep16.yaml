# Kimi-K2.5 as three jobs of 16 H100s: two prefill instances, and a decode instance that balances its experts online.
# Start each prefill instance with `python -m moe_jax.prefill --instance N`, and give `generate` their addresses.
layout: dep16
max_batch_size: 32
max_num_tokens: 512
kv_cache:
  max_tokens: 131072
load_balancer:
  num_slots: 416
  layer_updates_per_iter: 1
disaggregation:
  timeout_seconds: 900 # The three jobs may start minutes apart.
  prefill:
    - &prefill
      layout: dep16
      max_batch_size: 8
      max_num_tokens: 2048
      kv_cache:
        max_tokens: 131072
    - *prefill
