"""What the loads of a kernel's inner loop cost, by the addresses that its PTX computes for each thread.

The PTX is run once from top to bottom for a warpgroup's 128 threads, without taking its branches. That gives the
addresses of a loop's first turn. A value that is the same in all threads, but is not known, counts as 0: it moves all
of a load's addresses alike.
"""

import collections
import operator
import re
from typing import NamedTuple

import numpy as np

THREAD = np.arange(128)
_BANKS, _LINE = 32, 128
_ARITHMETIC = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "cvta": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": np.minimum,
    "max": np.maximum,
    "bfe": lambda a, start, count: a >> start & (1 << count) - 1,
    "shfl": lambda a, lane, *_: a[THREAD // 32 * 32 + lane],  # Mosaic uses only the indexed kind, to read lane 0.
}
_VARIES = None  # Between threads, in a way that is not followed.


class Load(NamedTuple):
    """`addresses` has each thread's, and `size` is the bytes that each reads."""

    shared: bool
    size: int
    addresses: np.ndarray

    @property
    def ways(self):
        """For the worst warp: the most words that it needs from one bank, or the lines of global memory."""
        worst = 0
        for warp in self.addresses.reshape(-1, 32):
            words = {(address + i) // 4 for address in warp.tolist() for i in range(self.size)}
            in_banks = collections.Counter(word % _BANKS for word in words)
            worst = max(worst, max(in_banks.values()) if self.shared else len({4 * word // _LINE for word in words}))
        return worst


def inner_loop_loads(ptx):
    """The loads of the shortest loop that holds a wgmma."""
    code = re.sub(r"//.*", "", ptx[ptx.index(".entry") :])
    loops = ((code.find(f"{jump[1]}:"), jump.end()) for jump in re.finditer(r"bra(?:\.uni)?\s+(\$\w+);", code))
    start, end = min((loop for loop in loops if "wgmma.mma_async" in code[slice(*loop)]), key=lambda x: x[1] - x[0])
    registers, loads = {"%tid.x": THREAD, "%laneid": THREAD % 32}, []

    def value(operand):
        if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)", operand):
            return np.full(128, int(operand, 0))
        return registers.get(operand, 0 * THREAD)

    for found in re.finditer(r"([a-z][\w.:]*)\s+(\{[^}]*\}|%[\w|%]+),\s*([^;]*);", code[:end]):
        name, targets, operands = found[1], re.findall(r"%\w+", found[2]), re.findall(r"[-%\w.$]+", found[3])
        kind, sources = name.split(".")[0], [value(operand) for operand in operands]
        is_known = all(source is not _VARIES for source in sources)
        if kind == "ld" and found.start() > start and ".param" not in name:
            assert is_known, found[0]
            size = int(re.search(r"(\d+)$", name)[1]) // 8 * len(targets)
            loads.append(Load(".shared" in name, size, sum(sources)))
        if is_known and kind in _ARITHMETIC and "{" not in found[0] and not re.search(r"\.(hi|b?f\d+)", name):
            result = _ARITHMETIC[kind](*sources)
        else:
            result = 0 * THREAD if is_known and all(np.ptp(source) == 0 for source in sources) else _VARIES
        registers.update(dict.fromkeys(targets, result))
    return loads
