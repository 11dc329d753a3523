"""Made-up routing that is shaped like the real thing."""

import numpy as np

from moe_jax.errors import check_choice

KINDS = ("random", "balanced")


def dummy_ids(tokens: int, top_k: int, slots: int, local: range, kind: str = "random") -> np.ndarray:
    """Slot ids that a rank might receive: `top_k` distinct ones in each row, as many as possible of them `local`."""
    check_choice("routing", kind, KINDS)
    rng, inside = np.random.default_rng(0), min(top_k, len(local))

    def pick(options: np.ndarray, count: int) -> np.ndarray:
        if kind == "random":
            return options[rng.random((tokens, len(options))).argsort(1)[:, :count]]
        return options[np.arange(tokens * count).reshape(tokens, count) % max(1, len(options))]

    others = np.setdiff1d(np.arange(slots), local)
    return np.concatenate([pick(np.array(local), inside), pick(others, top_k - inside)], 1).astype(np.int32)
