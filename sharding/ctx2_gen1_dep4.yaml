# The small twin of ctx2_gen1_dep16: all three instances in one process, on 8 devices, which a CPU can simulate.
# The 40 slots suit a model of 32 experts, such as granite-1b. For another, give --num-slots.
layout: dep4
load_balancer:
  num_slots: 40
  layer_updates_per_iter: 1
disaggregation:
  prefill:
    - layout: tep2
    - layout: tep2
