"""Expert choices with a given skew."""

import os
import zipfile
from pathlib import Path

import numpy as np

from moe_jax import balance
from moe_jax.errors import MoEJaxError, suggest

SKEWS = ("router", "balanced", "power_law", "hot_rank")
MAX_TRACE_BYTES = 2**30
_ROWS_AT_ONCE = 4096


def read_trace(name: str, experts: int, top_k: int) -> np.ndarray:
    """`[tokens, k]` from a file of ids, `[tokens, (layers,) k]`, or `[experts]` counts from a statistics folder.

    From an `.npz` file the first array is taken, and of several layers the middle one.
    """
    if not os.path.exists(path := Path(os.path.expanduser(name))):
        raise MoEJaxError(f"Unknown routing {name!r}, which is not a file either. {suggest(name, SKEWS)}")
    if path.is_dir():
        counts = balance.read_statistics(path).counts.sum(0)
        if counts.shape[1] != experts:
            raise MoEJaxError(f"{path} has counts for {counts.shape[1]} experts, but the layer has {experts}.")
        return counts[len(counts) // 2]
    ids = _first_array(path)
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


def _first_array(path: Path) -> np.ndarray:
    not_a_trace = MoEJaxError(f"{path} is not a .npy or .npz file of expert ids.")
    if not path.is_file():
        raise not_a_trace
    try:
        size = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = archive.infolist()[0].file_size  # Once it is unpacked.
        if size <= MAX_TRACE_BYTES:
            found = np.load(path, mmap_mode="r", allow_pickle=False)
            return np.asarray(found if isinstance(found, np.ndarray) else found[found.files[0]])
    except Exception:  # NumPy passes on whatever its parser, the archive or a decompressor raises.
        raise not_a_trace from None
    raise MoEJaxError(f"{path} holds more than {MAX_TRACE_BYTES:,} bytes of ids. Keep fewer tokens or layers.")


def skewed_ids(skew: str | np.ndarray, tokens: int, experts: int, top_k: int, ep: int) -> np.ndarray:
    """`[tokens, top_k]` expert ids that follow a named skew, a trace or counts.

    `power_law` weighs the `i`th expert of a shuffled order by `i ** -0.8`. `hot_rank` gives the first rank half.
    """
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
    ids = np.empty((tokens, top_k), np.int32)
    for start in range(0, tokens, _ROWS_AT_ONCE):
        rows = ids[start : start + _ROWS_AT_ONCE]
        keys = np.log(weights) + rng.gumbel(size=(len(rows), experts))  # The best k are a draw without replacement.
        rows[:] = np.argpartition(-keys, top_k - 1, 1)[:, :top_k]
    return ids
