"""Going from one placement to another a few slots at a time."""

import numpy as np


def step_towards(start: np.ndarray, target: np.ndarray, ep: int, max_moves: int) -> np.ndarray:
    """A layer's slots, with at most `max_moves` of them changed on the way to `target`. Every expert keeps a slot.

    With `max_moves` of 2 or more it always gets nearer. The changes are spread over the ranks, to arrive together.
    """
    row, rank = start, np.arange(len(start)) // (len(start) // ep)
    while (wrong := np.flatnonzero(row != target)).size:
        changed, new = row != start, row.copy()
        copies = np.bincount(row + 1)[row + 1]
        if (spare := wrong[(row[wrong] < 0) | (copies[wrong] > 1)]).size:
            slot = spare[np.bincount(rank[changed], minlength=ep)[rank[spare]].argmin()]
            new[slot] = target[slot]
        else:
            # Only cycles of unreplicated experts are left. A swap puts one right, and parks the other in its place.
            # Carrying on from a parked expert changes one more slot, and not two.
            slot = wrong[changed[wrong].argmax()]
            source = wrong[(row[wrong] == target[slot]).argmax()]
            new[slot], new[source] = row[source], row[slot]
        if (new != start).sum() > max_moves:
            break
        row = new
    return row
