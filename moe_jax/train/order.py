"""The order in which a run takes its rows: an endless stream of epochs, each shuffled anew.

The row at any position is computed from the seed alone. So no table is kept, every host finds the same row, and a run
resumes from one number.
"""

import hashlib

_ROUNDS = 8


def shuffled_row(place: int, size: int, seed: int) -> int:
    """Which of `size` rows comes at this place in the stream."""
    epoch, row = divmod(place, size)
    half_bits = max(3, -(-(size - 1).bit_length() // 2))  # With fewer, some orders would be likelier than others.
    # Cycle walking: the permutation covers more numbers than there are rows, so repeat it until it gives a row.
    while (row := _permuted(row, half_bits, f"{seed} {epoch}")) >= size:
        pass
    return row


def _permuted(number: int, half_bits: int, key: str) -> int:
    """A keyed permutation of the numbers of `2 * half_bits` bits, by a Feistel network."""
    left, right = divmod(number, 2**half_bits)
    for index in range(_ROUNDS):
        noise = int.from_bytes(hashlib.blake2b(f"{key} {index} {right}".encode(), digest_size=8).digest())
        left, right = right, left ^ (noise % 2**half_bits)
    return left * 2**half_bits + right
