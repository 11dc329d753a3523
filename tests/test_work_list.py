"""The list by which decode attention shares its keys among programs."""

import jax
import numpy as np
import pytest

from moe_jax.kernels.paged_attention.work import Blocks, share_out

BLOCKS, KEYS, LEAST = 40, 16, 64


@pytest.mark.parametrize("pieces", [1, 7, 132])
def test_every_key_is_in_one_piece_and_no_piece_is_much_over_the_mean(pieces):
    rng, index = np.random.default_rng(0), np.arange(BLOCKS, dtype=np.int32)
    make = jax.jit(share_out, static_argnums=(1, 2, 3))
    for longest in [1, 2, 17, 100, 3000, 100_000] * 5:
        start = rng.integers(50, size=BLOCKS, dtype=np.int32)
        end = start + np.int32(longest * rng.random(BLOCKS) ** 4) - 1  # Some have no keys, or end before they start.
        length = np.int32(rng.random(BLOCKS) < 0.8)
        work = jax.device_get(make(Blocks(index, index, index, length, start, end), pieces, KEYS, LEAST))

        segments, count = work.segments, work.by_block[-1]
        assert (work.by_piece[0], work.by_piece[-1]) == (0, count)
        assert (segments.end > segments.start)[:count].all()
        for block in index:
            own = range(*work.by_block[block : block + 2])
            assert all(segments.first_token[i] == block for i in own)
            read = [key for i in own for key in range(segments.start[i], segments.end[i])]
            assert read == list(range(start[block], end[block])) * length[block]

        steps = -((segments.start - segments.end) // KEYS)[:count]
        unsplit = -((start - end) // KEYS)[(length > 0) & (end > start)]
        assert steps.sum() == unsplit.sum()
        most = max(part.sum() for part in np.split(steps, work.by_piece[1:-1]))
        assert most <= max(LEAST // KEYS, (unsplit.sum() + len(unsplit)) / pieces) + 1
