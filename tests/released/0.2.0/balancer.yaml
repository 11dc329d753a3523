num_slots: 10
layer_updates_per_iter: 1
initial_global_assignments:
  0: [6, 7, 3, 4, 2, 6, 7, 1, 0, 5]
  1: [1, 4, 0, 6, 2, 1, 4, 7, 5, 3]
# Planned for ep = 2
