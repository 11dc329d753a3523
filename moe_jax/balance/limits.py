"""The largest placements that are planned or read. They are far above any deployment, and keep planning quick."""

from moe_jax.errors import MoEJaxError, check_count

MAX_RANKS = 1024
MAX_SLOTS = 4096
MAX_LAYER_ID = 1023  # Above any model's last layer, with its draft layers.


def check_at_most(name: str, value: int, limit: int, minimum: int = 1) -> None:
    check_count(name, value, minimum)
    if value > limit:
        raise MoEJaxError(f"{name} must be at most {limit:,}, not {value}.")
