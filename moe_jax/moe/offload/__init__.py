"""Running MoE layers whose experts do not all fit on their devices, through a cache of the most used ones.

`directory.py` decides which expert each slot holds, `tiers.py` brings an expert to its slot, `disk.py` reads it from a
file, and `layer.py` runs a layer's experts in as many waves as that takes.
"""

from moe_jax.moe.offload.layer import ExpertCache, OffloadedMoE, OffloadPlan

__all__ = ["ExpertCache", "OffloadPlan", "OffloadedMoE"]
