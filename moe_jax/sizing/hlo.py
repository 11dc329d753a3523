"""Parsing a compiled program's HLO text: its instructions, in the order in which they run."""

import math
import re
from typing import NamedTuple

import numpy as np

_HEADING = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(,.*|$)")


class Instruction(NamedTuple):
    """One line of HLO text."""

    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str | None:
        """What the pattern's one group matches in the attributes, or None."""
        return match[1] if (match := re.search(pattern, self.attributes)) else None

    @property
    def scope(self) -> str:
        """The path of `jax.named_scope`s that it came from."""
        return self.attribute(r'op_name="([^"]*)"') or ""

    @property
    def callees(self) -> list[str]:
        """The computations that it runs. A reduction's combining function does not count."""
        keys = "body|calls|true_computation|false_computation" + ("|to_apply" if self.opcode == "call" else "")
        listed = self.attribute(r"branch_computations=\{(.*?)\}") or ""
        return re.findall(rf"\b(?:{keys})=%([\w.\-]+)", self.attributes) + re.findall(r"%([\w.\-]+)", listed)


type Computation = dict[str, Instruction]


class Module(NamedTuple):
    """An HLO module: its computations by name, and the name of the entry."""

    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    current, entry = "", ""
    for line in text.splitlines():
        if heading := _HEADING.match(line):
            current, entry = heading[2], heading[2] if heading[1] else entry
            computations[current] = {}
        elif match := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = match.groups()
            computations[current][name] = Instruction(
                name, shape, opcode, re.findall(r"%([\w.\-]+)", operands), attributes
            )
    return Module(computations, entry)


def shape_bytes(shape: str) -> float:
    """The bytes of an HLO shape such as `bf16[8,128]{1,0}`, or of a tuple of them."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) / 8 * math.prod(_numbers(sides)) for bits, sides in arrays)


def groups(collective: Instruction, num_devices: int) -> np.ndarray:
    """`[groups, members]`: the devices that a collective joins. A permute's groups are (source, target) pairs."""
    text = collective.attributes
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", text):
        return np.array([_numbers(group) for group in re.findall(r"\{(.*?)\}", listed[1])])
    if iota := re.search(r"replica_groups=\[([\d,]+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", text):
        return _iota(iota[2]).reshape(_numbers(iota[1]))
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", text):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        joined = re.findall(r"'(\w+)'", mesh[3])
        devices = (_iota(mesh[2]) if mesh[2] else np.arange(num_devices)).reshape(list(sizes.values()))
        devices = np.moveaxis(devices, [list(sizes).index(name) for name in joined], range(-len(joined), 0))
        return devices.reshape(-1, math.prod(sizes[name] for name in joined))
    if "replica_groups={}" in text:
        return np.arange(num_devices)[None]
    raise ValueError(f"Cannot read the groups of {collective.name}: {text[:200]}")


def _iota(text: str) -> np.ndarray:
    """`[2,8]T(1,0)` is the numbers from 0, in that shape, transposed."""
    shape, _, order = text.partition("T")
    sides = _numbers(shape)
    return np.arange(math.prod(sides)).reshape(sides).transpose(_numbers(order) or range(len(sides)))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
