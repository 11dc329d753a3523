"""The largest placements that are planned or read. They are far above any deployment, and keep planning quick."""

MAX_RANKS = 1024
MAX_SLOTS = 4096
MAX_LAYER_ID = 1023  # Above any model's last layer, with its draft layers.
