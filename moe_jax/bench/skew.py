"""Expert choices with a given skew."""

import zipfile
from pathlib import Path

import numpy as np

from moe_jax import balance
from moe_jax.errors import MoEJaxError, suggest

SKEWS = ("router", "balanced", "power_law", "hot_rank")


def read_trace(name: str, experts: int, top_k: int) -> np.ndarray:
    """`[tokens, k]` from a file of ids, `[tokens, (layers,) k]`, or `[experts]` counts from a statistics folder.

    Of several arrays it takes the first, and of several layers the middle one.
    """
    if not (path := Path(name).expanduser()).exists():
        raise MoEJaxError(f"Unknown routing {name!r}, which is not a file either. {suggest(name, SKEWS)}")
    if path.is_dir():
        counts = balance.read_statistics(path).counts.sum(0)
        if counts.shape[1] != experts:
            raise MoEJaxError(f"{path} has counts for {counts.shape[1]} experts, but the layer has {experts}.")
        return counts[len(counts) // 2]
    try:
        ids = np.load(path, allow_pickle=False)
        ids = ids if isinstance(ids, np.ndarray) else ids[ids.files[0]]
    except (OSError, ValueError, IndexError, EOFError, zipfile.BadZipFile):
        raise MoEJaxError(f"{path} is not a .npy or .npz file of expert ids.") from None
    ids = ids[:, ids.shape[1] // 2] if ids.ndim == 3 and ids.size else ids
    if (
        ids.shape[1:] != (top_k,)
        or not ids.size
        or ids.dtype.kind not in "iu"
        or not 0 <= ids.min() <= ids.max() < experts
    ):
        raise MoEJaxError(
            f"{path} must hold integers below {experts}, of shape [tokens, {top_k}] or [tokens, layers, {top_k}]."
        )
    if (np.diff(np.sort(ids, 1), axis=1) == 0).any():
        raise MoEJaxError(f"{path} has a token that names one expert twice.")
    return ids


def skewed_ids(skew: str | np.ndarray, tokens: int, experts: int, top_k: int, ep: int) -> np.ndarray:
    """`power_law` weighs the `i`th expert of a shuffled order by `i ** -0.8`. `hot_rank` gives the first rank half."""
    rng = np.random.default_rng(0)
    if isinstance(skew, np.ndarray):
        if skew.ndim == 2:
            return np.resize(skew, (tokens, top_k)).astype(np.int32)
        weights = skew + 1e-9
    elif skew == "balanced":
        by_rank = np.argsort(
            np.arange(experts) % -(-experts // ep), kind="stable"
        )  # Neighbours are on different ranks.
        return np.resize(by_rank, (tokens, top_k)).astype(np.int32)
    elif skew == "power_law":
        weights = rng.permutation(np.arange(1, experts + 1) ** -0.8)
    else:
        weights = np.where(np.arange(experts) < experts / ep, max(1, ep - 1), 1)
    keys = np.log(weights) + rng.gumbel(size=(tokens, experts))  # The best k are a draw without replacement.
    return np.argpartition(-keys, top_k - 1, 1)[:, :top_k].astype(np.int32)
